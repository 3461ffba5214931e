"""Gives each request an id, a count in the metrics and a line in the log."""

import re
import secrets
import time
from collections.abc import Collection

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from crispseg.service import metrics
from crispseg.service.http.response import create_error_response
from crispseg.service.logging_config import logger

# In the scope: the name of the served model that the request uses.
MODEL_KEY = "crispseg.model"

_VALID_REQUEST_ID = re.compile(r"[A-Za-z0-9._-]{1,64}")


class RequestLogMiddleware:
    """Sets `X-Request-ID`, and turns an unexpected exception into a 500 that refers to the log.

    Requests for `unlogged_routes` are counted, but not logged.
    """

    def __init__(self, app: ASGIApp, unlogged_routes: Collection[str]) -> None:
        self._app = app
        self._unlogged_routes = unlogged_routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        start_time = time.perf_counter()
        request_id = _choose_request_id(scope)
        status_code = 0

        async def send_with_request_id(message: Message) -> None:
            nonlocal status_code
            if message["type"] == "http.response.start":
                status_code = message["status"]
                message["headers"] = [*message["headers"], (b"x-request-id", request_id.encode())]
            await send(message)

        try:
            await self._app(scope, receive, send_with_request_id)
        except Exception:
            logger.exception("a request failed", extra={"request_id": request_id})
            if not status_code:
                response = create_error_response(500, f"internal error: see the server's log for {request_id}")
                await response(scope, receive, send_with_request_id)
        self._record_request(scope, request_id, status_code, time.perf_counter() - start_time)

    def _record_request(self, scope: Scope, request_id: str, status_code: int, seconds: float) -> None:
        # The route's pattern, never the request's path, which is the user's text.
        route = getattr(scope.get("route"), "path", "other")
        model = scope.get(MODEL_KEY, metrics.NO_MODEL)
        metrics.REQUESTS.labels(route, status_code, model).inc()
        if scope["method"] == "POST" and status_code == 200:
            metrics.get_stage_histogram("total", model).observe(seconds)
        if route not in self._unlogged_routes:
            fields = {"request_id": request_id, "route": route, "status": status_code, "seconds": round(seconds, 4)}
            if model:
                fields["model"] = model
            logger.info("request", extra=fields)


def _choose_request_id(scope: Scope) -> str:
    client_request_id = Headers(scope=scope).get("x-request-id", "")
    return client_request_id if _VALID_REQUEST_ID.fullmatch(client_request_id) else secrets.token_hex(8)
