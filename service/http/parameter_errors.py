"""The message for a request whose query parameters are unknown or invalid."""

from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from typing import Any

from starlette.requests import Request

from crispseg.service.errors import MAX_LOCATION_LENGTH, Location, format_validation_errors


def format_parameter_errors(request: Request, errors: Sequence[Mapping[str, Any]]) -> str:
    """Return FastAPI's validation `errors` for `request` as one line that names the parameters."""
    for error in errors:
        if error["type"] == "extra_forbidden":
            return _format_unknown_parameter(error["loc"][1][:MAX_LOCATION_LENGTH], _list_query_parameters(request))
    # Each location starts with the part of the request, such as "query".
    return format_validation_errors([{**error, "loc": error["loc"][1:]} for error in errors], _format_location)


def _format_location(location: Location) -> str:
    return f"the parameter {location[0]}"


def _format_unknown_parameter(name: str, known_names: Sequence[str]) -> str:
    if similar_names := get_close_matches(name, known_names, n=1, cutoff=0.8):
        return f"unknown parameter {name!r}: did you mean {similar_names[0]}?"
    return f"unknown parameter {name!r}: this route takes {', '.join(known_names)}"


def _list_query_parameters(request: Request) -> list[str]:
    operation = request.app.openapi()["paths"][request.scope["route"].path_format][request.method.lower()]
    return [parameter["name"] for parameter in operation["parameters"] if parameter["in"] == "query"]
