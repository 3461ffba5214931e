"""`/v1/propagate`: a full mask from a few strokes."""

from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from crispseg.models.errors import InvalidInputError
from crispseg.models.imaging.limits import ReservePixels
from crispseg.service.engine.tasks.base import check_options
from crispseg.service.engine.tasks.propagate import create_propagate_task
from crispseg.service.http.form_body import is_form, parse_form
from crispseg.service.http.handler import DecodedRequest, HandlerGetter
from crispseg.service.http.openapi import describe_form, describe_request_body
from crispseg.service.http.routes.results import RESULT_RESPONSES, create_decoded_request
from crispseg.service.options import PropagateOptions

_FIELDS = ["image", "scribbles"]
_PROPAGATE_BODY = describe_request_body({"multipart/form-data": describe_form(_FIELDS)})


def add_routes(router: APIRouter, get_handler: HandlerGetter) -> None:
    """Add this route to `router`."""

    @router.post("/v1/propagate", responses=RESULT_RESPONSES, openapi_extra=_PROPAGATE_BODY)
    async def propagate(request: Request, options: Annotated[PropagateOptions, Query()]) -> Response:
        """Labels every pixel of `image` with a value from `scribbles`, a PNG with a few strokes for each class."""
        handler = get_handler()
        check_options(options, handler.settings)

        def decode_request(body: bytes, reserve_pixels: ReservePixels) -> DecodedRequest:
            fields = parse_form(body, _FIELDS) if is_form(body) else {}
            if len(fields) < len(_FIELDS):
                raise InvalidInputError("send a multipart form with the fields image and scribbles")
            task = create_propagate_task(
                fields["image"], fields["scribbles"], options, handler.settings, reserve_pixels
            )
            return create_decoded_request(task, options)

        return await handler.handle(request, decode_request)
