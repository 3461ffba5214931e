"""The median filter in Numba."""

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from crispseg.kernels.runtime.dispatch import get_accumulator_dtype
from crispseg.kernels.runtime.numba_kernel import jit_inline
from crispseg.kernels.runtime.numba_parallel import ParallelKernel


@jit_inline
def _sort_triple(a: float, b: float, c: float) -> tuple[float, float, float]:
    low, high = min(a, b), max(a, b)
    return min(low, c), max(low, min(high, c)), max(high, c)


@jit_inline
def _compute_nan_median(above: ndarray, center: ndarray, below: ndarray, x: int, sort_buffer: ndarray) -> float:
    """Return the lower median of the non-NaN samples around column `x` of three rows, by insertion sort."""
    count = 0
    for row in (above, center, below):
        for column in (max(x - 1, 0), x, min(x + 1, len(center) - 1)):
            if row[column] == row[column]:
                index = count
                while index > 0 and sort_buffer[index - 1] > row[column]:
                    sort_buffer[index] = sort_buffer[index - 1]
                    index -= 1
                sort_buffer[index] = row[column]
                count += 1
    return sort_buffer[(count - 1) // 2] if count else center[x]


@ParallelKernel
def _median_downsample_kernel(
    start: int,
    stop: int,
    planes: ndarray,  # (N, H, W)
    output: ndarray,  # (N, ⌈H/2⌉, ⌈W/2⌉)
) -> None:
    """A task is one output row. Each column of three samples is sorted once, for the windows on both sides of it."""
    _, height, width = planes.shape
    # The sorted columns, with one of padding at each end.
    minima = np.empty(width + 2, output.dtype)
    medians = np.empty(width + 2, output.dtype)
    maxima = np.empty(width + 2, output.dtype)
    sort_buffer = np.empty(9, output.dtype)
    for task in range(start, stop):
        plane = planes[task // output.shape[1]]
        y = task % output.shape[1] * 2
        above, center, below = plane[max(y - 1, 0)], plane[y], plane[min(y + 1, height - 1)]
        output_row = output[task // output.shape[1], y // 2]
        has_nan = False
        for x in range(width):
            minima[x + 1], medians[x + 1], maxima[x + 1] = _sort_triple(above[x], center[x], below[x])
            has_nan |= (above[x] != above[x]) | (center[x] != center[x]) | (below[x] != below[x])
        for padded_row in (minima, medians, maxima):
            padded_row[0] = padded_row[1]
            padded_row[width + 1] = padded_row[width]
        for x in range(len(output_row)):
            output_row[x] = _sort_triple(
                _sort_triple(minima[2 * x], minima[2 * x + 1], minima[2 * x + 2])[2],
                _sort_triple(medians[2 * x], medians[2 * x + 1], medians[2 * x + 2])[1],
                _sort_triple(maxima[2 * x], maxima[2 * x + 1], maxima[2 * x + 2])[0],
            )[1]
        if has_nan:
            for x in range(len(output_row)):
                output_row[x] = _compute_nan_median(above, center, below, 2 * x, sort_buffer)


def median_downsample(planes: Tensor, output: Tensor) -> None:
    # Numba has no 16-bit floats, so those are converted.
    dtype = planes.dtype if planes.dtype == torch.uint8 else get_accumulator_dtype(planes.dtype)
    result = output if output.dtype == dtype else torch.empty_like(output, dtype=dtype)
    _median_downsample_kernel(len(output) * output.shape[1], planes.to(dtype).contiguous(), result)
    output.copy_(result)
