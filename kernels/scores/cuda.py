"""Packing and resampling of scores in Triton.

The kernels take the row width divided by 8. Multiplying it back proves to the compiler that rows are aligned for vector
loads, without a compiled variant for each width.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from crispseg.kernels.runtime.triton_launcher import TritonKernel, ceil_div, next_power_of_two, to_accumulator_dtype
from crispseg.kernels.scores import AxisMapping

TRANSPOSE_BLOCK_ELEMENTS = 2048
MAX_TRANSPOSE_BLOCK_COLUMNS = 32
RESAMPLE_BLOCK_BYTES = 2048


@TritonKernel
def _transpose_kernel(
    planes_ptr: tl.tensor,  # (B, label_count, point_count)
    rows_ptr: tl.tensor,  # (B·point_count, row width)
    label_count: tl.int32,
    point_count: tl.int64,
    row_width_div_8: tl.int32,
    padding: tl.float32,
    IS_PACKING: tl.constexpr,  # copy from planes to rows; otherwise from rows to planes
    BLOCK_POINTS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    """A program transposes one block of points and labels of one image."""
    column_block_count = tl.cdiv(row_width_div_8 * 8, BLOCK_COLUMNS)
    point_block_count = tl.cdiv(point_count, BLOCK_POINTS)
    image = tl.program_id(0) // column_block_count // point_block_count
    first_point = tl.program_id(0) // column_block_count % point_block_count * BLOCK_POINTS
    point = (first_point + tl.arange(0, BLOCK_POINTS))[:, None]
    label = (tl.program_id(0) % column_block_count * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS))[None, :]
    plane_ptrs = planes_ptr + (image * label_count + label) * point_count + point
    row_ptrs = rows_ptr + (image * point_count + point) * (row_width_div_8 * 8) + label
    plane_mask = (point < point_count) & (label < label_count)
    row_mask = (point < point_count) & (label < row_width_div_8 * 8)
    if IS_PACKING:
        scores = to_accumulator_dtype(tl.load(plane_ptrs, plane_mask))
        tl.store(row_ptrs, tl.where(plane_mask, scores, padding), row_mask)
    else:
        tl.store(plane_ptrs, tl.load(row_ptrs, row_mask), plane_mask)


def _launch_transpose(planes: Tensor, rows: Tensor, padding: float, is_packing: bool) -> None:
    batch_size, label_count = planes.shape[:2]
    row_count, row_width = rows.shape
    point_count = row_count // batch_size
    block_columns = min(MAX_TRANSPOSE_BLOCK_COLUMNS, next_power_of_two(row_width))
    block_points = TRANSPOSE_BLOCK_ELEMENTS // block_columns
    program_count = batch_size * ceil_div(point_count, block_points) * ceil_div(row_width, block_columns)
    _transpose_kernel(
        program_count,
        planes,
        rows,
        label_count,
        point_count,
        row_width // 8,
        padding,
        is_packing,
        block_points,
        block_columns,
    )


def pack(planes: Tensor, rows: Tensor, padding: float) -> None:
    _launch_transpose(planes, rows, padding, is_packing=True)


def unpack(rows: Tensor, shape: torch.Size, dtype: torch.dtype) -> Tensor:
    planes = rows.new_empty(shape, dtype=dtype)
    _launch_transpose(planes, rows, 0.0, is_packing=False)
    return planes


@triton.jit
def compute_taps(index: tl.tensor, step: tl.tensor, offset: tl.tensor, source_length: tl.tensor) -> tl.tuple:
    """Return the two source indices that output `index` interpolates, and the second one's weight."""
    position = tl.minimum(tl.maximum(index * step + offset, 0), source_length - 1)
    low = position.to(tl.int32)
    return low, tl.minimum(low + 1, source_length - 1), position - low


@TritonKernel
def _resample_kernel(
    scores_ptr: tl.tensor,  # (height, width, row width)
    output_ptr: tl.tensor,  # (output_height·output_width, row width), or None
    labels_ptr: tl.tensor,  # (output_height, output_width), if output_ptr is None
    confidence_ptr: tl.tensor,  # (output_height, output_width), or None
    height: tl.int32,
    width: tl.int32,
    row_width_div_8: tl.int32,
    output_height: tl.int32,
    y_step: tl.float32,
    y_offset: tl.float32,
    output_width: tl.int32,
    x_step: tl.float32,
    x_offset: tl.float32,
    BLOCK_POINTS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,  # at least the row width
) -> None:
    """A program interpolates the whole rows of BLOCK_POINTS output pixels, and stores them or their argmax."""
    point = tl.program_id(0) * BLOCK_POINTS + tl.arange(0, BLOCK_POINTS)
    column = tl.arange(0, BLOCK_COLUMNS)[None, :]
    point_mask = point < output_height * output_width
    column_mask = column < row_width_div_8 * 8
    top, bottom, bottom_weight = compute_taps(point // output_width, y_step, y_offset, height)
    left, right, right_weight = compute_taps(point % output_width, x_step, x_offset, width)
    scores = tl.zeros([BLOCK_POINTS, BLOCK_COLUMNS], tl.float32)
    for corner in tl.static_range(4):
        source_point = (bottom if corner // 2 else top) * width + (right if corner % 2 else left)
        y_weight = bottom_weight if corner // 2 else 1 - bottom_weight
        x_weight = right_weight if corner % 2 else 1 - right_weight
        weight = (y_weight * x_weight)[:, None]
        source_ptrs = scores_ptr + column + source_point.to(tl.int64)[:, None] * (row_width_div_8 * 8)
        # A tap of weight 0 is skipped, since it would turn the padding's -inf into NaN.
        scores += weight * tl.load(source_ptrs, column_mask & (weight > 0), 0)
    if output_ptr is not None:
        output_ptrs = output_ptr + column + point.to(tl.int64)[:, None] * (row_width_div_8 * 8)
        tl.store(output_ptrs, scores, point_mask[:, None] & column_mask)
    else:
        scores = tl.where(column_mask, scores, float("-inf"))
        max_score = tl.max(scores, 1)[:, None]
        label_ptrs = labels_ptr + point
        # The modulo gives label 0 to a row of NaN, in which no column equals the maximum.
        label = tl.min(tl.where(scores == max_score, column, BLOCK_COLUMNS), 1) % BLOCK_COLUMNS
        tl.store(label_ptrs, label, point_mask)
        if confidence_ptr is not None:
            confidence_ptrs = confidence_ptr + point
            confidence = 255 / tl.sum(tl.exp(scores - max_score), 1)
            tl.store(confidence_ptrs, (confidence + 0.5).to(tl.int32), point_mask)


def resample(
    scores: Tensor,
    y: AxisMapping,
    x: AxisMapping,
    output: Tensor | None,
    labels: Tensor | None,
    confidence: Tensor | None,
) -> None:
    height, width, row_width = scores.shape
    block_columns = next_power_of_two(row_width)
    block_points = max(1, RESAMPLE_BLOCK_BYTES // scores.itemsize // block_columns)
    _resample_kernel(
        ceil_div(y.length * x.length, block_points),
        scores,
        output,
        labels,
        confidence,
        height,
        width,
        row_width // 8,
        *y,
        *x,
        block_points,
        block_columns,
    )
