"""Finds the simplex that encloses each point, in Numba (Adams, Baek and Davis 2010).

`cuda/simplex.py` explains the geometry. The steps here take a block of points. Each array has a row for each of the
d + 1 coordinates or corners, and a row is one vector, with a lane for each point.
"""

import numpy as np
from numpy import ndarray

from crispseg.kernels.lattice.cpu.bands import BLOCK_POINTS, BLOCK_SPAN
from crispseg.kernels.lattice.terms import AXIS_LENGTHS, FIRST_POINT, MAX_FEATURE_MAGNITUDE
from crispseg.kernels.runtime.numba_kernel import jit_inline
from crispseg.kernels.runtime.numba_simd import (
    Vector,
    ceil,
    load,
    make_vector,
    maximum,
    reduce_max,
    select,
    store,
    to_int64,
)


@jit_inline
def gather_features(
    table: ndarray,  # `Term.pack_table`, as int64
    record: int,  # the offset in `table` of the image's record
    axis_count: int,
    channels: ndarray,  # (all points, channel_count)
    points: ndarray,  # (BLOCK_POINTS,) indices into `channels`
    features: ndarray,  # out: d rows
) -> None:
    """Copy the points' coordinates and channels."""
    stride = 1
    for axis in range(axis_count):
        # index // stride % length, with multiplications that vectorize. Adding ½ keeps the rounding exact.
        length = table[record + AXIS_LENGTHS + axis]
        shift = 0.5 - table[record + FIRST_POINT]
        step = 1 / stride
        stride *= length
        next_step = 1 / stride
        for k in range(BLOCK_POINTS):
            index = points[k] + shift
            features[axis, k] = np.floor(index * step) - np.floor(index * next_step) * length
    for channel in range(channels.shape[1]):
        for k in range(BLOCK_POINTS):
            features[np.uint64(axis_count + channel), k] = channels[np.uint32(points[k]), np.uint64(channel)]


@jit_inline
def elevate_points(
    sigmas: ndarray,  # (d,)
    scales: ndarray,  # (d,) from the header of `Term.pack_table`
    coordinates: ndarray,  # in: the features in the first d rows; out: the elevated points
) -> tuple[Vector, bool]:
    """Scale the features and map them onto the lattice's hyperplane, by the paper's O(d) recurrence.

    Returns:
        For each point, whether all its features are finite; and whether every such point is in range.
    """
    total = make_vector(coordinates, 0, BLOCK_SPAN)  # of the later features
    nan_unless_finite = total
    max_magnitude = total
    for i in range(len(coordinates) - 1, 0, -1):
        raw_feature = load(coordinates, (i - 1) * BLOCK_POINTS, BLOCK_SPAN)
        nan_unless_finite = nan_unless_finite + raw_feature * 0
        feature = raw_feature / sigmas[i - 1]
        magnitude = maximum(feature, feature * -1)
        max_magnitude = maximum(max_magnitude, magnitude)
        scaled = select(magnitude <= MAX_FEATURE_MAGNITUDE, feature, 0) * scales[i - 1]
        store(coordinates, i * BLOCK_POINTS, total - scaled * i)
        total = total + scaled
    store(coordinates, 0, total)
    is_finite = nan_unless_finite == 0
    return is_finite, reduce_max(select(is_finite, max_magnitude, 0)) <= MAX_FEATURE_MAGNITUDE


@jit_inline
def find_simplices(
    key_steps: ndarray,  # (at least d + 1,)
    salts: Vector,
    offsets: ndarray,  # in: the elevated points; out: their offsets from corner 0, over d + 1
    nearest: ndarray,  # scratch
    ranks: ndarray,  # out: the rank of each offset, 0 for the largest
) -> Vector:
    """Find the ranks that select one of the simplices around each point's nearest remainder-0 vertex.

    Returns:
        The key of that vertex, which is corner 0.
    """
    corner_count = len(offsets)
    end = corner_count * BLOCK_POINTS
    reciprocal = 1 / corner_count
    ones = make_vector(offsets, 1, BLOCK_SPAN)
    # Round each coordinate to a multiple of d + 1. Every rank starts at the sum of those multiples.
    first_rank = make_vector(offsets, 0, BLOCK_SPAN)
    for row in range(0, end, BLOCK_POINTS):
        elevated = load(offsets, row, BLOCK_SPAN)
        rounded = ceil(elevated * reciprocal - 0.5)
        store(nearest, row, rounded)
        store(offsets, row, elevated - rounded * corner_count)
        first_rank = first_rank + rounded
    for row in range(0, end, BLOCK_POINTS):
        offset = load(offsets, row, BLOCK_SPAN)
        rank = first_rank
        for other_row in range(0, row, BLOCK_POINTS):
            is_after = offset <= load(offsets, other_row, BLOCK_SPAN)
            rank = select(is_after, rank + 1, rank)
            other_rank = load(ranks, other_row, BLOCK_SPAN)
            store(ranks, other_row, select(is_after, other_rank, other_rank + 1))
        store(ranks, row, rank)
    # A rank outside 0..d marks a coordinate to round the other way, which returns the vertex to the hyperplane.
    keys = salts
    for i in range(corner_count):
        row = i * BLOCK_POINTS
        rank = load(ranks, row, BLOCK_SPAN)
        wrap = select(rank < corner_count, select(rank < 0, ones, 0), -1)
        store(ranks, row, rank + wrap * corner_count)
        store(offsets, row, load(offsets, row, BLOCK_SPAN) * reciprocal - wrap)
        keys = keys - to_int64(load(nearest, row, BLOCK_SPAN) + wrap) * key_steps[i]
    return keys


@jit_inline
def find_corners(
    key_steps: ndarray,  # (at least d + 1,)
    first_keys: Vector,  # from `find_simplices`, as are the next two
    offsets: ndarray,
    ranks: ndarray,
    is_finite: Vector,
    corner_keys: ndarray,  # out
    weights: ndarray,  # out: each corner's barycentric weight, or 0 unless `is_finite`
) -> None:
    """Visit the offsets in ascending order. The differences between successive ones are the barycentric weights."""
    corner_count = len(offsets)
    keys = first_keys
    offset = make_vector(offsets, 0, BLOCK_SPAN)
    smallest_offset = offset
    for corner in range(corner_count):
        store(corner_keys, corner * BLOCK_POINTS, keys)
        previous_offset = offset
        for i in range(corner_count):
            is_next = load(ranks, i * BLOCK_POINTS, BLOCK_SPAN) == corner_count - 1 - corner
            offset = select(is_next, load(offsets, i * BLOCK_POINTS, BLOCK_SPAN), offset)
            keys = select(is_next, keys + key_steps[i], keys)
        store(weights, corner * BLOCK_POINTS, select(is_finite, maximum(offset - previous_offset, 0), 0))
        if corner == 0:
            smallest_offset = offset
    # Corner 0 wraps around to the largest offset, less 1.
    store(weights, 0, select(is_finite, maximum(smallest_offset - (offset - 1), 0), 0))
