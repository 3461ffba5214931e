"""Builds a zlib stream (RFC 1950) from segments that are compressed independently."""

import struct
from collections.abc import Iterable
from typing import NamedTuple

import imagecodecs
import numpy as np

from crispseg.kernels.host.deflate import compress_blocks

ZLIB_HEADER = b"\x78\x01"
_EMPTY_FINAL_BLOCK = b"\x03\x00"
_ADLER_MODULUS = 65521


class Segment(NamedTuple):
    """A compressed part of a stream, with the length and the Adler-32 checksum of its uncompressed bytes."""

    blocks: memoryview
    length: int
    checksum: int


def compress_segment(data: np.ndarray) -> Segment:
    """Compress the contiguous uint8 array `data`."""
    flat_data = data.reshape(-1)
    return Segment(compress_blocks(flat_data).data, data.size, imagecodecs.deflate_adler32(flat_data))


def make_trailer(segments: Iterable[Segment]) -> bytes:
    """Return what follows `ZLIB_HEADER` and the blocks of `segments` in their stream."""
    byte_sum = 1
    prefix_sum = 0
    for segment in segments:
        prefix_sum += (segment.checksum >> 16) + (byte_sum - 1) * segment.length
        byte_sum += (segment.checksum & 0xFFFF) - 1
    return _EMPTY_FINAL_BLOCK + struct.pack(">HH", prefix_sum % _ADLER_MODULUS, byte_sum % _ADLER_MODULUS)
