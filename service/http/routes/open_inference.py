"""The Open Inference Protocol (KServe v2), with Triton Inference Server's extensions for binary tensors and config."""

import io
import re
import struct
from functools import partial
from importlib.metadata import version
from typing import Any, Literal

import numpy as np
from fastapi import APIRouter, HTTPException, Request, Response
from pydantic import BaseModel, Field
from pydantic_core import to_json

from crispseg.models.errors import InvalidInputError, MalformedInputError
from crispseg.models.imaging.limits import ReservePixels
from crispseg.models.inference.jobs import Result
from crispseg.service.engine.tasks.segment import create_segment_task
from crispseg.service.http.handler import DecodedRequest, HandlerGetter
from crispseg.service.http.json_body import parse_json_request
from crispseg.service.http.openapi import FILE_SCHEMA, UPLOAD_ERRORS, describe_errors, describe_request_body
from crispseg.service.ipc.messages import ModelInfo
from crispseg.service.options import NetworkSideOption, SegmentOptions

MODEL_VERSION = "1"
EXTENSIONS = ("binary_tensor_data", "model_configuration")
JSON_LENGTH_HEADER = "Inference-Header-Content-Length"
# Labels are written as JSON this many at a time, so that no list of them all is built, and the GIL is held briefly.
LABELS_PER_SLICE = 50_000

# Precedes each element of a binary BYTES tensor.
_LENGTH_PREFIX = struct.Struct("<I")
_JSON_OBJECT_START = re.compile(rb"\s*+\{")
_JSON_LENGTH_PARAMETER = {
    "name": JSON_LENGTH_HEADER,
    "in": "header",
    "description": "length of the JSON at the start of the body; 0 if the body is the image file alone",
    "schema": {"type": "integer", "minimum": 0},
}
_REQUEST_BODY = describe_request_body({"application/octet-stream": FILE_SCHEMA, "application/json": {"type": "object"}})


class InputParameters(BaseModel):
    binary_data_size: int | None = None


class Input(BaseModel):
    name: Literal["image"]
    shape: tuple[Literal[1]]
    datatype: Literal["BYTES"]
    parameters: InputParameters = InputParameters()
    data: tuple[str] | None = Field(default=None, description="the file in base64, unless it follows as binary data")


class OutputParameters(BaseModel):
    binary_data: bool | None = None
    classification: None = None
    shared_memory_region: None = None


class Output(BaseModel):
    name: Literal["labels"]
    parameters: OutputParameters = OutputParameters()


class Parameters(BaseModel):
    binary_data_output: bool = False
    iterations: int | None = Field(default=None, ge=0)
    network_side: NetworkSideOption = "auto"


class InferenceRequest(BaseModel):
    id: str | None = None
    inputs: tuple[Input]
    outputs: list[Output] = Field(default=[], max_length=1)
    parameters: Parameters = Parameters()

    def get_encoded_image(self) -> str | None:
        """Return the image in base64, or None if it follows the JSON as binary data."""
        data = self.inputs[0].data
        return None if data is None else data[0]

    def is_output_binary(self) -> bool:
        """Return whether the response is to be binary. The output's own parameter overrides the request's."""
        if self.outputs and self.outputs[0].parameters.binary_data is not None:
            return self.outputs[0].parameters.binary_data
        return self.parameters.binary_data_output


# A raw binary request has no JSON. Its body is the image file, with no length prefix, and its output is binary.
_RAW_REQUEST = InferenceRequest(
    inputs=(Input(name="image", shape=(1,), datatype="BYTES"),), parameters=Parameters(binary_data_output=True)
)


def _parse_json_length(header_value: str | None, body_size: int) -> int:
    if header_value is None:
        return body_size
    if not re.fullmatch(r"[0-9]{1,18}", header_value) or int(header_value) > body_size:
        raise MalformedInputError(f"{JSON_LENGTH_HEADER} must be the length of the JSON at the start of the body")
    return int(header_value)


def _parse_body(body: bytes, json_length: int) -> tuple[InferenceRequest, bytes]:
    """Return the request in the first `json_length` bytes of `body`, and its image file."""
    if json_length == 0:
        return _RAW_REQUEST, body
    if not _JSON_OBJECT_START.match(body):
        raise InvalidInputError(
            f"the body doesn't start with a JSON object: to send an image file alone, set {JSON_LENGTH_HEADER} to 0"
        )
    inference_request, image = parse_json_request(
        InferenceRequest, body[:json_length], InferenceRequest.get_encoded_image, "the input's data"
    )
    if image is not None:
        return inference_request, image
    image_start = json_length + _LENGTH_PREFIX.size
    if (
        inference_request.inputs[0].parameters.binary_data_size != len(body) - json_length
        or image_start > len(body)
        or _LENGTH_PREFIX.unpack_from(body, json_length) != (len(body) - image_start,)
    ):
        raise MalformedInputError(
            "the input must follow the JSON as binary_data_size bytes: a 4-byte length, then the file"
        )
    return inference_request, body[image_start:]


def _encode_response(model_name: str, inference_request: InferenceRequest, result: Result) -> Response:
    labels = np.ascontiguousarray(result.labels)
    output: dict[str, Any] = {"name": "labels", "datatype": labels.dtype.name.upper(), "shape": labels.shape}
    id_field = {"id": inference_request.id} if inference_request.id else {}
    envelope = {**id_field, "model_name": model_name, "model_version": MODEL_VERSION, "outputs": [output]}
    if not inference_request.is_output_binary():
        output["data"] = []
        return Response(_fill_last_list(to_json(envelope), labels.ravel()), media_type="application/json")
    output["parameters"] = {"binary_data_size": labels.nbytes}
    envelope_json = to_json(envelope)
    headers = {JSON_LENGTH_HEADER: str(len(envelope_json))}
    return Response(envelope_json + labels.data, headers=headers, media_type="application/octet-stream")


def _fill_last_list(json_text: bytes, values: np.ndarray) -> bytes:
    """Return `json_text` with the 1-D array `values` inside its last empty list."""
    prefix, _, suffix = json_text.rpartition(b"[]")
    output = io.BytesIO()
    output.write(prefix + b"[")
    for start in range(0, len(values), LABELS_PER_SLICE):
        if start:
            output.write(b",")
        output.write(to_json(values[start : start + LABELS_PER_SLICE].tolist())[1:-1])
    output.write(b"]" + suffix)
    return output.getvalue()


def _remove_version(path: str) -> str:
    """Return the model's name in `path`, which is `NAME` or `NAME/versions/1`."""
    return path.removesuffix(f"/versions/{MODEL_VERSION}")


def _get_label_datatype(model_info: ModelInfo) -> str:
    return "UINT8" if len(model_info.classes) <= 256 else "UINT16"


def add_routes(router: APIRouter, get_handler: HandlerGetter) -> None:
    """Add the protocol's routes to `router`. Its health routes are in `probes`."""

    @router.get("/v2", name="server_metadata", responses=describe_errors(401))
    async def get_server_metadata() -> dict[str, Any]:
        """The server's name, version and protocol extensions."""
        return {"name": "crispseg", "version": version("crispseg"), "extensions": list(EXTENSIONS)}

    @router.get("/v2/models/{name:path}/ready", name="model_ready", responses=describe_errors(401, 404, 422, 503))
    async def get_model_readiness(request: Request, name: str) -> dict[str, Any]:
        """The model is warm and able to serve."""
        handler = get_handler()
        await handler.check_ready()
        model_info = await handler.select_model(request, _remove_version(name))
        return {"name": model_info.name, "ready": True}

    @router.get("/v2/models/{name:path}/config", name="model_config", responses=describe_errors(401, 404, 422, 503))
    async def get_model_config(request: Request, name: str) -> dict[str, Any]:
        """The model's configuration, in Triton's format."""
        model_info = await get_handler().select_model(request, _remove_version(name))
        return {
            "name": model_info.name,
            "platform": "crispseg",
            "backend": "crispseg",
            "max_batch_size": 0,  # the tensors have no batch dimension: the server batches separate requests
            "input": [{"name": "image", "data_type": "TYPE_STRING", "dims": [1]}],
            "output": [{"name": "labels", "data_type": f"TYPE_{_get_label_datatype(model_info)}", "dims": [-1, -1]}],
        }

    @router.post(
        "/v2/models/{name:path}/infer",
        responses={
            200: {"content": {"application/octet-stream": {"schema": FILE_SCHEMA}}},
            **describe_errors(404),
            **UPLOAD_ERRORS,
        },
        openapi_extra={**_REQUEST_BODY, "parameters": [_JSON_LENGTH_PARAMETER]},
    )
    async def infer(request: Request, name: str) -> Response:
        """Input `image` (BYTES, shape [1]) is an encoded file. Output `labels` holds the class ids."""
        handler = get_handler()
        model_info = await handler.select_model(request, _remove_version(name))

        def decode_request(body: bytes, reserve_pixels: ReservePixels) -> DecodedRequest:
            json_length = _parse_json_length(request.headers.get(JSON_LENGTH_HEADER), len(body))
            inference_request, image = _parse_body(body, json_length)
            parameters = inference_request.parameters
            options = SegmentOptions(iterations=parameters.iterations, network_side=parameters.network_side)
            task = create_segment_task(image, options, model_info, handler.settings, reserve_pixels)
            return DecodedRequest(task, partial(_encode_response, model_info.name, inference_request))

        return await handler.handle(request, decode_request)

    @router.get("/v2/models/{name:path}/stats", include_in_schema=False)
    async def reject_statistics_request() -> None:
        """Without this route, the next one would take `NAME/stats` for an unknown model's name."""
        raise HTTPException(404, "the statistics extension isn't supported, so use /metrics")

    @router.get("/v2/models/{name:path}", name="model_metadata", responses=describe_errors(401, 404, 422, 503))
    async def get_model_metadata(request: Request, name: str) -> dict[str, Any]:
        """The model's input and output tensors."""
        model_info = await get_handler().select_model(request, _remove_version(name))
        return {
            "name": model_info.name,
            "versions": [MODEL_VERSION],
            "platform": "crispseg",
            "inputs": [{"name": "image", "datatype": "BYTES", "shape": [1]}],
            "outputs": [{"name": "labels", "datatype": _get_label_datatype(model_info), "shape": [-1, -1]}],
        }
