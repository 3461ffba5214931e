"""`downsample` in Numba.

The filter is separable. For a group of LANES_PER_PART output rows and a strip of output columns, the kernel
1. filters vertically, into one line for each output row;
2. transposes the lines, so that a SIMD vector holds one column of all of them;
3. filters horizontally, with one vector operation a tap;
4. normalizes, and recomputes the outputs that aren't finite, this time testing each sample for NaN.
"""

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from crispseg.kernels.downsample.ratio import Ratio
from crispseg.kernels.runtime.dispatch import get_accumulator_dtype
from crispseg.kernels.runtime.numba_kernel import jit_inline
from crispseg.kernels.runtime.numba_parallel import ParallelKernel
from crispseg.kernels.runtime.numba_simd import LANES_PER_PART, load, make_vector, store, transpose_block

# The taps in a strip of output columns, which bounds the buffers for very wide images. With 2048, an image takes a
# fifth longer.
MAX_STRIP_TAPS = 32768
MAX_INTERLEAVED_CHANNELS = 4


def _compute_taps(
    ratio: Ratio, input_length: int, output_length: int, dtype: torch.dtype
) -> tuple[ndarray, Tensor, Tensor]:
    """Return for each output the index of its first sample, its weights (output_length, taps), and their sum."""
    output_index = np.arange(output_length)[:, None]
    tap_count = min(ratio.tap_count, input_length)
    first_index = (output_index - 1) * ratio.numerator // max(ratio.denominator, 1) + 1
    first_index = np.clip(first_index, 0, input_length - tap_count)
    distances = np.abs((first_index + np.arange(tap_count)) * ratio.denominator - output_index * ratio.numerator)
    weights = np.maximum(ratio.numerator - distances, 0) * ratio.weight_scale
    return first_index[:, 0].copy(), torch.from_numpy(weights).to(dtype), torch.from_numpy(weights.sum(1)).to(dtype)


@jit_inline
def _filter_vertically(rows: ndarray, first_column: int, weights: ndarray, line: ndarray) -> None:
    """Set `line` to the weighted sum of the first `rows`, from `first_column` on. Rows are added four at a time."""
    to_float = line.dtype.type
    unrolled_tap_count = len(weights) // 4 * 4
    line[:] = 0
    for tap in range(0, unrolled_tap_count, 4):
        w0, w1, w2, w3 = weights[tap : tap + 4]
        row0 = rows[tap][first_column:]
        row1 = rows[tap + 1][first_column:]
        row2 = rows[tap + 2][first_column:]
        row3 = rows[tap + 3][first_column:]
        for i in range(len(line)):
            partial_sum = line[i] + w0 * to_float(row0[i]) + w1 * to_float(row1[i])
            line[i] = partial_sum + w2 * to_float(row2[i]) + w3 * to_float(row3[i])
    for tap in range(unrolled_tap_count, len(weights)):
        weight = weights[tap]
        row = rows[tap][first_column:]
        if weight > 0:
            for i in range(len(line)):
                line[i] += weight * to_float(row[i])


@jit_inline
def _transpose_lines(lines: ndarray, line_length: int, transposed: ndarray) -> None:
    """Copy `lines` (LANES_PER_PART, line_length) into the flat `transposed` (line_length, LANES_PER_PART)."""
    for i in range(0, line_length, LANES_PER_PART):
        transpose_block(lines, i, lines.shape[1], transposed, i * LANES_PER_PART, LANES_PER_PART)


@jit_inline
def _filter_horizontally(
    transposed: ndarray, offset: int, channel_count: int, x_starts: ndarray, x_weights: ndarray, sums: ndarray
) -> None:
    """Fill `sums` (outputs, LANES_PER_PART) for the channel whose sample x is vector x·channel_count + offset."""
    span = (0,)
    for x in range(len(x_starts)):
        total = make_vector(transposed, 0, span)
        first_vector = x_starts[x] * channel_count + offset
        weights = x_weights[x]
        for tap in range(len(weights)):
            samples = load(transposed, (first_vector + tap * channel_count) * LANES_PER_PART, span)
            total = samples * weights[tap] + total
        store(sums, x * LANES_PER_PART, total)


@jit_inline
def _normalize_sums(sums: ndarray, y_weight_sum: float, x_weight_sums: ndarray, result: ndarray) -> bool:
    """Set `result` to `sums` divided by their weights, and return whether all of it is finite."""
    is_finite = True
    # `sums` is strided, so it is copied first, and the division runs on contiguous memory.
    for x in range(len(result)):
        result[x] = sums[x]
    for x in range(len(result)):
        result[x] /= y_weight_sum * x_weight_sums[x]
        is_finite &= abs(result[x]) < np.inf
    return is_finite


@jit_inline
def _filter_window_with_nan(window: ndarray, y_weights: ndarray, x_weights: ndarray) -> float:
    """Return one output, ignoring NaN samples and infinite samples of weight 0."""
    total = valid_weight = nan_weight = 0.0
    for i in range(len(y_weights)):
        for j in range(len(x_weights)):
            weight = np.float64(y_weights[i]) * x_weights[j]
            if window[i, j] != window[i, j]:
                nan_weight += weight
            elif weight > 0:
                total = total + weight * window[i, j]
                valid_weight = valid_weight + weight
    return np.nan if 2 * nan_weight > valid_weight else total / valid_weight


@jit_inline
def _recompute_non_finite(
    rows: ndarray, y_weights: ndarray, x_starts: ndarray, x_weights: ndarray, result: ndarray
) -> None:
    for x in range(len(result)):
        if not abs(result[x]) < np.inf:
            result[x] = _filter_window_with_nan(rows[:, x_starts[x] :], y_weights, x_weights[x])


@ParallelKernel
def _downsample_kernel(
    start: int,
    stop: int,
    images: ndarray,  # (B, H, W·channel_count), with interleaved channels
    channel_count: int,
    output: ndarray,  # (B·channel_count, h, w)
    y_starts: ndarray,  # (h,), each output row's first input row
    y_weights: ndarray,  # (h, taps)
    y_weight_sums: ndarray,  # (h,)
    x_starts: ndarray,  # (w,), each output column's first input column
    x_weights: ndarray,  # (w, taps)
    x_weight_sums: ndarray,  # (w,)
) -> None:
    """A task is one output row of one image, in all its channels."""
    _, output_height, output_width = output.shape
    tap_count = x_weights.shape[1]
    strip_width = min(output_width, max(1, MAX_STRIP_TAPS // (tap_count * channel_count)))
    max_line_length = min(images.shape[2], (strip_width + 1) * tap_count * channel_count)
    max_line_length += -max_line_length % LANES_PER_PART  # `_transpose_lines` copies whole blocks
    lines = np.zeros((LANES_PER_PART, max_line_length), output.dtype)
    transposed = np.empty(max_line_length * LANES_PER_PART, output.dtype)
    sums = np.empty((strip_width, LANES_PER_PART), output.dtype)
    for first_task in range(start, stop, LANES_PER_PART):
        lane_count = min(LANES_PER_PART, stop - first_task)
        for strip_start in range(0, output_width, strip_width):
            strip_stop = min(strip_start + strip_width, output_width)
            strip_x_starts = x_starts[strip_start:strip_stop]
            strip_weights = x_weights[strip_start:strip_stop]
            strip_weight_sums = x_weight_sums[strip_start:strip_stop]
            first_column = strip_x_starts[0] * channel_count
            line_length = (strip_x_starts[-1] - strip_x_starts[0] + tap_count) * channel_count
            for lane in range(lane_count):
                image, y = divmod(first_task + lane, output_height)
                _filter_vertically(images[image][y_starts[y] :], first_column, y_weights[y], lines[lane][:line_length])
            _transpose_lines(lines, line_length, transposed)
            for channel in range(channel_count):
                offset = channel - first_column
                _filter_horizontally(transposed, offset, channel_count, strip_x_starts, strip_weights, sums)
                for lane in range(lane_count):
                    image, y = divmod(first_task + lane, output_height)
                    result = output[image * channel_count + channel, y][strip_start:strip_stop]
                    if not _normalize_sums(sums[:, lane], y_weight_sums[y], strip_weight_sums, result):
                        rows = images[image, y_starts[y] :, channel::channel_count]
                        _recompute_non_finite(rows, y_weights[y], strip_x_starts, strip_weights, result)


def downsample(planes: Tensor, output: Tensor, y_ratio: Ratio, x_ratio: Ratio) -> None:
    dtype = get_accumulator_dtype(planes.dtype)
    if planes.dtype != torch.uint8:
        planes = planes.to(dtype)
    interleaved = planes.permute(1, 2, 0)  # an image decoder's layout, which is read without a copy
    if interleaved.is_contiguous() and len(planes) <= MAX_INTERLEAVED_CHANNELS:
        images = interleaved.flatten(1)[None]
        channel_count = len(planes)
    else:
        images = planes.contiguous()
        channel_count = 1
    result = output if output.dtype == dtype else torch.empty_like(output, dtype=dtype)
    y_taps = _compute_taps(y_ratio, planes.shape[1], output.shape[1], dtype)
    x_taps = _compute_taps(x_ratio, planes.shape[2], output.shape[2], dtype)
    _downsample_kernel(len(images) * output.shape[1], images, channel_count, result, *y_taps, *x_taps)
    output.copy_(result)
