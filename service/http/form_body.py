"""Parses multipart forms. A form is recognized by its first bytes, so Content-Type is ignored."""

import io
import re
from collections.abc import Collection

from python_multipart import FormParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import Field, File

from crispseg.models.errors import InvalidInputError, MalformedInputError

# The parser copies what it is given, and holds the GIL meanwhile.
PARSE_SLICE_BYTES = 1 << 20
# The parser runs Python code for each line that starts like a boundary. No route takes more than a few fields.
MAX_BOUNDARY_LINES = 100
MAX_BOUNDARY_LINE_BYTES = 256
MAX_EPILOGUE_BYTES = 4096
MAX_QUOTED_NAME_LENGTH = 40
MAX_FORM_START_BYTES = 4096

# A boundary line, then header lines up to the Content-Disposition that every part of a form has.
_FORM_START = re.compile(rb"(?:\r\n)?--(?:[^\r\n]+\r?\n)+?content-disposition:", re.IGNORECASE)


def is_form(body: bytes) -> bool:
    """Return whether `body` starts with a part of a form. Dashes alone also start YAML, PEM and SQL files."""
    return _FORM_START.match(body, endpos=MAX_FORM_START_BYTES) is not None


def parse_form(body: bytes, field_names: Collection[str]) -> dict[str, bytes]:
    """Return the contents of the form's fields by name. The boundary is taken from the first line of `body`.

    Raises:
        MalformedInputError: if the form is truncated or damaged.
        InvalidInputError: if a field is repeated, or isn't in `field_names`.
    """
    fields: dict[str, bytes] = {}

    def add_field(part: Field | File) -> None:
        name = (part.field_name or b"").decode(errors="replace")
        if name in fields or name not in field_names:
            problem = "a second" if name in fields else "an unknown"
            raise InvalidInputError(
                f"the form has {problem} field {name[:MAX_QUOTED_NAME_LENGTH]!r}: it takes {', '.join(field_names)}, "
                "and options go in the URL's query"
            )
        fields[name] = _get_contents(part)

    delimiter = body[:MAX_BOUNDARY_LINE_BYTES].lstrip(b"\r\n").partition(b"\r\n")[0]
    boundary_line_count = 0
    try:
        parser = FormParser(
            "multipart/form-data",
            on_field=add_field,
            on_file=add_field,
            boundary=delimiter.removeprefix(b"--"),
            config={"MAX_MEMORY_FILE_SIZE": len(body) + 1},  # never spill to disk
        )
        for start in range(0, len(body), PARSE_SLICE_BYTES):
            body_slice = body[start : start + PARSE_SLICE_BYTES]
            boundary_line_count += body_slice.count(b"\r\n" + delimiter)
            if boundary_line_count > MAX_BOUNDARY_LINES:
                raise InvalidInputError(
                    f"the form has more than {MAX_BOUNDARY_LINES} parts: it takes {', '.join(field_names)}"
                )
            parser.write(body_slice)
    except InvalidInputError:
        raise
    except (FormParserError, ValueError) as error:
        raise MalformedInputError(f"the multipart body is malformed: {error}") from None
    if delimiter + b"--" not in body[-MAX_EPILOGUE_BYTES:]:
        raise MalformedInputError("the multipart body is truncated: its closing boundary is missing")
    return fields


def _get_contents(part: Field | File) -> bytes:
    if isinstance(part, Field):
        return part.value or b""
    assert isinstance(part.file_object, io.BytesIO)
    return part.file_object.getvalue()


def extract_image(body: bytes) -> bytes:
    """Return the field `image` if `body` is a form, and `body` itself otherwise.

    Raises:
        MalformedInputError: if `body` is empty, or a truncated or damaged form.
        InvalidInputError: if the form's only field isn't `image`.
    """
    if not body:
        raise MalformedInputError("the body is empty: send the file's bytes, as with curl --data-binary @photo.jpg")
    if not is_form(body):
        return body
    fields = parse_form(body, ["image"])
    if "image" not in fields:
        raise InvalidInputError("the form has no field 'image': send the image as with curl -F image=@photo.jpg")
    return fields["image"]
