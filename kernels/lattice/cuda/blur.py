"""The blur on the GPU: a [½, 1, ½] filter along each of the lattice's d + 1 axes (Adams, Baek and Davis 2010)."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from crispseg.kernels.lattice.cuda.dependent_launch import supports_dependent_launch, wait_for_previous_kernel
from crispseg.kernels.lattice.cuda.hash_table import BLOCK_SIZE, VertexCounts
from crispseg.kernels.lattice.cuda.rows import compute_block_indices
from crispseg.kernels.runtime.triton_launcher import BoundLaunch, TritonKernel, ceil_div, to_accumulator_dtype

# On an H100, blurs take 7-34% longer with 1, and 42-87% longer with 3.
AXES_PER_LAUNCH = 2


@triton.jit
def _find_sources(
    neighbors_ptr: tl.tensor,  # (vertex_count,) the last axis's two int32 neighbors, as one int64
    axis_stride: tl.tensor,  # from `neighbors_ptr` to the preceding axis's
    vertex: tl.tensor,  # (BLOCK_ROWS,) -1 for a missing vertex
    AXIS_COUNT: tl.constexpr,
) -> tl.tuple:
    """Return the 3^AXIS_COUNT vertices that the blur of `vertex` reads, as nested triples of next, previous and own."""
    if AXIS_COUNT == 0:
        sources = vertex
    else:
        pair = tl.load(neighbors_ptr + vertex, vertex >= 0, -1)
        preceding_ptr = neighbors_ptr + axis_stride
        sources = (
            _find_sources(preceding_ptr, axis_stride, pair.to(tl.int32), AXIS_COUNT - 1),
            _find_sources(preceding_ptr, axis_stride, (pair >> 32).to(tl.int32), AXIS_COUNT - 1),
            _find_sources(preceding_ptr, axis_stride, vertex, AXIS_COUNT - 1),
        )
    return sources


@triton.jit
def _sum_sources(
    columns_ptr: tl.tensor,  # (1, BLOCK_COLUMNS) this program's columns in row 0 of the values
    row_stride: tl.tensor,
    column_mask: tl.tensor,  # (1, BLOCK_COLUMNS)
    sources: tl.tuple,  # from `_find_sources`
    AXIS_COUNT: tl.constexpr,
) -> tl.tensor:
    """Return the weighted sum of the rows of `sources`. A missing vertex's values are zero."""
    if AXIS_COUNT == 0:
        rows_ptr = columns_ptr + (sources.to(tl.int64) * row_stride)[:, None]
        result = to_accumulator_dtype(tl.load(rows_ptr, (sources >= 0)[:, None] & column_mask, 0))
    else:
        next_rows = _sum_sources(columns_ptr, row_stride, column_mask, sources[0], AXIS_COUNT - 1)
        previous_rows = _sum_sources(columns_ptr, row_stride, column_mask, sources[1], AXIS_COUNT - 1)
        rows = _sum_sources(columns_ptr, row_stride, column_mask, sources[2], AXIS_COUNT - 1)
        result = rows + 0.5 * (next_rows + previous_rows)
    return result


@triton.jit
def gather_blurred(
    columns_ptr: tl.tensor,  # (1, BLOCK_COLUMNS) this program's columns in row 0 of the values
    row_stride: tl.tensor,
    column_mask: tl.tensor,  # (1, BLOCK_COLUMNS)
    neighbors_ptr: tl.tensor,  # (vertex_count,) the last axis's two int32 neighbors, as one int64
    axis_stride: tl.tensor,  # from `neighbors_ptr` to the preceding axis's
    vertex: tl.tensor,  # (BLOCK_ROWS,) -1 for a missing vertex, whose values are zero
    AXIS_COUNT: tl.constexpr,
    LAUNCH_PDL: tl.constexpr = False,  # whether to wait for the previous kernel before reading the values
) -> tl.tensor:
    """Return the rows of `vertex` blurred along AXIS_COUNT axes. The recursions unroll to 3^AXIS_COUNT gathers."""
    sources = _find_sources(neighbors_ptr, axis_stride, vertex, AXIS_COUNT)
    wait_for_previous_kernel(LAUNCH_PDL)
    return _sum_sources(columns_ptr, row_stride, column_mask, sources, AXIS_COUNT)


@TritonKernel
def blur_kernel(
    values_ptr: tl.tensor,  # (vertex_count, row_width), or (vertex_count,) if BLOCK_COLUMNS is 1
    out_ptr: tl.tensor,  # the same shape
    neighbors_ptr: tl.tensor,  # (axes, vertex_count, 2)
    clear_ptr: tl.tensor,  # the same shape as the values, set to zero; or None
    vertex_count_ptr: tl.tensor,  # `VertexCounts.total`
    capacity: tl.int64,  # the length of all arrays of vertices
    width_div_8: tl.int32,
    last_axis: tl.int32,
    direction: tl.int32,  # 1 if the axes are taken in ascending order, -1 if in descending order
    AXIS_COUNT: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    LAUNCH_PDL: tl.constexpr,
) -> None:
    """Blur along the AXIS_COUNT axes that end with `last_axis`."""
    pairs_ptr = neighbors_ptr.to(tl.pointer_type(tl.int64)) + last_axis * capacity
    vertex_count = tl.load(vertex_count_ptr).to(tl.int32)
    row_stride = 1 if BLOCK_COLUMNS == 1 else width_div_8 * 8
    block_count = tl.cdiv(vertex_count, BLOCK_ROWS) * tl.cdiv(row_stride, BLOCK_COLUMNS)
    for block in range(tl.program_id(0), block_count, tl.num_programs(0)):
        if BLOCK_COLUMNS == 1:
            vertex = block * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
            column = tl.arange(0, 1)
            row_mask = vertex < vertex_count
            column_mask = column == 0
        else:
            vertex, column, row_mask, column_mask = compute_block_indices(
                block, vertex_count, width_div_8, BLOCK_ROWS, BLOCK_COLUMNS
            )
        result = gather_blurred(
            values_ptr + column[None, :],
            row_stride,
            column_mask[None, :],
            pairs_ptr,
            -direction * capacity,
            tl.where(row_mask, vertex, -1),
            AXIS_COUNT,
            LAUNCH_PDL,
        )
        offsets = column[None, :] + (vertex.to(tl.int64) * row_stride)[:, None]
        mask = row_mask[:, None] & column_mask[None, :]
        tl.store(out_ptr + offsets, result, mask)
        if clear_ptr is not None:
            tl.store(clear_ptr + offsets, 0, mask)


def bind_blur_launches(
    values: Tensor,
    spare_values: Tensor,
    splat_sums: Tensor | None,
    neighbors: Tensor,
    counts: VertexCounts,
    transposed: bool,
    block_count: int,
    block_rows: int,
    block_columns: int,
) -> list[BoundLaunch]:
    """Return the launches of a whole blur. They alternate buffers, so an odd count leaves it in `spare_values`.

    If `splat_sums` is given, the first launch reads it in place of `values`, and the last launch, which must be a
    different one, clears it for the next splat.
    """
    axis_count, capacity, _ = neighbors.shape
    width_div_8 = values.shape[-1] // 8
    direction = -1 if transposed else 1
    # The neighbors are read before the wait, so the kernel that precedes the blur must be a splat.
    launch_pdl = splat_sums is not None and supports_dependent_launch(values.device)
    launches = []
    for start in range(0, axis_count, AXES_PER_LAUNCH):
        stop = min(start + AXES_PER_LAUNCH, axis_count)
        source = splat_sums if splat_sums is not None and start == 0 else values
        cleared = splat_sums if stop == axis_count else None
        last_axis = axis_count - stop if transposed else stop - 1
        launch = blur_kernel.bind(
            counts.get_program_count(block_count),
            source,
            spare_values,
            neighbors,
            cleared,
            counts.total,
            capacity,
            width_div_8,
            last_axis,
            direction,
            stop - start,
            block_rows,
            block_columns,
            launch_pdl,
        )
        launches.append(launch)
        values, spare_values = spare_values, values
    return launches


def blur_mass(mass: Tensor, neighbors: Tensor, counts: VertexCounts) -> Tensor:
    """Return the blur of `mass` (vertex_count,), which is overwritten."""
    spare_mass = torch.empty_like(mass)
    block_count = ceil_div(len(mass), BLOCK_SIZE.value)
    launches = bind_blur_launches(mass, spare_mass, None, neighbors, counts, False, block_count, BLOCK_SIZE.value, 1)
    for launch in launches:
        launch()
    return spare_mass if len(launches) % 2 else mass
