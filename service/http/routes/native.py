"""crispseg's own API: `/v1/segment` and `/v1/models`."""

from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from pydantic import BaseModel

from crispseg.models.imaging.limits import ReservePixels
from crispseg.service.engine.tasks.base import check_options
from crispseg.service.engine.tasks.segment import (
    allows_quick_task,
    create_quick_segment_task,
    create_segment_task,
    get_label_mapping,
)
from crispseg.service.http.form_body import extract_image
from crispseg.service.http.handler import DecodedRequest, HandlerGetter
from crispseg.service.http.openapi import (
    FILE_SCHEMA,
    describe_errors,
    describe_form,
    describe_request_body,
)
from crispseg.service.http.routes.results import RESULT_RESPONSES, ModelQuery, create_decoded_request
from crispseg.service.options import SegmentOptions

_SEGMENT_BODY = describe_request_body(
    {"application/octet-stream": FILE_SCHEMA, "multipart/form-data": describe_form(["image"])}
)


class SegmentQuery(SegmentOptions, ModelQuery):
    pass


class Model(BaseModel):
    name: str
    classes: list[str]
    palette: list[tuple[int, int, int]]
    background_id: int | None
    device: str
    iterations: int


class Models(BaseModel):
    models: list[Model]
    limits: dict[str, int]


def add_routes(router: APIRouter, get_handler: HandlerGetter) -> None:
    """Add this API's routes to `router`."""

    @router.post("/v1/segment", responses=RESULT_RESPONSES | describe_errors(404), openapi_extra=_SEGMENT_BODY)
    async def segment(request: Request, options: Annotated[SegmentQuery, Query()]) -> Response:
        """Segments an image, sent as the whole body or as the form field `image`."""
        handler = get_handler()
        check_options(options, handler.settings)
        model_info = await handler.select_model(request, options.model)

        def decode_request(body: bytes, reserve_pixels: ReservePixels) -> DecodedRequest:
            task = create_segment_task(extract_image(body), options, model_info, handler.settings, reserve_pixels)
            return create_decoded_request(task, options)

        def decode_quickly(body: bytes, reserve_pixels: ReservePixels) -> DecodedRequest | None:
            task = create_quick_segment_task(extract_image(body), options, model_info, handler.settings, reserve_pixels)
            return None if task is None else create_decoded_request(task, options)

        may_be_quick = allows_quick_task(options, handler.settings)
        return await handler.handle(request, decode_request, decode_quickly if may_be_quick else None)

    @router.get("/v1/models", name="models", responses=describe_errors(401, 503))
    async def list_models() -> Models:
        """The models that are served, the default first, and the server's limits."""
        handler = get_handler()
        models = [
            Model(
                name=model_info.name,
                classes=list(model_info.classes),
                palette=get_label_mapping(model_info).colors.tolist(),
                background_id=get_label_mapping(model_info).find_background_id(),
                device=model_info.device,
                iterations=model_info.iterations,
            )
            for model_info in await handler.fetch_models()
        ]
        limits = {name: value for name, value in handler.settings if name.startswith("max_") or name == "crf_side"}
        return Models(models=models, limits=limits)
