"""Normalizes images and splits them into patches, so that the patch embedding is a matrix product."""

import torch
import triton.language as tl
from torch import Tensor

from crispseg.kernels.runtime.triton_launcher import TritonKernel, next_power_of_two


@TritonKernel
def _extract_patches_kernel(
    images_ptr: tl.tensor,  # (B, 3, height, width)
    mean_ptr: tl.tensor,  # (3,)
    std_ptr: tl.tensor,  # (3,)
    patches_ptr: tl.tensor,  # (B·token_count, ROW_WIDTH)
    height: tl.int32,
    width: tl.int32,
    token_count: tl.int32,
    PATCH_SIZE: tl.constexpr,
    ROW_WIDTH: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,  # at least ROW_WIDTH
) -> None:
    row = tl.program_id(0)
    patch = row % token_count - 1
    column = tl.arange(0, BLOCK_COLUMNS)
    channel = column // (PATCH_SIZE * PATCH_SIZE)
    y = patch // (width // PATCH_SIZE) * PATCH_SIZE + column // PATCH_SIZE % PATCH_SIZE
    x = patch % (width // PATCH_SIZE) * PATCH_SIZE + column % PATCH_SIZE
    image_ptr = images_ptr + (row // token_count).to(tl.int64) * 3 * height * width
    mask = channel < tl.where(patch >= 0, 3, 0)
    pixels = tl.load(image_ptr + ((channel * height + y) * width + x), mask, 0)
    normalized = (pixels - tl.load(mean_ptr + channel, mask, 0)) / tl.load(std_ptr + channel, mask, 1)
    tl.store(patches_ptr + row.to(tl.int64) * ROW_WIDTH + column, normalized, column < ROW_WIDTH)


def extract_patches(images: Tensor, mean: Tensor, std: Tensor, patch_size: int, row_width: int) -> Tensor:
    """Return float16 rows (B·(1 + patches), `row_width`). The class token's row and the extra columns are zero."""
    batch_size, _, height, width = images.shape
    token_count = 1 + (height // patch_size) * (width // patch_size)
    patches = images.new_empty(batch_size * token_count, row_width, dtype=torch.float16)
    _extract_patches_kernel(
        len(patches),
        images.contiguous(),
        mean,
        std,
        patches,
        height,
        width,
        token_count,
        patch_size,
        row_width,
        next_power_of_two(row_width),
    )
    return patches
