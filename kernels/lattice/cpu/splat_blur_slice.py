"""Splat, blur and slice in Numba (Adams, Baek and Davis 2010).

`values` is (vertex_count + ghost_count, row_width); `bands.py` defines bands and blocks, and `build.py` ghosts.
`load` and `store` take an offset into the flattened array, and move a vector of 8 · len(span) elements.
"""

import numpy as np
from numpy import ndarray

from crispseg.kernels.lattice.cpu.bands import BLOCK_POINTS
from crispseg.kernels.runtime.numba_kernel import jit_inline
from crispseg.kernels.runtime.numba_parallel import ParallelKernel
from crispseg.kernels.runtime.numba_simd import (
    VectorSpan,
    allocate_aligned,
    exp,
    get_row_width,
    load,
    make_vector,
    maximum,
    minimum,
    prefetch,
    reduce_max,
    reduce_sum,
    store,
    zero_unless,
)

# The stages of `slice_softmax_splat_kernel`, as bit flags, in the order that they apply to a point's row z.
SLICE = 1  # z = the values interpolated at the point
ADD_BASE = 2  # z += base
SOFTMAX = 4  # z = softmax(z)
SOFTMAX_BACKWARD = 8  # z = q · (z - Σ q·z), then base += z
WRITE_OUT = 16  # out = z
SPLAT = 32  # add z, weighted, to the point's corners

# How many rows before its use a row is prefetched.
PREFETCH_DISTANCE = 16
# The same for the points' data, in blocks.
PREFETCHED_BLOCK = 2
# A clamp, so that a logit of +inf gives a probability of 1 and not NaN.
MAX_LOGIT = 1e30


@jit_inline
def _prefetch_vector(values: ndarray, offset: int, span: VectorSpan) -> None:
    for line_offset in range(0, 8 * len(span), 16):
        prefetch(values, offset + line_offset)


@jit_inline
def _prefetch_entries(rows: ndarray, weights: ndarray, k: int, corner_count: int) -> None:
    """Given the entries of the current block, prefetch part `k` of BLOCK_POINTS of those of a later block."""
    for line_offset in range(0, corner_count, 16):
        offset = (PREFETCHED_BLOCK * BLOCK_POINTS + k) * corner_count + line_offset
        prefetch(rows, offset)
        prefetch(weights, offset)


@jit_inline
def _get_vertex(chain_element: int) -> int:
    """Clear the sign bit, which marks the end of a chain."""
    return chain_element & 0x7FFFFFFF


@ParallelKernel
def blur_kernel(
    start: int,  # a range of `chains`
    stop: int,
    values: ndarray,  # (row_count, row_width)
    chains: ndarray,  # one axis's, from `list_chains_kernel`
    span: VectorSpan,
) -> None:
    """Blur in place along the chains that start in the range, reading each row once.

    The previous vertex's unblurred row stays in registers, so no second buffer is needed.
    """
    row_width = get_row_width(values, span)
    last_index = len(chains) - 1
    # Advance both bounds to the start of a chain.
    while 0 < start <= last_index and chains[start - 1] >= 0:
        start += 1
    while chains[stop - 1] >= 0:
        stop += 1
    for column in range(0, row_width if start < stop else 0, 8 * len(span)):
        previous_row = make_vector(values, 0, span)
        offset = _get_vertex(chains[start]) * row_width + column
        row = load(values, offset, span)
        for i in range(start, stop):
            prefetched_vertex = _get_vertex(chains[np.uint64(min(i + PREFETCH_DISTANCE, last_index))])
            _prefetch_vector(values, prefetched_vertex * row_width + column, span)
            next_offset = _get_vertex(chains[np.uint64(min(i + 1, stop - 1))]) * row_width + column
            next_row = load(values, next_offset, span)
            has_next = chains[np.uint64(i)] >= 0
            store(values, offset, (previous_row + zero_unless(next_row, has_next)) * 0.5 + row)
            previous_row = zero_unless(row, has_next)
            row = next_row
            offset = next_offset


@ParallelKernel
def merge_ghosts_kernel(
    start: int,  # a range of vertices
    stop: int,
    values: ndarray,  # (row_count, row_width)
    first_ghost_row: int,
    ghost_vertices: ndarray,  # (ghost_count,)
    span: VectorSpan,
) -> None:
    """Complete a splat: add each ghost's row to its vertex's, in the order of the ghosts."""
    row_width = get_row_width(values, span)
    # Select the ghosts of this range without a branch.
    ghosts = np.empty(len(ghost_vertices) + 1, np.int32)
    ghost_count = 0
    for ghost in range(len(ghost_vertices)):
        ghosts[np.uint64(ghost_count)] = ghost
        ghost_count += (start <= ghost_vertices[ghost]) & (ghost_vertices[ghost] < stop)
    for i in range(ghost_count):
        prefetched_ghost = ghosts[min(i + PREFETCH_DISTANCE, ghost_count - 1)]
        _prefetch_vector(values, ghost_vertices[prefetched_ghost] * row_width, span)
        _prefetch_vector(values, (first_ghost_row + prefetched_ghost) * row_width, span)
        for column in range(0, row_width, 8 * len(span)):
            vertex_offset = ghost_vertices[ghosts[i]] * row_width + column
            ghost_offset = (first_ghost_row + ghosts[i]) * row_width + column
            store(values, vertex_offset, load(values, vertex_offset, span) + load(values, ghost_offset, span))


@jit_inline
def _prepare_rows(
    start: int,  # a range of band vertices
    stop: int,
    band_vertices: ndarray,  # (band_vertex_count, 2)
    values: ndarray,
    splat_values: ndarray,
    stages: int,
    span: VectorSpan,
) -> None:
    """Before the first use of these band vertices, copy each ghost's vertex into it, and clear the splat's rows.

    Doing so block by block leaves the rows in the cache.
    """
    row_width = get_row_width(values, span)
    for i in range(start, stop):
        prefetched = np.uint64(min(i + PREFETCH_DISTANCE, len(band_vertices) - 1))
        row_offset = band_vertices[np.uint64(i), 0] * row_width
        vertex_offset = band_vertices[np.uint64(i), 1] * row_width
        if stages & SLICE:
            _prefetch_vector(values, band_vertices[prefetched, 1] * row_width, span)
            if row_offset != vertex_offset:
                for column in range(0, row_width, 8 * len(span)):
                    store(values, row_offset + column, load(values, vertex_offset + column, span))
        if stages & SPLAT:
            _prefetch_vector(splat_values, band_vertices[prefetched, 0] * row_width, span)
            for column in range(0, row_width, 8 * len(span)):
                store(splat_values, row_offset + column, make_vector(values, 0, span))


@jit_inline
def _subtract_max(z: ndarray, row_offset: int, row_width: int, span: VectorSpan) -> None:
    """Subtract the largest element from one row of `z`."""
    lane_count = 8 * len(span)
    maxima = minimum(load(z, row_offset, span), MAX_LOGIT)
    for column in range(lane_count, row_width, lane_count):
        maxima = maximum(maxima, minimum(load(z, row_offset + column, span), MAX_LOGIT))
    row_max = reduce_max(maxima)
    for column in range(0, row_width, lane_count):
        store(z, row_offset + column, minimum(load(z, row_offset + column, span), MAX_LOGIT) - row_max)


@jit_inline
def _exponentiate_rows(
    z: ndarray, row_count: int, row_width: int, scales: ndarray, span: VectorSpan, flat_span: VectorSpan
) -> None:
    """Replace the rows of `z` by their exponentials, and set `scales` to the factors that normalize them."""
    lane_count = 8 * len(span)
    for offset in range(0, row_count * row_width, 8 * len(flat_span)):
        store(z, offset, exp(load(z, offset, flat_span)))
    for k in range(row_count):
        sums = load(z, k * row_width, span)
        for column in range(lane_count, row_width, lane_count):
            sums = sums + load(z, k * row_width + column, span)
        scales[np.uint64(k)] = reduce_sum(sums)
    has_nan = False
    for k in range(BLOCK_POINTS):
        has_nan |= scales[k] != scales[k]
        scales[k] = z.dtype.type(1) / scales[k]
    for k in range(row_count if has_nan else 0):
        if scales[k] != scales[k]:  # the softmax is undefined
            scales[k] = 1
            for column in range(0, row_width, lane_count):
                store(z, k * row_width + column, make_vector(z, 0, span))


@ParallelKernel
def slice_softmax_splat_kernel(
    start: int,  # a range of bands
    stop: int,
    bands: ndarray,  # `Bands.ranges`
    points: ndarray,  # `Bands.points`
    band_vertices: ndarray,  # (band_vertex_count, 2) of all terms: the row in `values`, and the vertex
    block_offsets: ndarray,  # (term_count, block_count + 1) the range of `band_vertices` that a block touches first
    entry_rows: ndarray,  # (block_count, corner_count · BLOCK_POINTS) rows of `values`
    entry_weights: ndarray,  # (1 or 2, *entry_rows.shape) the slice's first, the splat's last
    values: ndarray,  # (row_count, row_width) read by SLICE
    splat_values: ndarray,  # (row_count, row_width) written by SPLAT
    base: ndarray,  # (point_count, row_width) read by ADD_BASE, updated by SOFTMAX_BACKWARD
    q: ndarray,  # (point_count, row_width) read by SOFTMAX_BACKWARD
    out: ndarray,  # (point_count, row_width) written by WRITE_OUT
    stages: int,
    span: VectorSpan,
    flat_span: VectorSpan,  # for a loop over all the rows of a block
    corner_span: tuple[int, ...],  # an item per corner: a length known at compile time unrolls the loops over corners
) -> None:
    """Apply `stages` to each point, in one pass.

    The slice that ends one mean-field iteration and the splat that starts the next use the same corners. Fusing them
    keeps Q in the small buffer `z`, so an iteration reads each point's row once and writes none. A band accesses only
    the rows of `values` and `splat_values` that it owns, besides reading vertices into its ghosts.

    A block's points go through each stage together, so that their chains of dependent instructions overlap.
    """
    row_width = get_row_width(base, span)
    lane_count = 8 * len(span)
    corner_count = len(corner_span)
    z = allocate_aligned(BLOCK_POINTS * row_width + 8 * len(flat_span), values)  # the last vector may overrun
    scales = allocate_aligned(BLOCK_POINTS, values)
    for k in range(BLOCK_POINTS):
        scales[k] = 1
    for band in range(start, stop):
        _, start_block, stop_block, band_point_count = bands[band]
        for block in range(start_block, stop_block):
            for term in range(len(block_offsets)):
                first_new, stop_new = block_offsets[term, block], block_offsets[term, block + 1]
                _prepare_rows(first_new, stop_new, band_vertices, values, splat_values, stages, span)
            point_count = min(BLOCK_POINTS, band_point_count - (block - start_block) * BLOCK_POINTS)
            block_points = points[block]
            prefetched_points = points[min(block + PREFETCHED_BLOCK, stop_block - 1)]
            rows = entry_rows[block]
            slice_weights = entry_weights[0, block]
            splat_weights = entry_weights[-1, block]

            for k in range(point_count):
                # Prefetches are spread over the stages, since the CPU stalls when too many are pending.
                if not stages & SPLAT:
                    _prefetch_vector(base, prefetched_points[np.uint64(k)] * row_width, span)
                if not stages & SOFTMAX:
                    _prefetch_entries(rows, slice_weights, k, corner_count)
                for column in range(0, row_width, lane_count):
                    if stages & ADD_BASE:
                        row = load(base, block_points[np.uint64(k)] * row_width + column, span)
                    else:
                        row = make_vector(z, 0, span)
                    if stages & SLICE:
                        for corner in range(corner_count):
                            entry = np.uint64(k) + np.uint64(corner * BLOCK_POINTS)
                            row = load(values, rows[entry] * row_width + column, span) * slice_weights[entry] + row
                    store(z, k * row_width + column, row)

            if stages & SOFTMAX:
                for k in range(point_count):
                    _prefetch_entries(rows, slice_weights, k, corner_count)
                    _subtract_max(z, k * row_width, row_width, span)
                _exponentiate_rows(z, point_count, row_width, scales, span, flat_span)

            if stages & SOFTMAX_BACKWARD:
                for k in range(point_count):
                    z_offset = k * row_width
                    point_offset = block_points[np.uint64(k)] * row_width
                    products = make_vector(z, 0, span)
                    for column in range(0, row_width, lane_count):
                        products = load(z, z_offset + column, span) * load(q, point_offset + column, span) + products
                    mean = reduce_sum(products)
                    for column in range(0, row_width, lane_count):
                        row = (load(z, z_offset + column, span) - mean) * load(q, point_offset + column, span)
                        store(z, z_offset + column, row)
                        store(base, point_offset + column, load(base, point_offset + column, span) + row)

            if stages & WRITE_OUT:
                for k in range(point_count):
                    for column in range(0, row_width, lane_count):
                        row = load(z, k * row_width + column, span) * scales[np.uint64(k)]
                        store(out, block_points[np.uint64(k)] * row_width + column, row)

            if stages & SPLAT:
                for k in range(point_count):
                    _prefetch_vector(base, prefetched_points[np.uint64(k)] * row_width, span)
                    for column in range(0, row_width, lane_count):
                        row = load(z, k * row_width + column, span) * scales[np.uint64(k)]
                        for corner in range(corner_count):
                            entry = np.uint64(k) + np.uint64(corner * BLOCK_POINTS)
                            offset = rows[entry] * row_width + column
                            store(splat_values, offset, row * splat_weights[entry] + load(splat_values, offset, span))
