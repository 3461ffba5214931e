"""Packing and resampling of scores in Numba."""

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from crispseg.kernels.runtime.memory import allocate_tensor
from crispseg.kernels.runtime.numba_kernel import jit_inline
from crispseg.kernels.runtime.numba_parallel import ParallelKernel
from crispseg.kernels.runtime.numba_simd import (
    LANES_PER_PART,
    VectorSpan,
    exp,
    find_lane,
    get_vector_span,
    load,
    make_vector,
    maximum,
    reduce_max,
    reduce_sum,
    store,
    transpose_block,
)
from crispseg.kernels.scores import AxisMapping

# The points that are transposed at a time. Their rows stay in the L1 cache.
TILE_POINTS = 256


@ParallelKernel
def _transpose_kernel(
    start: int,
    stop: int,
    planes: ndarray,  # (B, L, points)
    rows: ndarray,  # (B·points, padded L)
    padding: float,
    is_packing: bool,  # copy from planes to rows; otherwise from rows to planes
) -> None:
    """A task is one tile of one image. Unsigned indices spare Numba's check for negative ones."""
    _, label_count, point_count = planes.shape
    row_width = rows.shape[1]
    tiles_per_image = -(-point_count // TILE_POINTS)
    for task in range(start, stop):
        image = task // tiles_per_image
        first_point = task % tiles_per_image * TILE_POINTS
        tile_size = min(TILE_POINTS, point_count - first_point)
        first_row = image * point_count + first_point
        if min(label_count, tile_size) >= LANES_PER_PART:
            # The last block on each axis overlaps the one before it.
            for block_label in range(0, label_count, LANES_PER_PART):
                label = min(block_label, label_count - LANES_PER_PART)
                for block_index in range(0, tile_size, LANES_PER_PART):
                    i = min(block_index, tile_size - LANES_PER_PART)
                    plane_offset = (image * label_count + label) * point_count + first_point + i
                    row_offset = (first_row + i) * row_width + label
                    if is_packing:
                        transpose_block(planes, plane_offset, point_count, rows, row_offset, row_width)
                    else:
                        transpose_block(rows, row_offset, row_width, planes, plane_offset, point_count)
        else:
            for label in range(label_count):
                for i in range(tile_size):
                    if is_packing:
                        rows[np.uint64(first_row + i), label] = planes[image, label, np.uint64(first_point + i)]
                    else:
                        planes[image, label, np.uint64(first_point + i)] = rows[np.uint64(first_row + i), label]
        if is_packing:
            for label in range(label_count, row_width):
                for i in range(tile_size):
                    rows[np.uint64(first_row + i), label] = padding


def _count_tiles(planes: Tensor) -> int:
    return len(planes) * -(-planes.shape[2] // TILE_POINTS)


def pack(planes: Tensor, rows: Tensor, padding: float) -> None:
    _transpose_kernel(_count_tiles(planes), planes.to(rows.dtype), rows, padding, True)


def unpack(rows: Tensor, shape: torch.Size, dtype: torch.dtype) -> Tensor:
    planes = allocate_tensor(shape, rows.dtype)
    flat_planes = planes.flatten(2)
    _transpose_kernel(_count_tiles(flat_planes), flat_planes, rows.contiguous(), 0.0, False)
    return planes.to(dtype)


@jit_inline
def _compute_taps(index: int, step: float, offset: float, source_length: int) -> tuple[int, int, np.float32]:
    """Return the two source indices that output `index` interpolates, and the second one's weight.

    A position on a sample takes that sample twice, since a weight of 0 would turn the padding's -inf into NaN.
    """
    position = min(max(index * step + offset, 0.0), source_length - 1.0)
    low = int(position)
    fraction = np.float32(position - low)
    nearest = low + int(fraction)
    return (low, low + 1, fraction) if 0 < fraction < 1 else (nearest, nearest, np.float32(0.5))


@ParallelKernel
def _resample_kernel(
    start: int,
    stop: int,
    scores: ndarray,  # (h, w, padded L)
    y_step: float,
    y_offset: float,
    output_width: int,
    x_step: float,
    x_offset: float,
    output: ndarray,  # (points, padded L), or empty
    labels: ndarray,  # (points,), or empty
    confidence: ndarray,  # (points,), or empty
    span: VectorSpan,
) -> None:
    """A task is one line of output pixels: interpolate two source lines vertically, then each pixel horizontally."""
    height, width, row_width = scores.shape
    lane_count = LANES_PER_PART * len(span)
    line = np.empty(width * row_width, scores.dtype)
    point_scores = np.empty(row_width, scores.dtype)
    for y in range(start, stop):
        top, bottom, bottom_weight = _compute_taps(y, y_step, y_offset, height)
        for offset in range(0, len(line), lane_count):
            weighted_top = load(scores, top * len(line) + offset, span) * (1 - bottom_weight)
            store(line, offset, load(scores, bottom * len(line) + offset, span) * bottom_weight + weighted_top)
        for x in range(output_width):
            left, right, right_weight = _compute_taps(x, x_step, x_offset, width)
            point = y * output_width + x
            maxima = make_vector(point_scores, -np.inf, span)
            for column in range(0, row_width, lane_count):
                weighted_left = load(line, left * row_width + column, span) * (1 - right_weight)
                interpolated = load(line, right * row_width + column, span) * right_weight + weighted_left
                if len(output):
                    store(output, point * row_width + column, interpolated)
                else:
                    store(point_scores, column, interpolated)
                    maxima = maximum(maxima, interpolated)
            if len(labels):
                max_score = reduce_max(maxima)
                label = 0
                for column in range(0, row_width, lane_count):
                    lane = find_lane(load(point_scores, column, span), max_score)
                    if lane < lane_count:
                        label = column + lane
                        break
                labels[point] = label
                if len(confidence):
                    exp_sums = make_vector(point_scores, 0, span)
                    for column in range(0, row_width, lane_count):
                        exp_sums = exp_sums + exp(load(point_scores, column, span) - max_score)
                    confidence[point] = 255 / reduce_sum(exp_sums) + 0.5


def resample(
    scores: Tensor,
    y: AxisMapping,
    x: AxisMapping,
    output: Tensor | None,
    labels: Tensor | None,
    confidence: Tensor | None,
) -> None:
    # An absent output is passed as an empty array, so that all cases share one compiled signature.
    row_width = scores.shape[2]
    rows = scores[0, :0] if output is None else output.view(-1, row_width)
    flat_labels = np.empty(0, np.uint8) if labels is None else labels.view(-1)
    flat_confidence = np.empty(0, np.uint8) if confidence is None else confidence.view(-1)
    span = get_vector_span(row_width)
    _resample_kernel(y.length, scores, y.step, y.offset, *x, rows, flat_labels, flat_confidence, span)
