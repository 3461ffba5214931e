"""A route that validates each URL once. FastAPI takes longer over a query model than over the rest of a request."""

import inspect
from collections import Counter
from collections.abc import Callable, Coroutine
from functools import wraps
from typing import Any

from fastapi import Request, Response
from fastapi.routing import APIRoute

from crispseg.models.errors import InvalidInputError
from crispseg.service.errors import MAX_LOCATION_LENGTH

MAX_CACHED_URL_COUNT = 256
MAX_CACHED_URL_LENGTH = 1024


class CachedParameterRoute(APIRoute):
    """Reuses the parameters that FastAPI has validated for the same path and query.

    That applies to an endpoint `async def endpoint(request: Request, ...) -> Response` whose other parameters all come
    from the URL. It must not modify them, and a repeated query parameter is refused. Any other endpoint is called as
    by `APIRoute`.
    """

    def __init__(self, path: str, endpoint: Callable[..., Any], **options: Any) -> None:
        self._parameters_by_url: dict[tuple[str, bytes], dict[str, Any]] = {}
        self._original_endpoint = endpoint
        super().__init__(path, self._record_parameters(endpoint) if _is_raw_endpoint(endpoint) else endpoint, **options)

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        validate_and_call = super().get_route_handler()
        inputs = self.dependant
        has_other_inputs = inputs.body_params or inputs.header_params or inputs.cookie_params or inputs.dependencies
        if has_other_inputs or self.endpoint is self._original_endpoint:
            return validate_and_call

        async def handle_request(request: Request) -> Response:
            parameters = self._parameters_by_url.get(_get_url(request))
            if parameters is None:
                return await validate_and_call(request)
            response: Response = await self._original_endpoint(request=request, **parameters)
            return response

        return handle_request

    def _record_parameters(self, endpoint: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(endpoint)
        async def record_and_call(request: Request, **parameters: Any) -> Any:
            _reject_repeated_parameters(request)
            url = _get_url(request)
            if len(self._parameters_by_url) >= MAX_CACHED_URL_COUNT:
                self._parameters_by_url.clear()
            if sum(map(len, url)) <= MAX_CACHED_URL_LENGTH:
                self._parameters_by_url[url] = parameters
            return await endpoint(request=request, **parameters)

        return record_and_call


def _reject_repeated_parameters(request: Request) -> None:
    """FastAPI would silently use the last value."""
    for name, count in Counter(name for name, _ in request.query_params.multi_items()).items():
        if count > 1:
            raise InvalidInputError(
                f"the parameter {name[:MAX_LOCATION_LENGTH]!r} is given {count} times: "
                "give it once, and separate the items of a list with commas"
            )


def _is_raw_endpoint(endpoint: Callable[..., Any]) -> bool:
    signature = inspect.signature(endpoint)
    is_raw = "request" in signature.parameters and signature.return_annotation is Response
    return is_raw and inspect.iscoroutinefunction(endpoint)


def _get_url(request: Request) -> tuple[str, bytes]:
    return request.scope["path"], request.scope["query_string"]
