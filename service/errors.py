"""Errors of the server and the command line. `crispseg.models.errors` has those caused by models and inputs."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

from crispseg.models.errors import CrispsegError

MAX_REPORTED_ERRORS = 5
MAX_LOCATION_LENGTH = 80

# The field names and list indices that lead to an invalid value.
Location = tuple[int | str, ...]

# What each type of pydantic error says about its field. The placeholders are keys of the error's context.
_VALIDATION_PREDICATES = {
    "missing": "is required",
    "extra_forbidden": "is unknown",
    "int_parsing": "must be an integer",
    "int_from_float": "must be an integer",
    "int_type": "must be an integer",
    "int_parsing_size": "has too many digits",
    "float_parsing": "must be a number",
    "float_type": "must be a number",
    "finite_number": "must be a finite number",
    "bool_parsing": "must be true or false",
    "bool_type": "must be true or false",
    "string_type": "must be a string",
    "list_type": "must be a list",
    "tuple_type": "must be a list",
    "dict_type": "must be an object",
    "model_type": "must be an object",
    "none_required": "is not supported",
    "greater_than": "must be greater than {gt}",
    "greater_than_equal": "must be at least {ge}",
    "less_than": "must be less than {lt}",
    "less_than_equal": "must be at most {le}",
    "too_short": "has too few items: the minimum is {min_length}",
    "too_long": "has too many items: the maximum is {max_length}",
    "literal_error": "must be {expected}",
    "url_parsing": "must be a URL that starts with http:// or https://",
    "url_scheme": "must be a URL that starts with http:// or https://",
    "json_invalid": "is not valid JSON: {error}",
}


class UsageError(CrispsegError):
    """A command's arguments can't be carried out."""


class StartupError(CrispsegError):
    """The server, or one of its processes, can't start."""


class RequestError(CrispsegError):
    """A request failed for a reason other than its input."""


class ModelNotFoundError(RequestError):
    """The request names a model that isn't served."""


class UploadTimeoutError(RequestError):
    """The client stopped sending its request."""


class ClientDisconnectedError(RequestError):
    """The client closed its connection before the response."""


class InferenceError(RequestError):
    """The model failed on the request."""


class UpstreamError(RequestError):
    """Another server, which the request depends on, failed or refused."""


class UnavailableError(RequestError):
    """The server is starting, stopping or replacing its runner. A retry may succeed."""


class OverloadedError(UnavailableError):
    """The server has no capacity for the request now."""

    @classmethod
    def from_cause(cls, cause: str) -> Self:
        """Return an error whose message names `cause`, such as "its queue is full"."""
        return cls(f"the server is overloaded ({cause}): try again shortly")


def format_field_path(location: Location) -> str:
    """Return the path of a field in a JSON body, such as `inputs[0].datatype`."""
    path = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in location)
    return path.removeprefix(".")[:MAX_LOCATION_LENGTH] or "the body"


def format_validation_errors(
    errors: Sequence[Mapping[str, Any]], format_location: Callable[[Location], str] = format_field_path
) -> str:
    """Return pydantic's `errors` as one line, such as "--port must be an integer".

    The input values are omitted, since they may be secret or huge.

    Args:
        format_location: returns the name by which the user knows the field at a location.
    """
    messages = [_format_validation_error(error, format_location) for error in errors[:MAX_REPORTED_ERRORS]]
    return "; ".join(dict.fromkeys(messages))


def _format_validation_error(error: Mapping[str, Any], format_location: Callable[[Location], str]) -> str:
    location = error["loc"]
    if predicate := _VALIDATION_PREDICATES.get(error["type"]):
        context = {key: _format_bound(value) for key, value in error.get("ctx", {}).items()}
        return f"{format_location(location)} {predicate.format_map(context)}"
    message = error["msg"].removeprefix("Value error, ")
    if not location:  # a validator of several fields names them itself
        return message
    subject, _, predicate = message.partition(" ")
    if subject in (location[-1], "Input"):
        return f"{format_location(location)} {predicate}"
    return f"{format_location(location)}: {message}"


def _format_bound(value: object) -> str:
    return f"{value:.12g}" if isinstance(value, float) else str(value)
