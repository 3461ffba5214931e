"""Downloads tasks' images from the configured Label Studio, which is the only server that gets the token.

No error message quotes a URL, a response or the HTTP library's message, any of which may contain a credential.
"""

import base64
import re
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager

import httpx2

from crispseg.models.errors import InvalidInputError
from crispseg.service.errors import UpstreamError

MAX_REDIRECTS = 3

# The paths at which Label Studio serves files. A task must not make the token call any other part of its API.
_FILE_PATH = re.compile(r"(data|storage-data|static)/.+|(tasks|projects)/\d+/(resolve|presign)/?", re.DOTALL)
_CLOUD_STORAGE_PREFIXES = ("s3://", "gs://", "azure-blob://")
_AUTHORIZATION_FAILURES = (401, 403)


class LabelStudioClient:
    """A client of the Label Studio at `url`, which may have a path.

    Args:
        token: a personal access token or a legacy token.
        timeout: the seconds that connecting, or any one read, may take.
    """

    def __init__(self, url: str, token: str | None, timeout: float) -> None:
        address = httpx2.URL(url)
        self._base_url = address.copy_with(userinfo=b"", raw_path=address.raw_path.rstrip(b"/") + b"/", fragment=None)
        self._token = (token or "").strip()
        # A personal access token is a JWT, which is exchanged for one that expires within minutes.
        self._is_refresh_token = self._token.count(".") == 2
        self._authorization = f"Token {self._token}" if self._token and not self._is_refresh_token else ""
        # With `trust_env`, the token would go to any proxy that the environment names.
        self._http = httpx2.AsyncClient(timeout=timeout, trust_env=False, headers={"Accept-Encoding": "identity"})

    def resolve_image_url(self, value: str, task_id: int | None) -> httpx2.URL:
        """Return the URL of the image that `value`, from the data of the task `task_id`, refers to.

        Raises:
            InvalidInputError: if that is not a file that the configured Label Studio serves.
        """
        if value.startswith(_CLOUD_STORAGE_PREFIXES) and task_id is not None:
            value = f"tasks/{task_id}/resolve/?fileuri={base64.urlsafe_b64encode(value.encode()).decode()}"
        elif value.startswith("/") and not value.startswith(("//", self._base_url.path)):
            value = value[1:]  # relative to Label Studio's own root
        if url := self._resolve_file_url(self._base_url, value):
            return url
        raise InvalidInputError(
            "the task's image is not a file at label_studio_url, and this server fetches from no other address: "
            "upload the image to Label Studio, or add it through a source storage"
        )

    @asynccontextmanager
    async def open_image(self, url: httpx2.URL) -> AsyncIterator[httpx2.Response]:
        """Yield the response for `url`, from `resolve_image_url`, before its body is read.

        Raises:
            UpstreamError: if Label Studio is unreachable, refuses or redirects elsewhere, or the download fails.
        """
        try:
            async with aclosing(await self._follow_redirects(url)) as response:
                _check_status(response)
                yield response
        except httpx2.HTTPError as error:
            raise UpstreamError(
                f"the request to Label Studio failed ({type(error).__name__}): check label_studio_url"
            ) from None

    def _resolve_file_url(self, origin: httpx2.URL, reference: str) -> httpx2.URL | None:
        """Return `reference`, resolved against `origin`, or None unless it is one of Label Studio's files."""
        base = self._base_url
        try:
            url = origin.join(reference)
            is_same_server = (url.scheme, url.host, url.port) == (base.scheme, base.host, base.port)
        except (httpx2.InvalidURL, ValueError):
            return None
        # `path` is percent-decoded, so this also finds the dot segments that a proxy would resolve after decoding.
        if not is_same_server or not url.path.startswith(base.path) or ".." in re.split(r"[/\\]", url.path):
            return None
        if not _FILE_PATH.fullmatch(url.path.removeprefix(base.path)):
            return None
        return base.copy_with(raw_path=url.raw_path)

    async def _follow_redirects(self, url: httpx2.URL) -> httpx2.Response:
        for _ in range(MAX_REDIRECTS + 1):
            response = await self._send_authorized_request(url)
            if not response.has_redirect_location:
                return response
            await response.aclose()
            next_url = self._resolve_file_url(url, response.headers["location"])
            if next_url is None:
                raise UpstreamError(
                    "Label Studio redirected to an address that is not one of its files, which this server doesn't "
                    "follow: check label_studio_url, and turn off pre-signed URLs for a cloud storage"
                )
            url = next_url
        raise UpstreamError(f"Label Studio redirected more than {MAX_REDIRECTS} times")

    async def _send_authorized_request(self, url: httpx2.URL) -> httpx2.Response:
        response = await self._send_request(url)
        if self._is_refresh_token and response.status_code in _AUTHORIZATION_FAILURES:
            await response.aclose()
            self._authorization = f"Bearer {await self._fetch_access_token()}"
            response = await self._send_request(url)
        return response

    async def _send_request(self, url: httpx2.URL) -> httpx2.Response:
        headers = {b"Authorization": self._authorization.encode()} if self._authorization else {}
        return await self._http.send(self._http.build_request("GET", url, headers=headers), stream=True)

    async def _fetch_access_token(self) -> str:
        response = await self._http.post(self._base_url.join("api/token/refresh/"), json={"refresh": self._token})
        _check_status(response)
        try:
            return response.json()["access"]
        except (ValueError, LookupError, TypeError):
            raise UpstreamError("Label Studio sent no access token: check label_studio_url") from None


def _check_status(response: httpx2.Response) -> None:
    if response.status_code in _AUTHORIZATION_FAILURES:
        raise UpstreamError(
            f"Label Studio refused access (status {response.status_code}): set CRISPSEG_LABEL_STUDIO_TOKEN to the "
            "token of a user who can open the project"
        )
    if response.status_code != 200:
        raise UpstreamError(f"Label Studio answered with status {response.status_code} instead of the image")
