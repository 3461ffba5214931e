"""Reads a GeoTIFF's georeferencing, without decoding its pixels."""

import io
import os

import numpy as np
from tifffile import DATATYPE, TiffPage, TiffTag

from crispseg.models.errors import MalformedInputError
from crispseg.models.imaging import georeference
from crispseg.models.imaging.orientation import UPRIGHT
from crispseg.models.imaging.readers.pillow import identify_format
from crispseg.models.imaging.readers.tiff import find_main_page

# Far more than the keys of a coordinate system, or the control points of a satellite scene, take.
_MAX_TAG_BYTES = 1 << 22
_SIGNATURE_SIZE = 32


def read_georeference(source: bytes | str | os.PathLike[str]) -> georeference.Georeference | None:
    """Return the georeferencing of an image file, given as its contents or its path, or None if it has none.

    Raises:
        InputError: If it is a TIFF whose header or georeferencing can't be read.
    """
    with open(source, "rb") if isinstance(source, str | os.PathLike) else io.BytesIO(source) as file:
        if identify_format(file.read(_SIGNATURE_SIZE)) != "TIFF":
            return None
        file.seek(0)
        page = find_main_page(file, "image")
        tags = {code: _read_tag(page, page.tags[code]) for code in georeference.GEOREFERENCE_TAGS if code in page.tags}
        orientation = page.tags.valueof("Orientation", UPRIGHT)
    return (
        georeference.Georeference(tags, int(orientation) if orientation in range(1, 9) else UPRIGHT) if tags else None
    )


def _read_tag(page: TiffPage, tag: TiffTag) -> georeference.TiffTag:
    """Read the stored bytes, since tifffile's own value strips a text, which would shift the keys' offsets into it."""
    data_type = DATATYPE.SHORT if tag.code == georeference.KEY_DIRECTORY_TAG else DATATYPE.DOUBLE
    if tag.valuebytecount > _MAX_TAG_BYTES or tag.dtype not in (data_type, DATATYPE.ASCII):
        raise MalformedInputError(f"the image's GeoTIFF tag {tag.code} has an invalid type or size")
    file = page.parent.filehandle
    file.seek(tag.valueoffset)
    content = file.read(tag.valuebytecount)
    if tag.dtype == DATATYPE.ASCII:
        return georeference.TiffTag(DATATYPE.ASCII, content)
    dtype = np.dtype(page.parent.byteorder + ("u2" if data_type == DATATYPE.SHORT else "f8"))
    return georeference.TiffTag(
        data_type, tuple(np.frombuffer(content, dtype, len(content) // dtype.itemsize).tolist())
    )
