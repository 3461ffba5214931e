"""`/v1/refine`: the CRF on another model's prediction."""

from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from crispseg.models.errors import InvalidInputError
from crispseg.models.imaging.limits import ReservePixels
from crispseg.service.codecs.predictions import PREDICTION_KINDS, PredictionKind
from crispseg.service.engine.tasks.base import check_options
from crispseg.service.engine.tasks.refine import create_refine_task
from crispseg.service.http.form_body import is_form, parse_form
from crispseg.service.http.handler import DecodedRequest, HandlerGetter
from crispseg.service.http.openapi import (
    describe_form,
    describe_request_body,
)
from crispseg.service.http.routes.results import RESULT_RESPONSES, create_decoded_request
from crispseg.service.options import RefineOptions

_REFINE_BODY = describe_request_body({"multipart/form-data": describe_form(["image"], PREDICTION_KINDS)})


def _parse_refine_form(body: bytes) -> tuple[bytes, PredictionKind, bytes]:
    """Return the image, the kind of the prediction, and the prediction."""
    fields = parse_form(body, ["image", *PREDICTION_KINDS]) if is_form(body) else {}
    kinds = [kind for kind in PREDICTION_KINDS if kind in fields]
    if "image" not in fields or len(kinds) != 1:
        raise InvalidInputError(
            f"send a multipart form with the field image, and exactly one of {', '.join(PREDICTION_KINDS)}"
        )
    return fields["image"], kinds[0], fields[kinds[0]]


def add_routes(router: APIRouter, get_handler: HandlerGetter) -> None:
    """Add this route to `router`."""

    @router.post("/v1/refine", responses=RESULT_RESPONSES, openapi_extra=_REFINE_BODY)
    async def refine(request: Request, options: Annotated[RefineOptions, Query()]) -> Response:
        """Moves the edges of `mask` (an image), `probabilities` or `logits` (.npy arrays) onto those of `image`."""
        handler = get_handler()
        check_options(options, handler.settings)

        def decode_request(body: bytes, reserve_pixels: ReservePixels) -> DecodedRequest:
            image, kind, prediction = _parse_refine_form(body)
            task = create_refine_task(image, kind, prediction, options, handler.settings, reserve_pixels)
            return create_decoded_request(task, options)

        return await handler.handle(request, decode_request)
