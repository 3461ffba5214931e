"""Triton helpers for arrays with a row per point or per vertex.

A program processes a block of BLOCK_ROWS × BLOCK_COLUMNS. Kernels take the row width as `width_div_8` and multiply it
by 8, which proves to the compiler that rows are aligned, so that each thread moves 16 bytes per instruction.
"""

import math

import triton
import triton.language as tl

from crispseg.kernels.runtime.triton_launcher import to_accumulator_dtype

# Vertex values are stored divided by this, so that the sums of a very large σ fit in float16.
FLOAT16_HEADROOM = tl.constexpr(16.0)
LOG2_E = tl.constexpr(math.log2(math.e))

# The values of EPILOGUE: what a kernel does with a slice z.
ADD_BASE = tl.constexpr(0)  # z + base
SOFTMAX = tl.constexpr(1)  # softmax(z + base)
SOFTMAX_BACKWARD = tl.constexpr(2)  # q · (z - Σ q·z), which is also added to base in place


@triton.jit
def locate_block(
    row_count: tl.tensor,
    width_div_8: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> tl.tuple:
    """Return this program's row indices and column indices, and a mask for each."""
    return compute_block_indices(tl.program_id(0), row_count, width_div_8, BLOCK_ROWS, BLOCK_COLUMNS)


@triton.jit
def compute_block_indices(
    block: tl.tensor,
    row_count: tl.tensor,
    width_div_8: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> tl.tuple:
    """Return the row indices and column indices of `block`, and a mask for each. Blocks are in row-major order."""
    column_block_count = tl.cdiv(width_div_8 * 8, BLOCK_COLUMNS)
    row = block // column_block_count * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    column = block % column_block_count * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
    return row, column, row < row_count, column < width_div_8 * 8


@triton.jit
def compute_row_pointers(
    array_ptr: tl.tensor,  # (rows, row_width), or 0 to get offsets
    row: tl.tensor,  # (BLOCK_ROWS,)
    column: tl.tensor,  # (BLOCK_COLUMNS,)
    width_div_8: tl.tensor,
) -> tl.tensor:
    """Return the (BLOCK_ROWS, BLOCK_COLUMNS) pointers to the given rows and columns."""
    return array_ptr + column[None, :] + (row.to(tl.int64) * (width_div_8 * 8))[:, None]


@triton.jit
def apply_epilogue(
    z: tl.tensor,  # (BLOCK_ROWS, BLOCK_COLUMNS) a slice
    base: tl.tensor,  # the same block, loaded from `base_ptr`
    base_ptr: tl.tensor,  # (point_count, row_width)
    q_ptr: tl.tensor,  # (point_count, row_width) for SOFTMAX_BACKWARD
    offsets: tl.tensor,  # of the block in both arrays
    mask: tl.tensor,
    EPILOGUE: tl.constexpr,
) -> tl.tensor:
    """Return EPILOGUE's result for the block. For the softmax and its gradient, the block must hold whole rows."""
    if EPILOGUE == SOFTMAX_BACKWARD:
        q = to_accumulator_dtype(tl.load(q_ptr + offsets, mask, 0))
        z = q * (z - tl.sum(q * z, 1)[:, None])
        tl.store(base_ptr + offsets, to_accumulator_dtype(base) + z, mask)
    else:
        z += to_accumulator_dtype(base)
    if EPILOGUE == SOFTMAX:
        z = tl.minimum(z, 1e30, tl.PropagateNan.ALL)  # so that a logit of +inf gives 1 and not NaN
        z = tl.exp2((z - tl.max(z, 1)[:, None]) * tl.full([], LOG2_E, z.dtype))
        total = tl.sum(z, 1)[:, None]
        z = tl.where(total > 0, z * (1 / total), 0)  # a row with a NaN gives zeros
    return z
