"""The route that `huggingface_hub.InferenceClient.image_segmentation` calls."""

import base64
from functools import partial
from typing import Annotated, Literal

import numpy as np
from fastapi import APIRouter, Query, Request, Response
from pydantic import BaseModel, Field, TypeAdapter

from crispseg.models.imaging.limits import ReservePixels
from crispseg.models.inference.jobs import Result
from crispseg.models.outputs.label_mapping import LabelMapping
from crispseg.models.outputs.png import encode_png
from crispseg.service.codecs.results import compute_label_statistics
from crispseg.service.engine.tasks.segment import create_segment_task
from crispseg.service.http.form_body import extract_image
from crispseg.service.http.handler import DecodedRequest, HandlerGetter
from crispseg.service.http.json_body import parse_json_request
from crispseg.service.http.openapi import FILE_SCHEMA, UPLOAD_ERRORS, describe_errors, describe_request_body
from crispseg.service.http.routes.results import ModelQuery
from crispseg.service.options import SegmentOptions

MAX_LEADING_WHITESPACE_BYTES = 64

_JSON_SCHEMA = {"type": "object", "required": ["inputs"], "properties": {"inputs": {"type": "string"}}}
_REQUEST_BODY = describe_request_body({"application/octet-stream": FILE_SCHEMA, "application/json": _JSON_SCHEMA})


class Parameters(BaseModel):
    """As in the `transformers` pipeline, the thresholds have no effect on semantic segmentation."""

    subtask: Literal["semantic"] | None = None
    threshold: float | None = None
    mask_threshold: float | None = None
    overlap_mask_area_threshold: float | None = None


class Payload(BaseModel):
    inputs: str = Field(description="the file in base64, or as a data URL")
    parameters: Parameters | None = None


class Element(BaseModel):
    label: str
    score: float
    mask: str = Field(description="a PNG of 0 and 255, in base64")


_ELEMENT_LIST = TypeAdapter(list[Element])


def _parse_body(body: bytes) -> bytes:
    """Return the image file in `body`, which is JSON, a form or the file itself."""
    if not body[:MAX_LEADING_WHITESPACE_BYTES].lstrip().startswith(b"{"):
        return extract_image(body)
    _, image = parse_json_request(Payload, body, lambda payload: payload.inputs, "inputs")
    assert image is not None
    return image


def _encode_response(label_mapping: LabelMapping, result: Result) -> Response:
    elements = []
    for label, (_, confidence) in compute_label_statistics(result).items():
        mask = np.negative((result.labels == label).view(np.uint8))  # 1 wraps around to 255
        encoded_mask = base64.b64encode(encode_png(mask)).decode()
        elements.append(Element(label=label_mapping.get_name(label), score=confidence, mask=encoded_mask))
    return Response(_ELEMENT_LIST.dump_json(elements), media_type="application/json")


def add_routes(router: APIRouter, get_handler: HandlerGetter) -> None:
    """Add `/v1/image-segmentation` to `router`."""

    @router.post(
        "/v1/image-segmentation",
        name="image_segmentation",
        responses={200: {"model": list[Element]}, **describe_errors(404), **UPLOAD_ERRORS},
        openapi_extra=_REQUEST_BODY,
    )
    async def segment_image(request: Request, query: Annotated[ModelQuery, Query()]) -> Response:
        """Hugging Face's image-segmentation task: a mask for each class that is present, including the background."""
        handler = get_handler()
        model_info = await handler.select_model(request, query.model)

        def decode_request(body: bytes, reserve_pixels: ReservePixels) -> DecodedRequest:
            options = SegmentOptions(format="json")  # which makes the job compute the confidence
            task = create_segment_task(_parse_body(body), options, model_info, handler.settings, reserve_pixels)
            return DecodedRequest(task, partial(_encode_response, task.label_mapping))

        return await handler.handle(request, decode_request)
