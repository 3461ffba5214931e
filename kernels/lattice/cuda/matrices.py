"""Applies a CRF's two label matrices to the vertex values."""

import triton.language as tl

from crispseg.kernels.lattice.cuda.rows import compute_row_pointers
from crispseg.kernels.runtime.triton_launcher import TritonKernel, to_accumulator_dtype

MATRIX_BLOCK_ROWS = tl.constexpr(64)
MATRIX_BLOCK_COLUMNS = tl.constexpr(32)


@TritonKernel
def apply_matrices_kernel(
    values_ptr: tl.tensor,  # (vertex_count, row_width)
    out_ptr: tl.tensor,  # out: the same shape
    spatial_matrix_ptr: tl.tensor,  # (row_width, row_width)
    bilateral_matrix_ptr: tl.tensor,  # (row_width, row_width), with the same strides
    counters_ptr: tl.tensor,  # starts with the spatial and the bilateral term's vertex count
    matrix_row_stride: tl.int32,
    matrix_column_stride: tl.int32,
    width_div_8: tl.int32,
) -> None:
    """Multiply each vertex's row on the right by its term's matrix. A block holds vertices of one term only."""
    row_width = width_div_8 * 8
    spatial_count = tl.load(counters_ptr).to(tl.int32)
    bilateral_count = tl.load(counters_ptr + 1).to(tl.int32)
    spatial_block_count = tl.cdiv(spatial_count, MATRIX_BLOCK_ROWS)
    row_block_count = spatial_block_count + tl.cdiv(bilateral_count, MATRIX_BLOCK_ROWS)
    column_block_count = tl.cdiv(row_width, MATRIX_BLOCK_COLUMNS)
    for block in range(tl.program_id(0), row_block_count * column_block_count, tl.num_programs(0)):
        row_block = block // column_block_count
        if row_block < spatial_block_count:
            matrix_ptr = spatial_matrix_ptr
            first_vertex = row_block * MATRIX_BLOCK_ROWS
            end_vertex = spatial_count
        else:
            matrix_ptr = bilateral_matrix_ptr
            first_vertex = spatial_count + (row_block - spatial_block_count) * MATRIX_BLOCK_ROWS
            end_vertex = spatial_count + bilateral_count
        vertex = first_vertex + tl.arange(0, MATRIX_BLOCK_ROWS)
        vertex_mask = (vertex < end_vertex)[:, None]
        column = block % column_block_count * MATRIX_BLOCK_COLUMNS + tl.arange(0, MATRIX_BLOCK_COLUMNS)
        column_mask = (column < row_width)[None, :]
        total = to_accumulator_dtype(tl.zeros([MATRIX_BLOCK_ROWS, MATRIX_BLOCK_COLUMNS], out_ptr.dtype.element_ty))
        for start in tl.range(0, row_width, MATRIX_BLOCK_COLUMNS, num_stages=1):
            inner = start + tl.arange(0, MATRIX_BLOCK_COLUMNS)
            inner_mask = inner < row_width
            rows_ptr = compute_row_pointers(values_ptr, vertex, inner, width_div_8)
            rows = tl.load(rows_ptr, vertex_mask & inner_mask[None, :], 0)
            matrix_offsets = inner[:, None] * matrix_row_stride + column[None, :] * matrix_column_stride
            matrix = tl.load(matrix_ptr + matrix_offsets, inner_mask[:, None] & column_mask, 0)
            total = tl.dot(rows, matrix, total, input_precision="ieee", out_dtype=total.dtype)
        tl.store(compute_row_pointers(out_ptr, vertex, column, width_div_8), total, vertex_mask & column_mask)
