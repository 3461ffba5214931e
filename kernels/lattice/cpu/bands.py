"""Divides a batch's points among threads, and orders them so that consecutive ones share most of their vertices.

A *band* is a range of one image's points, and one thread's unit of work. Its points are visited tile by tile, and that
sequence is cut into *blocks* of `BLOCK_POINTS`. Per-point data is stored by block, with the point as the last axis, so
that loops over it vectorize.

All of this depends only on each image's shape, so results are bit-identical for any batch and any thread count.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from crispseg.kernels.lattice.terms import Shape
from crispseg.kernels.runtime.numba_parallel import ParallelKernel
from crispseg.kernels.runtime.numba_simd import LANES_PER_PART

BLOCK_POINTS = 32
BLOCK_SPAN = (0,) * (BLOCK_POINTS // LANES_PER_PART)  # of a vector with a lane for each point
MIN_BAND_POINTS = 22_000
MAX_BANDS_PER_IMAGE = 64
# A band of a typical image is one row of tiles. The vertices of a few rows of a tile fit in the L1 cache.
TILE_WIDTH = 8
TILE_HEIGHT = 48


class Bands(NamedTuple):
    """The bands of a batch."""

    ranges: ndarray  # (band_count, 4) each band's image, start block, stop block and point count
    points: ndarray  # (block_count, BLOCK_POINTS) int32 indices; a band's last block ends with copies of its last point


@ParallelKernel
def _order_points_kernel(
    start: int,  # a range of bands
    stop: int,
    layouts: ndarray,  # (band_count, 5) the image's first point and width, the band's range in it, and its start block
    points: ndarray,  # out: (block_count · BLOCK_POINTS,)
) -> None:
    for band in range(start, stop):
        first_point, width, band_start, band_stop, start_block = layouts[band]
        index = start_block * BLOCK_POINTS
        stop_y = -(-band_stop // width)
        for tile_y in range(band_start // width, stop_y, TILE_HEIGHT):
            # A band within one row, as in a set of points, skips the other columns.
            start_x = max(0, band_start - (stop_y - 1) * width)
            for tile_x in range(start_x, min(width, band_stop - tile_y * width), TILE_WIDTH):
                for y in range(tile_y, min(tile_y + TILE_HEIGHT, stop_y)):
                    point = max(y * width + tile_x, band_start)
                    stop_point = min(y * width + min(tile_x + TILE_WIDTH, width), band_stop)
                    while point < stop_point:
                        points[np.uint64(index)] = first_point + point
                        point += 1
                        index += 1
        while index % BLOCK_POINTS:
            points[index] = points[index - 1]
            index += 1


def split_into_bands(shapes: Sequence[Shape]) -> Bands:
    """Return the bands of images with `shapes`. An image's band count is a power of two."""
    ranges = []
    layouts = []
    first_point = 0
    stop_block = 0
    for image, shape in enumerate(shapes):
        point_count = math.prod(shape)
        exponent = max(0, (point_count // MIN_BAND_POINTS).bit_length() - 1)
        band_count = min(MAX_BANDS_PER_IMAGE, 1 << exponent)
        for i in range(band_count):
            start = i * point_count // band_count
            stop = (i + 1) * point_count // band_count
            start_block = stop_block
            stop_block += -(-(stop - start) // BLOCK_POINTS)
            ranges.append((image, start_block, stop_block, stop - start))
            layouts.append((first_point, max(shape[-1], 1), start, stop, start_block))
        first_point += point_count
    points = np.empty((stop_block, BLOCK_POINTS), np.int32)
    _order_points_kernel(len(layouts), np.array(layouts, np.int64), points.reshape(-1))
    return Bands(np.array(ranges, np.int64), points)
