"""Tints an image with its classes' colors, and encodes it as a JPEG."""

import struct

import imagecodecs
import numpy as np
from PIL import Image

from crispseg.kernels.host.runs import find_runs, tint_rows
from crispseg.models.inference.jobs import limit_size
from crispseg.models.outputs.label_mapping import LabelMapping
from crispseg.models.outputs.strips import get_strip_height, map_strips

OVERLAY_OPACITY = 140  # of 256
JPEG_QUALITY = 90
MAX_JPEG_SIDE = 65500  # libjpeg's limit

# The side of a minimum coded unit with 4:2:0 subsampling.
_MCU_SIDE = 16
_START_OF_FRAME = 0xC0
_FIRST_RESTART = 0xD0
_END_OF_IMAGE = 0xD9
_START_OF_SCAN = 0xDA
_DEFINE_RESTART_INTERVAL = 0xDD


def encode_overlay(image: np.ndarray, labels: np.ndarray, label_mapping: LabelMapping) -> bytes:
    """Return a JPEG of the uint8 `image` (H, W, 3), in which selected classes that aren't black are tinted.

    An image whose long side exceeds `MAX_JPEG_SIDE` is downsampled to it.
    """
    is_tinted = label_mapping.colors.any(1) & label_mapping.make_label_flags(label_mapping.get_selected_labels())
    tints = np.column_stack([label_mapping.colors, is_tinted * OVERLAY_OPACITY]).astype(np.uint8)
    runs = find_runs(labels)
    height, width = limit_size(runs.size, MAX_JPEG_SIDE)
    if (height, width) != runs.size:
        overlay = Image.fromarray(tint_rows(runs, image, tints, slice(0, len(image))))
        return _encode_jpeg(np.asarray(overlay.resize((width, height))))
    strips = map_strips(lambda rows: _encode_jpeg(tint_rows(runs, image, tints, rows)), height, 3 * width, _MCU_SIDE)
    mcus_per_strip = get_strip_height(3 * width, _MCU_SIDE) // _MCU_SIDE * -(-width // _MCU_SIDE)
    return strips[0] if len(strips) == 1 else _join_jpegs(strips, height, mcus_per_strip)


def _encode_jpeg(pixels: np.ndarray) -> bytes:
    return bytes(imagecodecs.jpeg8_encode(pixels, JPEG_QUALITY, subsampling="420", optimize=False))


def _join_jpegs(strips: list[bytes], height: int, mcus_per_strip: int) -> bytes:
    """Return one JPEG in which each of `strips`, whose headers differ only in the height, is a restart interval."""
    frame_offset = _find_marker(strips[0], _START_OF_FRAME)
    scan_offset = _find_marker(strips[0], _START_OF_SCAN)
    data_offset = _skip_segment(strips[0], scan_offset)
    header = bytearray(strips[0][:scan_offset])
    struct.pack_into(">H", header, frame_offset + 5, height)
    header += struct.pack(">BBHH", 0xFF, _DEFINE_RESTART_INTERVAL, 4, mcus_per_strip)
    header += strips[0][scan_offset:data_offset]
    parts: list[bytes | bytearray | memoryview] = [header]
    for index, strip in enumerate(strips):
        marker = _END_OF_IMAGE if index == len(strips) - 1 else _FIRST_RESTART + index % 8
        parts += [memoryview(strip)[data_offset:-2], bytes([0xFF, marker])]
    return b"".join(parts)


def _find_marker(jpeg: bytes, marker: int) -> int:
    offset = 2
    while jpeg[offset + 1] != marker:
        offset = _skip_segment(jpeg, offset)
    return offset


def _skip_segment(jpeg: bytes, offset: int) -> int:
    return offset + 2 + int.from_bytes(jpeg[offset + 2 : offset + 4])
