"""The EXIF orientation: how stored pixels are flipped and transposed for display."""

import io
import struct
from typing import IO

import numpy as np
from PIL import ExifTags, Image

UPRIGHT = 1
TRANSPOSED_ORIENTATIONS = (5, 6, 7, 8)
BOTTOM_FIRST_ORIENTATIONS = (3, 4, 6, 7)
_RIGHT_FIRST_ORIENTATIONS = (2, 3, 7, 8)
_TRANSPOSE_METHODS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_PNG_SIGNATURE_SIZE = 8
# The PNG chunks that may hold EXIF or XMP.
_PNG_METADATA_CHUNKS = (b"eXIf", b"tEXt", b"zTXt", b"iTXt")


def get_orientation(image: Image.Image) -> int:
    """Return `image`'s EXIF orientation. Load a TIFF first: Pillow then applies its orientation and removes the tag."""
    try:
        return image.getexif().get(ExifTags.Base.Orientation, UPRIGHT)
    except (SyntaxError, ValueError, struct.error):  # a damaged EXIF block, which viewers ignore too
        return UPRIGHT


def read_png_orientation(image: Image.Image, file: IO[bytes]) -> int:
    """Return the orientation of `image`, opened from the PNG `file`. Only trailing metadata makes it load."""
    if _has_trailing_metadata(file):
        return get_orientation(image)
    # A PNG's own `getexif` always loads it.
    placeholder = Image.new("L", (1, 1))
    placeholder.info = image.info
    return get_orientation(placeholder)


def _has_trailing_metadata(file: IO[bytes]) -> bool:
    file.seek(_PNG_SIGNATURE_SIZE)
    is_after_pixels = False
    while len(header := file.read(8)) == 8:
        chunk_size, chunk_type = struct.unpack(">I4s", header)
        if chunk_type == b"IEND":
            break
        if is_after_pixels and chunk_type in _PNG_METADATA_CHUNKS:
            return True
        is_after_pixels |= chunk_type == b"IDAT"
        file.seek(chunk_size + 4, io.SEEK_CUR)  # the data and its CRC
    return False


def orient_image(image: Image.Image, orientation: int) -> Image.Image:
    """Return `image` upright. An unknown `orientation` is ignored."""
    # ImageOps.exif_transpose also rewrites the EXIF block, which fails for the malformed tags of some cameras.
    method = _TRANSPOSE_METHODS.get(orientation)
    return image if method is None else image.transpose(method)


def orient_array(values: np.ndarray, orientation: int) -> np.ndarray:
    """Return an upright view of `values`, (H, W, …). An unknown `orientation` is ignored."""
    if orientation in BOTTOM_FIRST_ORIENTATIONS:
        values = values[::-1]
    if orientation in _RIGHT_FIRST_ORIENTATIONS:
        values = values[:, ::-1]
    return values.swapaxes(0, 1) if orientation in TRANSPOSED_ORIENTATIONS else values


def unorient_array(values: np.ndarray, orientation: int) -> np.ndarray:
    """Return a view of the upright `values` in their stored order: the inverse of `orient_array`."""
    # The two quarter turns are each other's inverse, and every other orientation is its own.
    return orient_array(values, {6: 8, 8: 6}.get(orientation, orientation))
