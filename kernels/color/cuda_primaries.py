"""Converts an image between RGB color spaces that have sRGB's transfer function, such as from Display P3 to sRGB."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from crispseg.kernels.runtime.triton_launcher import TritonKernel, ceil_div

BLOCK_PIXELS = tl.constexpr(1024)


@triton.jit
def _load_linear(level_ptrs: tl.tensor, mask: tl.tensor) -> tl.tensor:
    encoded = tl.load(level_ptrs, mask, other=0).to(tl.float32) / 255
    return tl.where(encoded <= 0.04045, encoded / 12.92, tl.exp2(2.4 * tl.log2((encoded + 0.055) / 1.055)))


@triton.jit
def _store_encoded(level_ptrs: tl.tensor, linear: tl.tensor, mask: tl.tensor) -> None:
    linear = tl.minimum(tl.maximum(linear, 1e-9), 1.0)
    encoded = tl.where(linear <= 0.0031308, 12.92 * linear, 1.055 * tl.exp2(tl.log2(linear) / 2.4) - 0.055)
    tl.store(level_ptrs, (255 * encoded + 0.5).to(tl.uint8), mask)


@TritonKernel
def _convert_primaries_kernel(
    image_ptr: tl.tensor,  # (3, pixel_count), uint8
    pixel_count: tl.int64,
    red_from_red: tl.float32,
    red_from_green: tl.float32,
    red_from_blue: tl.float32,
    green_from_red: tl.float32,
    green_from_green: tl.float32,
    green_from_blue: tl.float32,
    blue_from_red: tl.float32,
    blue_from_green: tl.float32,
    blue_from_blue: tl.float32,
) -> None:
    """A program converts one block of pixels in place."""
    pixel = tl.program_id(0).to(tl.int64) * BLOCK_PIXELS + tl.arange(0, BLOCK_PIXELS)
    mask = pixel < pixel_count
    red_ptrs = image_ptr + pixel
    green_ptrs = red_ptrs + pixel_count
    blue_ptrs = green_ptrs + pixel_count
    red = _load_linear(red_ptrs, mask)
    green = _load_linear(green_ptrs, mask)
    blue = _load_linear(blue_ptrs, mask)
    _store_encoded(red_ptrs, red_from_red * red + red_from_green * green + red_from_blue * blue, mask)
    _store_encoded(green_ptrs, green_from_red * red + green_from_green * green + green_from_blue * blue, mask)
    _store_encoded(blue_ptrs, blue_from_red * red + blue_from_green * green + blue_from_blue * blue, mask)


def convert_primaries(image: Tensor, matrix: Sequence[float]) -> None:
    """Multiply the linear colors of `image`, contiguous uint8 (1, 3, H, W), by the row-major 3×3 `matrix`, in place."""
    pixel_count = image.numel() // 3
    _convert_primaries_kernel(ceil_div(pixel_count, BLOCK_PIXELS.value), image, pixel_count, *matrix)
