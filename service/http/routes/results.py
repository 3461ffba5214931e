"""The `model` parameter, and the response of the routes with a `format` option."""

from fastapi import Response
from pydantic import BaseModel, ConfigDict, Field

from crispseg.models.inference.jobs import Result
from crispseg.service.codecs.formats import OUTPUT_FORMATS
from crispseg.service.codecs.results import Segmentation
from crispseg.service.engine.tasks.base import Task
from crispseg.service.http.handler import DecodedRequest
from crispseg.service.http.openapi import (
    FILE_SCHEMA,
    UPLOAD_ERRORS,
    Responses,
)
from crispseg.service.options import Options

RESULT_RESPONSES: Responses = {
    200: {
        "model": Segmentation,
        "description": "The result at the upright image's size, in the requested `format`.",
        "content": {
            output_format.media_type: {"schema": FILE_SCHEMA}
            for output_format in OUTPUT_FORMATS.values()
            if output_format.media_type != "application/json"
        },
    },
    **UPLOAD_ERRORS,
}


class ModelQuery(BaseModel):
    """The query parameter of every route that uses a model. Pass it to `RequestHandler.select_model`."""

    model_config = ConfigDict(extra="forbid")

    model: str | None = Field(default=None, description="a name from /v1/models; by default, the first")


def create_decoded_request(task: Task, options: Options) -> DecodedRequest:
    """Return `task` with a response in the format that `options` request."""

    def encode_response(result: Result) -> Response:
        return Response(task.encode(result, options.format), media_type=options.output_format.media_type)

    return DecodedRequest(task, encode_response)
