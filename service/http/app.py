"""Assembles the ASGI application from its routes, middleware and error handlers."""

import math
from importlib.metadata import version

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi_offline import FastAPIOffline
from starlette.exceptions import HTTPException

from crispseg.models.errors import CrispsegError
from crispseg.service.http.cached_route import CachedParameterRoute
from crispseg.service.http.handler import HandlerGetter
from crispseg.service.http.middleware.auth import AuthMiddleware
from crispseg.service.http.middleware.drain_body import DrainBodyMiddleware
from crispseg.service.http.middleware.load_shedding import LoadSheddingMiddleware
from crispseg.service.http.middleware.request_log import RequestLogMiddleware
from crispseg.service.http.openapi import declare_api_key
from crispseg.service.http.parameter_errors import format_parameter_errors
from crispseg.service.http.response import create_error_response, translate_error
from crispseg.service.http.routes import docs, hugging_face, native, open_inference, page, probes, propagate, refine
from crispseg.service.integrations import label_studio
from crispseg.service.settings import Settings


def create_app(settings: Settings, get_handler: HandlerGetter, max_drained_requests: float = math.inf) -> FastAPI:
    """Return the application with every route.

    Args:
        get_handler: called for each request that needs the model.
        max_drained_requests: see `DrainBodyMiddleware`.
    """
    # This only mounts Swagger UI's files. The stock page can't read a description that needs the API key.
    app = FastAPIOffline(
        title="crispseg",
        version=version("crispseg"),
        docs_url=None,
        redoc_url=None,
        static_url=docs.ASSETS_PATH,
        redirect_slashes=False,
    )
    app.router.route_class = CachedParameterRoute
    native.add_routes(app.router, get_handler)
    refine.add_routes(app.router, get_handler)
    propagate.add_routes(app.router, get_handler)
    hugging_face.add_routes(app.router, get_handler)
    open_inference.add_routes(app.router, get_handler)
    if settings.label_studio_url is not None:
        from crispseg.service.integrations.label_studio import routes  # only this needs an HTTP client

        routes.add_routes(app.router, get_handler, settings)
    page.add_routes(app.router)
    docs.add_routes(app.router)
    probes.add_routes(app.router, get_handler)

    # A request passes through these from the last to the first.
    app.add_middleware(LoadSheddingMiddleware, get_handler=get_handler, routes=app.routes)
    if settings.api_key is not None:
        declare_api_key(app)
        public_paths = probes.PATHS | docs.PATHS | page.PATHS
        app.add_middleware(
            AuthMiddleware,
            api_key=settings.api_key.get_secret_value(),
            public_paths=public_paths,
            basic_auth_prefix=f"{label_studio.PATH}/",
        )
    app.add_middleware(RequestLogMiddleware, unlogged_routes=probes.PATHS)
    app.add_middleware(DrainBodyMiddleware, timeout=settings.upload_timeout, max_drained_requests=max_drained_requests)

    @app.exception_handler(CrispsegError)
    async def handle_crispseg_error(request: Request, error: CrispsegError) -> Response:
        return translate_error(error)

    @app.exception_handler(RequestValidationError)
    async def handle_validation_error(request: Request, error: RequestValidationError) -> Response:
        return create_error_response(422, format_parameter_errors(request, error.errors()))

    @app.exception_handler(HTTPException)
    async def handle_routing_error(request: Request, error: HTTPException) -> Response:
        message = f"{error.detail}: {docs.PATH} lists the routes"
        return create_error_response(error.status_code, message, error.headers)

    return app
