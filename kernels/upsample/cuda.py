"""`sum_upsampled_taps` in Triton. A program gathers the 36 vectors of each of a few output pixels."""

import triton
import triton.language as tl
from torch import Tensor

from crispseg.kernels.runtime.triton_launcher import TritonKernel, ceil_div

BLOCK_PIXELS = tl.constexpr(8)


@triton.jit
def _locate_source(index: tl.tensor, length: tl.tensor, side: tl.tensor) -> tl.tuple:
    """Return the sample before (`side` 0) or after (1) the upsampled `index`, and its weight: 0 in the padding."""
    source = tl.minimum(tl.maximum(((index - 1) >> 1) + side, 0), length - 1)
    weight = tl.where((index & 1) == side, 0.25, 0.75)
    return source, tl.where((index >= 0) & (index < 2 * length), weight, 0.0)


@TritonKernel
def _sum_upsampled_taps_kernel(
    taps_ptr: tl.tensor,  # (B, image_step, 3, 3, CHANNEL_COUNT); an image's first height·width pixels are read
    bias_ptr: tl.tensor,  # (CHANNEL_COUNT,)
    output_ptr: tl.tensor,  # (B, 2·height, 2·width, CHANNEL_COUNT)
    height: tl.int32,
    width: tl.int32,
    image_step: tl.int32,
    CHANNEL_COUNT: tl.constexpr,
) -> None:
    pixel_count = 4 * height * width
    block_count = tl.cdiv(pixel_count, BLOCK_PIXELS)
    image = (tl.program_id(0) // block_count).to(tl.int64)
    pixel = (tl.program_id(0) % block_count * BLOCK_PIXELS + tl.arange(0, BLOCK_PIXELS))[:, None]
    channel = tl.arange(0, CHANNEL_COUNT)[None, :]
    image_ptr = taps_ptr + image * image_step * (9 * CHANNEL_COUNT)
    total = tl.zeros([BLOCK_PIXELS, CHANNEL_COUNT], tl.float32) + tl.load(bias_ptr + channel)
    for tap_y in tl.static_range(3):
        for side_y in tl.static_range(2):
            y, weight_y = _locate_source(pixel // (2 * width) + tap_y - 1, height, side_y)
            for tap_x in tl.static_range(3):
                for side_x in tl.static_range(2):
                    x, weight_x = _locate_source(pixel % (2 * width) + tap_x - 1, width, side_x)
                    offsets = ((y * width + x) * 9 + 3 * tap_y + tap_x) * CHANNEL_COUNT + channel
                    total += tl.load(image_ptr + offsets).to(tl.float32) * (weight_y * weight_x)
    output_ptrs = output_ptr + (image * pixel_count + pixel) * CHANNEL_COUNT + channel
    tl.store(output_ptrs, tl.maximum(total, 0.0, tl.PropagateNan.ALL), pixel < pixel_count)


def sum_upsampled_taps(taps: Tensor, bias: Tensor, output: Tensor) -> None:
    batch_size, height, width, tap_width = taps.shape
    program_count = batch_size * ceil_div(4 * height * width, BLOCK_PIXELS.value)
    _sum_upsampled_taps_kernel(program_count, taps, bias, output, height, width, taps.stride(0) // tap_width, len(bias))
