"""The tiled filter's slice, softmax and splat in one kernel, so that Q stays in registers.

`layout.py` defines tiles, tile vertices and packed entries. Let W be a tile's (tile vertices × points) matrix, where
W[v, p] is p's weight on v, or 0 if v is not a corner of p's simplex. The steps of Adams, Baek and Davis (2010) are
then dense products, which run on the tensor cores:

    slice:  z = Wᵀ · values[tile vertices]
    splat:  sums[tile vertices] += W · Q

W is not stored, and gathering it from the packed entries would cost more cache traffic than the rest of the kernel.
Two more products build it instead. Every vertex has one remainder, so it is the same corner c(v) of each point that
touches it, and W[v, p] = weights[c(v), p] if indices[c(v), p] == v. Let row v of `one_hot_corners` have a 1 in column
c(v), and the number v in its last column, which belongs to no corner. Let the last row of `indices` be -1. Then

    selected   = one_hot_corners · weights       = weights[c(v), p]
    difference = one_hot_corners · 2·indices     = 2·(indices[c(v), p] - v)
    W          = max(selected - |difference|, 0)

since every weight is below 2, and a nonzero difference is at least 2. float16 holds the indices exactly.
"""

from functools import partial

import triton
import triton.language as tl

from crispseg.kernels.lattice.cuda.dependent_launch import wait_for_previous_kernel
from crispseg.kernels.lattice.cuda.rows import (
    ADD_BASE,
    FLOAT16_HEADROOM,
    SOFTMAX,
    SOFTMAX_BACKWARD,
    apply_epilogue,
    compute_row_pointers,
)
from crispseg.kernels.lattice.cuda.tiled.layout import (
    FIRST_TILE_VERTEX,
    RECORD_SIZE,
    TERM_GAINS,
    TILE_POINTS,
    TILE_VERTEX_COUNT,
    locate_tile_points,
)
from crispseg.kernels.runtime.triton_launcher import TritonKernel

# Tile vertices per product: the fewest rows that Hopper's matrix instruction takes.
BLOCK_VERTICES = tl.constexpr(64)


@triton.jit
def _load_gains(record_ptr: tl.tensor) -> tl.tuple:
    """Return the spatial and the bilateral gain, each divided by the larger magnitude, and that magnitude.

    The splat applies the ratios and the slice applies the magnitude, in float32, so that no gain overflows float16.
    """
    spatial_gain = tl.load(record_ptr + TERM_GAINS).to(tl.float32, bitcast=True)
    bilateral_gain = tl.load(record_ptr + TERM_GAINS + 1).to(tl.float32, bitcast=True)
    max_gain = tl.maximum(tl.maximum(tl.abs(spatial_gain), tl.abs(bilateral_gain)), 1e-30)
    return spatial_gain / max_gain, bilateral_gain / max_gain, max_gain


@triton.jit
def _unpack_entries(
    entries_ptr: tl.tensor,  # (corner_count, TILE_POINTS) one tile's
    corner_count: tl.tensor,
    BLOCK_CORNERS: tl.constexpr,
) -> tl.tuple:
    """Return the weights and the doubled indices, each (BLOCK_CORNERS, TILE_POINTS). Padding rows are 0 and -2."""
    corner = tl.arange(0, BLOCK_CORNERS)[:, None]
    entry_ptr = entries_ptr + corner * TILE_POINTS + tl.arange(0, TILE_POINTS)[None, :]
    entry = tl.load(entry_ptr, corner < corner_count, -1 << 16)
    return entry.to(tl.uint16).to(tl.float16, bitcast=True), (entry >> 16 << 1).to(tl.float16)


@triton.jit
def _load_corner_indices(
    corner_indices_ptr: tl.tensor,  # (count,) one tile's
    start: tl.tensor,  # the block's first tile vertex
    count: tl.tensor,
    BLOCK_CORNERS: tl.constexpr,
) -> tl.tensor:
    """Return c(v) for a block of tile vertices, repeated for each group of 8 columns of `one_hot_corners`."""
    index = start + tl.arange(0, BLOCK_VERTICES * BLOCK_CORNERS // 8) // (BLOCK_CORNERS // 8)
    return tl.load(corner_indices_ptr + index, index < count, BLOCK_CORNERS).to(tl.int32)


@triton.jit
def _make_one_hot_corners(
    corner_indices: tl.tensor,  # from `_load_corner_indices`
    start: tl.tensor,  # the block's first tile vertex
    BLOCK_CORNERS: tl.constexpr,
) -> tl.tensor:
    """Return `one_hot_corners` (BLOCK_VERTICES, BLOCK_CORNERS).

    The joins give each thread 8 adjacent columns. A broadcast comparison takes 40 more registers.

    The sum over one element hides the joins from Triton's choice of operand layout. Before 3.9, it sizes a thread's
    `mma.sync` fragment (kWidth) by the narrowest load behind an operand, and doubles it for a join. The uint8 corner
    indices then give a kWidth of 8, which is too wide for 16 columns, and the products are wrong.
    """
    group_offset = tl.arange(0, BLOCK_VERTICES * BLOCK_CORNERS // 8) * 8
    first_column = group_offset % BLOCK_CORNERS
    columns: tl.tuple = ()
    for i in tl.static_range(8):
        columns = columns + ((corner_indices - first_column == i).to(tl.float16),)
    is_last_group = first_column == BLOCK_CORNERS - 8
    last_column = tl.where(is_last_group, (start + group_offset // BLOCK_CORNERS).to(tl.float16), columns[7])
    even_columns = tl.join(tl.join(columns[0], columns[4]), tl.join(columns[2], columns[6]))
    odd_columns = tl.join(tl.join(columns[1], columns[5]), tl.join(columns[3], last_column))
    return tl.sum(tl.reshape(tl.join(even_columns, odd_columns), [BLOCK_VERTICES, BLOCK_CORNERS, 1]), 2)


@triton.jit
def _make_weight_matrix(
    one_hot_corners: tl.tensor,  # (BLOCK_VERTICES, BLOCK_CORNERS)
    weights: tl.tensor,  # (BLOCK_CORNERS, TILE_POINTS)
    doubled_indices: tl.tensor,  # (BLOCK_CORNERS, TILE_POINTS)
    TRANSPOSED: tl.constexpr,
) -> tl.tensor:
    """Return a block of W, (BLOCK_VERTICES, TILE_POINTS), or its transpose."""
    if TRANSPOSED:
        selected = tl.dot(tl.trans(weights), tl.trans(one_hot_corners), out_dtype=tl.float16)
        difference = tl.dot(tl.trans(doubled_indices), tl.trans(one_hot_corners), out_dtype=tl.float16)
    else:
        selected = tl.dot(one_hot_corners, weights, out_dtype=tl.float16)
        difference = tl.dot(one_hot_corners, doubled_indices, out_dtype=tl.float16)
    return tl.maximum(selected - tl.abs(difference), tl.zeros([], tl.float16))


@partial(TritonKernel, num_stages=1)
def slice_softmax_splat_kernel(
    base_ptr: tl.tensor,  # (point_count, row_width) see `epilogue`
    q_ptr: tl.tensor,  # (point_count, row_width) read by SOFTMAX_BACKWARD
    out_ptr: tl.tensor,  # out: (point_count, row_width) if `do_store`
    values_ptr: tl.tensor,  # (vertex_count, row_width) read if DO_SLICE
    splat_sums_ptr: tl.tensor,  # (vertex_count, row_width) float32, added to if `do_splat`
    records_ptr: tl.tensor,  # (tile_count, RECORD_SIZE)
    entries_ptr: tl.tensor,  # (tile_count, corner_count, TILE_POINTS)
    tile_vertices_ptr: tl.tensor,  # (tile_vertex_count,)
    corner_indices_ptr: tl.tensor,  # (tile_vertex_count,)
    spatial_corner_count: tl.int32,  # the bilateral term's corners follow these
    corner_count: tl.int32,
    width_div_8: tl.int32,
    epilogue: tl.int32,  # a value of EPILOGUE in `rows.py`
    do_store: tl.int32,
    do_splat: tl.int32,
    DO_SLICE: tl.constexpr,
    IS_ITERATION: tl.constexpr,  # whether the steps are slice, SOFTMAX and splat, with no store
    BLOCK_CORNERS: tl.constexpr,  # more than corner_count
    BLOCK_COLUMNS: tl.constexpr,  # at least row_width
    NUM_WARPS: tl.constexpr,
    LAUNCH_PDL: tl.constexpr,
) -> None:
    """For one tile: slice the values, apply `epilogue`, store the result, and splat it.

    Most steps are chosen at run time, so that a block size has only three variants to compile and verify.
    """
    if IS_ITERATION:
        epilogue = SOFTMAX
        do_store = 0
        do_splat = 1
    wait_for_previous_kernel(LAUNCH_PDL)
    tile = tl.program_id(0).to(tl.int64)
    record_ptr = records_ptr + tile * RECORD_SIZE
    column = tl.arange(0, BLOCK_COLUMNS)
    lane = tl.arange(0, BLOCK_VERTICES)
    first_tile_vertex = tl.load(record_ptr + FIRST_TILE_VERTEX)
    count = tl.load(record_ptr + TILE_VERTEX_COUNT)
    tile_vertices_ptr += first_tile_vertex
    corner_indices_ptr += first_tile_vertex
    point, point_mask = locate_tile_points(record_ptr)
    column_mask = (column < width_div_8 * 8)[None, :]
    offsets = compute_row_pointers(0, point, column, width_div_8)
    mask = point_mask[:, None] & column_mask
    base = tl.load(base_ptr + offsets, mask, 0)
    tile_entries_ptr = entries_ptr + tile * corner_count * TILE_POINTS
    weights, doubled_indices = _unpack_entries(tile_entries_ptr, corner_count, BLOCK_CORNERS)

    z = tl.zeros([TILE_POINTS, BLOCK_COLUMNS], tl.float32)
    if DO_SLICE:
        # Each round prefetches the next round's vertices and corner indices.
        vertex = tl.load(tile_vertices_ptr + lane, lane < count, -1)
        corner_indices = _load_corner_indices(corner_indices_ptr, 0, count, BLOCK_CORNERS)
        for start in range(0, count, BLOCK_VERTICES):
            vertex_rows_ptr = compute_row_pointers(values_ptr, vertex, column, width_div_8)
            vertex_rows = tl.load(vertex_rows_ptr, (vertex >= 0)[:, None] & column_mask, 0)
            next_vertex_ptr = tile_vertices_ptr + start + BLOCK_VERTICES + lane
            vertex = tl.load(next_vertex_ptr, start + BLOCK_VERTICES + lane < count, -1)
            one_hot_corners = _make_one_hot_corners(corner_indices, start, BLOCK_CORNERS)
            corner_indices = _load_corner_indices(corner_indices_ptr, start + BLOCK_VERTICES, count, BLOCK_CORNERS)
            z = tl.dot(_make_weight_matrix(one_hot_corners, weights, doubled_indices, True), vertex_rows, z)
        _, _, max_gain = _load_gains(record_ptr)
        z *= max_gain * FLOAT16_HEADROOM

    if epilogue == SOFTMAX:
        padded_base = tl.where(column_mask, base, float("-inf"))
        z = apply_epilogue(z, padded_base, base_ptr, q_ptr, offsets, mask, SOFTMAX)
    elif epilogue == SOFTMAX_BACKWARD:
        z = apply_epilogue(z, base, base_ptr, q_ptr, offsets, mask, SOFTMAX_BACKWARD)
    else:
        z = apply_epilogue(z, base, base_ptr, q_ptr, offsets, mask, ADD_BASE)
    result = z.to(tl.float16)
    if do_store != 0:
        tl.store(out_ptr + offsets, result, mask)

    if do_splat != 0:
        spatial_gain, bilateral_gain, _ = _load_gains(record_ptr)
        for start in range(0, count, BLOCK_VERTICES):
            index = start + lane
            splat_corner_indices = _load_corner_indices(corner_indices_ptr, start, count, BLOCK_CORNERS)
            one_hot_corners = _make_one_hot_corners(splat_corner_indices, start, BLOCK_CORNERS)
            splat_vertex = tl.load(tile_vertices_ptr + index, index < count, 0)
            sum_rows_ptr = compute_row_pointers(splat_sums_ptr, splat_vertex, column, width_div_8)
            sums = tl.dot(_make_weight_matrix(one_hot_corners, weights, doubled_indices, False), result)
            is_spatial = tl.load(corner_indices_ptr + index, index < count, 0) < spatial_corner_count
            sums *= tl.where(is_spatial, spatial_gain / FLOAT16_HEADROOM, bilateral_gain / FLOAT16_HEADROOM)[:, None]
            tl.atomic_add(sum_rows_ptr, sums, (index < count)[:, None] & column_mask, sem="relaxed")
