"""Writes PNG files, many times as fast as zlib's fastest level on masks and cutouts."""

import struct
from collections.abc import Callable

import imagecodecs
import numpy as np

from crispseg.kernels.host.deflate import filter_rows
from crispseg.models.outputs.strips import map_strips
from crispseg.models.outputs.zlib_stream import ZLIB_HEADER, Segment, compress_segment, make_trailer

_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_PALETTE_BYTES = 256 * 3
_PALETTE_COLOR_TYPE = 3
_COLOR_TYPES = {1: 0, 3: 2, 4: 6}  # by the number of channels

_Chunk = tuple[bytes, bytes | memoryview, bytes]


def encode_png(samples: np.ndarray, palette: np.ndarray | None = None) -> bytes:
    """Return `samples` as a PNG.

    Args:
        samples: (height, width) uint8 or uint16, or (height, width, 3 or 4) uint8.
        palette: (at most 256, 3) uint8. If it is given, `samples` are indices into it.
    """
    height, width, channel_count = np.atleast_3d(samples).shape
    return encode_png_strips(samples.__getitem__, height, width, channel_count, samples.itemsize, palette)


def encode_png_strips(
    get_rows: Callable[[slice], np.ndarray],
    height: int,
    width: int,
    channel_count: int,
    sample_bytes: int = 1,
    palette: np.ndarray | None = None,
) -> bytes:
    """As `encode_png`, for samples that `get_rows` computes a strip at a time, on several threads."""
    pixel_bytes = channel_count * sample_bytes

    def encode_strip(rows: slice) -> tuple[Segment, _Chunk]:
        segment = compress_segment(_make_scanlines(get_rows(rows), pixel_bytes))
        return segment, _make_chunk(b"IDAT", segment.blocks)

    segments, data_chunks = zip(*map_strips(encode_strip, height, width * pixel_bytes), strict=True)
    color_type = _COLOR_TYPES[channel_count] if palette is None else _PALETTE_COLOR_TYPE
    chunks = [_make_chunk(b"IHDR", struct.pack(">IIBB3x", width, height, 8 * sample_bytes, color_type))]
    if palette is not None:
        chunks.append(_make_chunk(b"PLTE", palette.tobytes().ljust(_PALETTE_BYTES, b"\0")))
    chunks += [_make_chunk(b"IDAT", ZLIB_HEADER), *data_chunks, _make_chunk(b"IDAT", make_trailer(segments))]
    chunks.append(_make_chunk(b"IEND", b""))
    return b"".join([_SIGNATURE, *(part for chunk in chunks for part in chunk)])


def _make_scanlines(samples: np.ndarray, pixel_bytes: int) -> np.ndarray:
    if pixel_bytes > 1:
        big_endian_samples = np.ascontiguousarray(samples, samples.dtype.newbyteorder(">"))
        return filter_rows(big_endian_samples.reshape(len(samples), -1).view(np.uint8), pixel_bytes)
    # A mask's rows are runs already, and a filter would only split them.
    scanlines = np.empty((samples.shape[0], 1 + samples.shape[1]), np.uint8)
    scanlines[:, 0] = 0
    scanlines[:, 1:] = samples
    return scanlines


def _make_chunk(chunk_type: bytes, content: bytes | memoryview) -> _Chunk:
    checksum = imagecodecs.deflate_crc32(chunk_type)
    if content:
        checksum = imagecodecs.deflate_crc32(content, checksum)
    return struct.pack(">I4s", len(content), chunk_type), content, struct.pack(">I", checksum)
