"""Reads the files that Pillow decodes without loss, which are nearly all."""

import io
import struct
from typing import IO

import pillow_heif
from PIL import Image, PngImagePlugin, UnidentifiedImageError

from crispseg.models.imaging.orientation import UPRIGHT, get_orientation, read_png_orientation
from crispseg.models.imaging.readers.base import ImageReader, make_header_error

# The only formats that are ever decoded. JPEG includes MPO.
IMAGE_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF", "HEIF")
_LOSSY_FORMATS = ("JPEG", "AVIF", "HEIF")
_SIGNATURE_SIZE = 16  # what Pillow gives to a plugin's `accept` function

# Only the primary image is decoded. With thumbnails on, `Image.draft` would select one instead.
pillow_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)
Image.init()
PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, 16 << 20)  # editors leave megabytes of XMP


def identify_format(signature: bytes) -> str | None:
    """Return the first of `IMAGE_FORMATS` whose files may start with `signature`, or None."""
    for format_name in IMAGE_FORMATS:
        _, accepts_signature = Image.OPEN[format_name]
        if accepts_signature is not None and accepts_signature(signature[:_SIGNATURE_SIZE]):
            return format_name
    return None


def open_pillow_image(file: IO[bytes], format_name: str, name: str) -> Image.Image:
    """Return `file` opened but not loaded. Raises `MalformedInputError` if its header is unreadable."""
    try:
        # Not `format_name` alone, since AVIF and HEIF share signatures.
        return Image.open(file, formats=IMAGE_FORMATS)
    except UnidentifiedImageError:
        raise make_header_error(format_name, name) from None


class PillowReader(ImageReader):
    """Reads frame `frame_index` of `file`, or by default the first or primary frame."""

    def __init__(self, file: IO[bytes], format_name: str, name: str, frame_index: int | None = None) -> None:
        self._file = file
        self._image = open_pillow_image(file, format_name, name)
        if frame_index is not None:
            self._image.seek(frame_index)
        if self._image.format == "HEIF":
            format_name = "HEIF"
        super().__init__(format_name, self._image.height, self._image.width)
        self.may_have_alpha = self._image.has_transparency_data

    def decode(self) -> Image.Image:
        self._image.load()
        return self._image

    def is_lossy(self) -> bool:
        if self.format == "WEBP":
            return _is_lossy_webp(self._file)
        return self.format in _LOSSY_FORMATS or self._image.info.get("compression") in ("jpeg", "tiff_jpeg")

    def read_orientation(self) -> int:
        if self.format == "PNG":
            return read_png_orientation(self._image, self._file)
        return UPRIGHT if self.format == "TIFF" else get_orientation(self._image)  # a TIFF's size is already upright

    def reduce_resolution(self, min_long_side: float) -> bool:
        factor = int(max(self.height, self.width) / min_long_side)
        if self.format != "JPEG" or factor < 2:
            return False
        self._image.draft(None, (max(1, self.width // factor), max(1, self.height // factor)))
        return True


def _is_lossy_webp(file: IO[bytes]) -> bool:
    """Return whether the first frame is in a "VP8 " chunk, and not in a lossless "VP8L" chunk."""
    file.seek(12)  # the RIFF header
    while True:
        chunk_type, chunk_size = struct.unpack("<4sI", file.read(8))
        if chunk_type in (b"VP8 ", b"VP8L"):
            return chunk_type == b"VP8 "
        # An animation frame's own chunks follow its 16-byte header. Chunks are padded to an even size.
        file.seek(16 if chunk_type == b"ANMF" else chunk_size + chunk_size % 2, io.SEEK_CUR)
