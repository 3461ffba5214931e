"""The web page for trying the models, and its scripts and stylesheet."""

from importlib.resources import files
from pathlib import PurePath

from fastapi import APIRouter, HTTPException, Response
from fastapi.responses import HTMLResponse

_STATIC_DIRECTORY = files("crispseg.service.http") / "static"
_MEDIA_TYPES = {".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_ASSET_NAMES = [file.name for file in _STATIC_DIRECTORY.iterdir() if PurePath(file.name).suffix in _MEDIA_TYPES]

# These need no API key. The page asks for it.
PATHS = frozenset({"/", *(f"/static/{name}" for name in _ASSET_NAMES)})
CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' blob:; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; require-trusted-types-for 'script'"
)
_HEADERS = {
    "Cache-Control": "no-cache",  # or a browser could mix the modules of two releases
    "Content-Security-Policy": CONTENT_SECURITY_POLICY,
    "X-Content-Type-Options": "nosniff",
}


def add_routes(router: APIRouter) -> None:
    """Add the routes of `PATHS` to `router`."""
    html = (_STATIC_DIRECTORY / "index.html").read_bytes()
    assets = {name: (_STATIC_DIRECTORY / name).read_bytes() for name in _ASSET_NAMES}

    @router.get("/", name="try_it", response_class=HTMLResponse)
    async def get_page() -> Response:
        """A page to try the models on."""
        return HTMLResponse(html, headers=_HEADERS)

    @router.get("/static/{name}", include_in_schema=False)
    async def get_asset(name: str) -> Response:
        if name not in assets:
            raise HTTPException(404)
        return Response(assets[name], media_type=_MEDIA_TYPES[PurePath(name).suffix], headers=_HEADERS)
