"""Selects the JPEG files that a GPU's decoder renders as the CPU's does, and reduces them to what it needs.

Every other file, including a truncated one or one with a damaged header, is left to the CPU's decoder.
"""

import io
import math
import struct
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from PIL import Image

from crispseg.kernels.host.jpeg_scan import is_complete_scan
from crispseg.models.errors import CrispsegError
from crispseg.models.imaging.limits import ImageLimits
from crispseg.models.imaging.orientation import TRANSPOSED_ORIENTATIONS, UPRIGHT, get_orientation
from crispseg.models.imaging.primaries import Matrix, find_primaries_matrix

# The CPU decodes a smaller image sooner. The hardware decoder takes no larger one.
MIN_SIDE = 64
MAX_SIDE = 16_384
MAX_SEGMENT_COUNT = 64
MAX_TABLE_BYTES = 4096
MARKER_SEARCH_BYTES = 1 << 18  # at a time, so that the temporary arrays stay in the cache

_START_OF_IMAGE = b"\xff\xd8"
_END_OF_IMAGE = b"\xff\xd9"
_BASELINE_FRAME = 0xC0
_HUFFMAN_TABLES = 0xC4
_FIRST_RESTART = 0xD0
_START_OF_SCAN = 0xDA
_QUANTIZATION_TABLES = 0xDB
_RESTART_INTERVAL = 0xDD
_METADATA = (0xE1, 0xE2)  # EXIF and XMP; the ICC profile
_ADOBE = 0xEE
_IGNORED = frozenset([*range(0xE0, 0xF0), 0xFE])  # application data, and comments
_SEGMENT_HEADER = struct.Struct(">BBH")  # 0xFF, the marker, and the length after the marker
_FRAME_SIZE = struct.Struct(">4xBHH")  # bit depth, height, width
_ADOBE_YCBCR_TRANSFORM = b"\x01"
# The sampling factors of Y, Cb and Cr for 4:4:4, 4:2:2 and 4:2:0, and of a gray image.
_SAMPLING_FACTORS = (b"\x11\x11\x11", b"\x21\x11\x11", b"\x22\x11\x11", b"\x11")
# The class and id of each Huffman table of a baseline JPEG, with the number of symbols that it may have.
_MAX_SYMBOL_COUNTS = {0x00: 12, 0x01: 12, 0x10: 162, 0x11: 162}
_HUFFMAN_TABLE_BYTES = 16 + 256
_COMPONENT_IDS = b"\x01\x02\x03"  # others may mean RGB


class GpuDecodeError(CrispsegError):
    """The GPU couldn't decode a `BaselineJpeg`. The caller decodes its file on the CPU instead."""


@dataclass(frozen=True)
class BaselineJpeg:
    """An undecoded image, which has the `shape` and `size` of its pixel array.

    Attributes:
        data: A JPEG file of one scan, without metadata.
        shape: (height, width, 3) of the upright image.
        orientation: The EXIF orientation that makes the decoded image upright.
        primaries_matrix: Converts the decoded image's linear colors to sRGB's, or None if they are sRGB's.
    """

    data: bytes
    shape: tuple[int, int, int]
    orientation: int = UPRIGHT
    primaries_matrix: Matrix | None = None

    @property
    def size(self) -> int:
        height, width, channel_count = self.shape
        return height * width * channel_count


class _Header(NamedTuple):
    tables: bytes  # the segments of quantization tables, Huffman tables and the restart interval
    frame: bytes
    scan: bytes
    end_offset: int
    metadata_bytes: int
    restart_interval: int  # 0 without restart markers


class _Coding(NamedTuple):
    """See `is_complete_scan`."""

    huffman_tables: np.ndarray
    block_tables: np.ndarray
    unit_height: int
    unit_width: int


def parse_baseline_jpeg(data: bytes, limits: ImageLimits, max_metadata_bytes: float = math.inf) -> BaselineJpeg | None:
    """Return the file `data` for a GPU to decode, or None if it isn't an ordinary, complete JPEG within `limits`.

    It is also None if the file's EXIF, XMP and profile, which are slow to parse, exceed `max_metadata_bytes`.
    Use no result of its pixels before `check_scan` has passed.
    """
    header = _parse_header(data)
    if header is None or len(header.tables) > MAX_TABLE_BYTES or len(header.frame) <= _FRAME_SIZE.size:
        return None
    if header.metadata_bytes > max_metadata_bytes:
        return None
    bit_depth, height, width = _FRAME_SIZE.unpack_from(header.frame)
    if bit_depth != 8 or min(height, width) < MIN_SIDE or max(height, width) > min(MAX_SIDE, limits.max_side):
        return None
    components = header.frame[_FRAME_SIZE.size :]
    if height * width > limits.max_pixels or _parse_coding(header.tables, components, header.scan) is None:
        return None
    scan_end = _find_marker(data, header.end_offset, header.restart_interval > 0)
    if scan_end is None or not data.startswith(_END_OF_IMAGE, scan_end):
        return None
    orientation = UPRIGHT
    primaries_matrix = None
    if header.metadata_bytes:
        try:
            image = Image.open(io.BytesIO(data), formats=["JPEG"])
            orientation = get_orientation(image)
            primaries_matrix = find_primaries_matrix(image.info.get("icc_profile"), image.mode)
        except Exception:  # an UnsupportedProfileError, or damaged metadata, whose errors have no common base
            return None
    scan_data = memoryview(data)[header.end_offset : scan_end]
    file = b"".join([_START_OF_IMAGE, header.tables, header.frame, header.scan, scan_data, _END_OF_IMAGE])
    shape = (width, height, 3) if orientation in TRANSPOSED_ORIENTATIONS else (height, width, 3)
    return BaselineJpeg(file, shape, orientation, primaries_matrix)


def check_scan(jpeg: BaselineJpeg) -> None:
    """Raise `GpuDecodeError` unless the scan of `jpeg`, from `parse_baseline_jpeg`, codes every pixel.

    The hardware reports no error for a damaged scan, and leaves an earlier image's pixels where it ends too soon.
    This takes about as long as a job on a GPU, and releases the GIL, so the two can run together.
    """
    header = _parse_header(jpeg.data)
    assert header is not None
    _, height, width = _FRAME_SIZE.unpack_from(header.frame)
    coding = _parse_coding(header.tables, header.frame[_FRAME_SIZE.size :], header.scan)
    assert coding is not None
    unit_count = math.ceil(height / coding.unit_height) * math.ceil(width / coding.unit_width)
    data = np.frombuffer(jpeg.data, np.uint8)[header.end_offset : -len(_END_OF_IMAGE)]
    if not is_complete_scan(data, coding.huffman_tables, coding.block_tables, unit_count, header.restart_interval):
        raise GpuDecodeError("the scan is damaged")


def _parse_header(data: bytes) -> _Header | None:
    """Return the segments up to the first scan's data, or None unless they describe one baseline frame."""
    if not data.startswith(_START_OF_IMAGE):
        return None
    offset = len(_START_OF_IMAGE)
    tables = frame = b""
    metadata_bytes = 0
    restart_interval = 0
    for _ in range(MAX_SEGMENT_COUNT):
        if offset + _SEGMENT_HEADER.size > len(data):
            return None
        prefix, marker, length = _SEGMENT_HEADER.unpack_from(data, offset)
        if prefix != 0xFF or length < 2:
            return None
        segment = data[offset : offset + 2 + length]
        offset += 2 + length
        if marker == _START_OF_SCAN:
            return _Header(tables, frame, segment, offset, metadata_bytes, restart_interval)
        if marker == _BASELINE_FRAME and not frame:
            frame = segment
        elif marker in (_QUANTIZATION_TABLES, _HUFFMAN_TABLES, _RESTART_INTERVAL):
            tables += segment
            if marker == _RESTART_INTERVAL:
                restart_interval = int.from_bytes(segment[4:6])
        elif marker in _METADATA:
            metadata_bytes += length
        elif marker not in _IGNORED or (marker == _ADOBE and segment[15:16] != _ADOBE_YCBCR_TRANSFORM):
            return None
    return None


@lru_cache(maxsize=64)
def _parse_coding(tables: bytes, components: bytes, scan: bytes) -> _Coding | None:
    """Return how the scan is coded, or None unless it has all of a gray or YCbCr image, with valid tables.

    Args:
        components: The frame header from its component count on: then an id, sampling factors and a table for each.
        scan: The scan header: from its fifth byte, the component count, then an id and two tables for each.
    """
    component_ids = components[1::3]
    sampling_factors = components[2::3]
    if sampling_factors not in _SAMPLING_FACTORS or not _COMPONENT_IDS.startswith(component_ids):
        return None
    if scan[5:-3:2] != component_ids or scan[-3:] != b"\x00\x3f\x00":  # all 64 coefficients, at full precision
        return None
    if components[0] != len(sampling_factors) or not _is_accepted_by_libjpeg(tables, components, scan):
        return None
    huffman_tables = _parse_huffman_tables(tables)
    vertical_factor = sampling_factors[0] & 0xF
    horizontal_factor = sampling_factors[0] >> 4
    component_tables = [(pair >> 4, 0x10 | pair & 0xF) for pair in scan[6:-3:2]]
    block_table_ids = component_tables[:1] * (vertical_factor * horizontal_factor) + component_tables[1:]
    used_ids = {table_id for pair in block_table_ids for table_id in pair}
    if not used_ids <= huffman_tables.keys():  # libjpeg has default tables, which Motion JPEG relies on
        return None
    if any(len(table) > 16 + _MAX_SYMBOL_COUNTS.get(table_id, -1) for table_id, table in huffman_tables.items()):
        return None
    table_ids = list(_MAX_SYMBOL_COUNTS)
    # libjpeg has validated only the tables that are used.
    rows = [huffman_tables[table_id] if table_id in used_ids else b"" for table_id in table_ids]
    padded_rows = b"".join(row.ljust(_HUFFMAN_TABLE_BYTES, b"\0") for row in rows)
    block_rows = bytes(table_ids.index(table_id) for pair in block_table_ids for table_id in pair)
    return _Coding(
        np.frombuffer(padded_rows, np.uint8).reshape(len(rows), -1),
        np.frombuffer(block_rows, np.uint8).reshape(-1, 2),
        8 * vertical_factor,
        8 * horizontal_factor,
    )


def _is_accepted_by_libjpeg(tables: bytes, components: bytes, scan: bytes) -> bool:
    """Return whether libjpeg decodes one pixel with these segments, from a scan with no data."""
    frame = struct.pack(">BBHBHH", 0xFF, _BASELINE_FRAME, 7 + len(components), 8, 1, 1) + components
    try:
        Image.open(io.BytesIO(_START_OF_IMAGE + tables + frame + scan + _END_OF_IMAGE), formats=["JPEG"]).load()
    except OSError:
        return False
    return True


def _parse_huffman_tables(tables: bytes) -> dict[int, bytes]:
    """Return the 16 counts and the symbols of each Huffman table in the segments `tables`, by its class and id."""
    huffman_tables = {}
    offset = 0
    while offset < len(tables):
        _, marker, length = _SEGMENT_HEADER.unpack_from(tables, offset)
        id_offset = offset + _SEGMENT_HEADER.size
        offset += 2 + length
        while marker == _HUFFMAN_TABLES and id_offset < offset:
            start = id_offset + 1
            stop = start + 16 + sum(tables[start : start + 16])
            huffman_tables[tables[id_offset]] = tables[start:stop]
            id_offset = stop
    return huffman_tables


def _find_marker(data: bytes, start: int, skips_restarts: bool) -> int | None:
    """Return the offset of the first marker from `start` on. In a scan, 0xFF followed by 0 is data."""
    values = np.frombuffer(data, np.uint8)
    for offset in range(start, len(data) - 1, MARKER_SEARCH_BYTES):
        chunk = values[offset : offset + MARKER_SEARCH_BYTES + 1]
        is_marker = (chunk[:-1] == 0xFF) & (chunk[1:] != 0)
        if skips_restarts:
            is_marker &= chunk[1:] & 0xF8 != _FIRST_RESTART
        index = int(is_marker.argmax())
        if is_marker[index]:
            return offset + index
    return None
