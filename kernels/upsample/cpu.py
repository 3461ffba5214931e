"""`sum_upsampled_taps` in Numba."""

import numpy as np
from torch import Tensor

from crispseg.kernels.runtime.numba_kernel import jit_inline
from crispseg.kernels.runtime.numba_parallel import ParallelKernel
from crispseg.kernels.runtime.numba_simd import LANES_PER_PART, get_vector_span, load, maximum, store

_SPAN = get_vector_span(4 * LANES_PER_PART)


@jit_inline
def _locate_source(index: int, length: int, side: int) -> tuple[int, float]:
    """Return the sample before (`side` 0) or after (1) the upsampled `index`, and its weight: 0 in the padding."""
    source = min(max(((index - 1) >> 1) + side, 0), length - 1)
    weight = 0.25 if (index & 1) == side else 0.75
    return source, weight if 0 <= index < 2 * length else 0.0


@ParallelKernel
def _sum_upsampled_taps_kernel(
    start: int,
    stop: int,
    taps: np.ndarray,  # (height, width, 9·channels)
    bias: np.ndarray,  # (channels,)
    output: np.ndarray,  # (2·height, 2·width, channels)
) -> None:
    """A task is a row of the output."""
    height, width, _ = taps.shape
    channel_count = len(bias)
    offsets = np.empty(36, np.int64)
    weights = np.empty(36, np.float32)
    for pixel in range(start * 2 * width, stop * 2 * width):
        for row in range(6):  # three taps, each with two sides
            y, weight_y = _locate_source(pixel // (2 * width) + row // 2 - 1, height, row % 2)
            for column in range(6):
                x, weight_x = _locate_source(pixel % (2 * width) + column // 2 - 1, width, column % 2)
                offsets[6 * row + column] = ((y * width + x) * 9 + row // 2 * 3 + column // 2) * channel_count
                weights[6 * row + column] = weight_y * weight_x
        for channel in range(0, channel_count, LANES_PER_PART * len(_SPAN)):
            total = load(bias, channel, _SPAN)
            for index in range(36):
                total = total + load(taps, offsets[index] + channel, _SPAN) * weights[index]
            store(output, pixel * channel_count + channel, maximum(total, 0))


def sum_upsampled_taps(taps: Tensor, bias: Tensor, output: Tensor) -> None:
    for image_taps, image_output in zip(taps, output, strict=True):
        _sum_upsampled_taps_kernel(len(image_output), image_taps, bias, image_output)
