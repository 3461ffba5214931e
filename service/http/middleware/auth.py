"""Checks the API key, before the body is read."""

import base64
import hmac
from collections.abc import Collection

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from crispseg.service.http.response import create_error_response


class AuthMiddleware:
    """Answers 401 unless a request has `Authorization: Bearer <api_key>`, or its path is in `public_paths`.

    A path that starts with `basic_auth_prefix` also takes the key as the password of Basic authentication, with any
    user name. Label Studio can send no other kind.
    """

    def __init__(self, app: ASGIApp, api_key: str, public_paths: Collection[str], basic_auth_prefix: str) -> None:
        self._app = app
        self._api_key = api_key.strip().encode()
        self._public_paths = public_paths
        self._basic_auth_prefix = basic_auth_prefix

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] in self._public_paths or self._has_api_key(scope):
            await self._app(scope, receive, send)
        else:
            response = create_error_response(401, "send the API key as `Authorization: Bearer KEY`")
            await response(scope, receive, send)

    def _has_api_key(self, scope: Scope) -> bool:
        scheme, _, token = Headers(scope=scope).get("authorization", "").partition(" ")
        if scheme.lower() == "basic" and scope["path"].startswith(self._basic_auth_prefix):
            return hmac.compare_digest(_decode_password(token), self._api_key)
        return hmac.compare_digest(token.encode("latin-1").strip(), self._api_key) and scheme.lower() == "bearer"


def _decode_password(credentials: str) -> bytes:
    """Return the password in Basic authentication's `credentials`, or no bytes if they are malformed."""
    try:
        return base64.b64decode(credentials).partition(b":")[2]
    except ValueError:
        return b""
