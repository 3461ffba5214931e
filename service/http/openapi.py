"""The parts of the OpenAPI description that routes share."""

from collections.abc import Sequence
from typing import Any

from fastapi import FastAPI
from pydantic import BaseModel

Responses = dict[int | str, dict[str, Any]]

FILE_SCHEMA = {"type": "string", "format": "binary"}

_ERROR_DESCRIPTIONS = {
    400: "The body is empty, truncated or damaged.",
    401: "The API key is missing or wrong.",
    404: "No such model.",
    408: "The upload stalled.",
    413: "The request exceeds a size limit.",
    415: "The body is not in a supported format.",
    422: "A parameter, a field or a shape is wrong.",
    500: "The model failed on this request.",
    502: "A server that the request depends on failed or refused.",
    503: "Overloaded, starting or stopping: try again after Retry-After.",
}


class Error(BaseModel):
    error: str


def describe_errors(*status_codes: int) -> Responses:
    """Return a route's `responses` entries for `status_codes`."""
    return {code: {"model": Error, "description": _ERROR_DESCRIPTIONS[code]} for code in status_codes}


UPLOAD_ERRORS = describe_errors(400, 401, 408, 413, 415, 422, 500, 503)


def describe_form(required_fields: Sequence[str], optional_fields: Sequence[str] = ()) -> dict[str, Any]:
    """Return the schema of a multipart form whose fields are files."""
    properties = dict.fromkeys([*required_fields, *optional_fields], FILE_SCHEMA)
    return {"type": "object", "required": list(required_fields), "properties": properties}


def describe_request_body(schemas_by_media_type: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """Return `openapi_extra` for a route that reads its body itself."""
    content = {media_type: {"schema": schema} for media_type, schema in schemas_by_media_type.items()}
    return {"requestBody": {"required": True, "content": content}}


def declare_api_key(app: FastAPI) -> None:
    """Make `app`'s description state that clients send a bearer token, which `AuthMiddleware` checks."""
    get_description = app.openapi

    def get_description_with_api_key() -> dict[str, Any]:
        description = get_description()
        description["components"]["securitySchemes"] = {"api_key": {"type": "http", "scheme": "bearer"}}
        description["security"] = [{"api_key": []}]
        return description

    app.openapi = get_description_with_api_key  # type: ignore[method-assign]
