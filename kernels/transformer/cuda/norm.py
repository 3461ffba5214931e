"""An addition followed by a layer norm without weight or bias, in Triton for float16."""

import torch
import triton.language as tl
from torch import Tensor

from crispseg.kernels.runtime.triton_launcher import TritonKernel, ceil_div, next_power_of_two

BLOCK_ROWS = tl.constexpr(4)


@TritonKernel
def _add_and_normalize_kernel(
    input_ptr: tl.tensor,  # (row_count, WIDTH)
    addend_ptr: tl.tensor,  # (row_count, WIDTH); without `total_ptr`, (WIDTH,)
    total_ptr: tl.tensor,  # (row_count, WIDTH), receives input + addend; or None
    normalized_ptr: tl.tensor,  # (row_count, normalized_step, WIDTH); [:, 0] receives the total's layer norm
    row_count: tl.int32,
    normalized_step: tl.int32,
    epsilon: tl.float32,
    WIDTH: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,  # at least WIDTH
) -> None:
    row = (tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS))[:, None]
    column = tl.arange(0, BLOCK_COLUMNS)[None, :]
    offsets = row.to(tl.int64) * WIDTH + column
    mask = (row < row_count) & (column < WIDTH)
    total = tl.load(input_ptr + offsets, mask, 0).to(tl.float32)
    if total_ptr is None:
        total += tl.load(addend_ptr + tl.broadcast_to(column, offsets.shape), mask, 0).to(tl.float32)
    else:
        total += tl.load(addend_ptr + offsets, mask, 0).to(tl.float32)
        tl.store(total_ptr + offsets, total, mask)
    centered = tl.where(mask, total - tl.sum(total, 1)[:, None] / WIDTH, 0)
    variance = tl.sum(centered * centered, 1) / WIDTH
    normalized_ptrs = normalized_ptr + row.to(tl.int64) * normalized_step * WIDTH + column
    tl.store(normalized_ptrs, centered * tl.rsqrt(variance + epsilon)[:, None], mask)


def _launch_kernel(x: Tensor, addend: Tensor, total: Tensor | None, normalized: Tensor, epsilon: float) -> None:
    row_count, width = normalized.shape
    _add_and_normalize_kernel(
        ceil_div(row_count, BLOCK_ROWS.value),
        x,
        addend,
        total,
        normalized,
        row_count,
        normalized.stride(0) // width,
        epsilon,
        width,
        next_power_of_two(width),
    )


def add_and_normalize(x: Tensor, residual: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    total = torch.empty_like(x)
    normalized = torch.empty_like(x)
    _launch_kernel(x, residual, total, normalized.view(-1, x.shape[-1]), epsilon)
    return total, normalized


def normalize_with_bias(x: Tensor, bias: Tensor, output: Tensor, epsilon: float) -> Tensor:
    """Write the layer norm of `x` (rows, width) + `bias` (width,) to `output`, and return that.

    `x` is contiguous, and the row stride of `output` is a multiple of the width.
    """
    _launch_kernel(x, bias, None, output, epsilon)
    return output
