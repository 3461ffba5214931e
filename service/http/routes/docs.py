"""The interactive API documentation: Swagger UI, with every file served from here."""

from importlib.resources import files

from fastapi import APIRouter, Response
from fastapi.responses import HTMLResponse

PATH = "/docs"
ASSETS_PATH = f"{PATH}/assets"
# These need no API key. The page asks for it, to read `/openapi.json`.
PATHS = frozenset({PATH, f"{ASSETS_PATH}/swagger-ui-bundle.js", f"{ASSETS_PATH}/swagger-ui.css"})
CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'self' 'unsafe-inline'; style-src 'self' 'unsafe-inline'; img-src blob: data:; "
    "connect-src 'self'"
)


def add_routes(router: APIRouter) -> None:
    """Add `/docs` to `router`. `create_app` mounts the files under `ASSETS_PATH`."""
    html = files("crispseg.service.http").joinpath("docs.html").read_bytes()

    @router.get(PATH, include_in_schema=False)
    async def get_docs_page() -> Response:
        return HTMLResponse(html, headers={"Content-Security-Policy": CONTENT_SECURITY_POLICY})
