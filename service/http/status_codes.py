"""The HTTP status code for each type of error."""

from crispseg.models.errors import (
    CrispsegError,
    InputTooLargeError,
    InvalidInputError,
    MalformedInputError,
    UnsupportedFormatError,
)
from crispseg.service.errors import (
    ClientDisconnectedError,
    ModelNotFoundError,
    UnavailableError,
    UploadTimeoutError,
    UpstreamError,
)

_STATUS_CODES = {
    MalformedInputError: 400,
    ModelNotFoundError: 404,
    UploadTimeoutError: 408,
    InputTooLargeError: 413,
    UnsupportedFormatError: 415,
    InvalidInputError: 422,
    ClientDisconnectedError: 499,
    UpstreamError: 502,
    UnavailableError: 503,
}


def get_status_code(error: CrispsegError) -> int:
    """Return the status code for `error`'s type, or 500 for a type that has none."""
    return next((code for error_type, code in _STATUS_CODES.items() if isinstance(error, error_type)), 500)
