"""Finds a mask's connected regions, traces their outlines along the pixels' edges, and prints their coordinates."""

from typing import NamedTuple

import numpy as np
from numpy import ndarray

from crispseg.kernels.host.runs import Runs
from crispseg.kernels.runtime.numba_kernel import SerialKernel, jit_inline

# Two numbers of up to 19 digits, each with a sign and a point, and the punctuation of a vertex and of its ring.
MAX_VERTEX_BYTES = 2 * 21 + 7

_OPEN_BRACKET, _CLOSE_BRACKET, _COMMA, _MINUS, _POINT, _ZERO = b"[],-.0"


class Rings(NamedTuple):
    """Closed outlines. A region's first ring is its exterior, which runs counterclockwise on the screen."""

    regions: ndarray  # int32 (rings,)
    offsets: ndarray  # int64 (rings + 1,): the index of each ring's first vertex
    vertices: ndarray  # int32 (vertices, 2): the x and y of pixels' corners; a ring's first vertex isn't repeated


def find_regions(runs: Runs) -> tuple[ndarray, int]:
    """Return each run's region, as int32, and the number of regions, which are numbered in raster order.

    Pixels of one label are in one region if they share an edge. A shared corner isn't enough.
    """
    run_regions = np.arange(len(runs.labels), dtype=np.int32)
    return run_regions, _find_regions_kernel(runs.row_offsets, runs.stops, runs.labels, run_regions)


@jit_inline
def _find_root(parents: ndarray, run: int) -> int:
    while parents[run] != run:
        parents[run] = parents[parents[run]]
        run = parents[run]
    return run


@SerialKernel
def _find_regions_kernel(row_offsets: ndarray, stops: ndarray, labels: ndarray, parents: ndarray) -> int:
    """Union-find, in which a parent precedes its children. `parents` then becomes the regions."""
    for y in range(1, len(row_offsets) - 1):
        run_above = row_offsets[y - 1]
        run = row_offsets[y]
        while run < row_offsets[y + 1]:
            if labels[run] == labels[run_above]:
                root = _find_root(parents, run)
                root_above = _find_root(parents, run_above)
                parents[max(root, root_above)] = min(root, root_above)
            stop = min(stops[run], stops[run_above])
            run += stops[run] == stop
            run_above += stops[run_above] == stop
    region_count = 0
    for run in range(len(parents)):
        if parents[run] == run:
            parents[run] = region_count
            region_count += 1
        else:
            parents[run] = parents[parents[run]]
    return region_count


def trace_rings(runs: Runs, run_regions: ndarray, is_kept: ndarray) -> Rings:
    """Return the rings of the regions whose label is true in `is_kept`.

    No ring touches itself. Where a region's pixels meet at a corner only, two of its rings touch, as OGC allows.
    """
    run_count = len(runs.labels)
    rings = Rings(
        np.empty(run_count, np.int32), np.zeros(run_count + 1, np.int64), np.empty((4 * run_count, 2), np.int32)
    )
    ring_count = _trace_rings_kernel(
        runs.row_offsets, runs.starts, runs.stops, run_regions, is_kept[runs.labels], *rings
    )
    offsets = rings.offsets[: ring_count + 1]
    return Rings(rings.regions[:ring_count], offsets, rings.vertices[: offsets[-1]])


@jit_inline
def _find_run(row_offsets: ndarray, stops: ndarray, y: int, x: int) -> int:
    """Return the run that contains the pixel (`x`, `y`), or -1 outside the mask."""
    if y < 0 or y >= len(row_offsets) - 1 or x < 0 or x >= stops[-1]:
        return -1
    low = row_offsets[y]
    high = row_offsets[y + 1] - 1
    while low < high:
        middle = low + high >> 1
        if stops[middle] <= x:
            low = middle + 1
        else:
            high = middle
    return low


@SerialKernel
def _trace_rings_kernel(
    row_offsets: ndarray,
    starts: ndarray,
    stops: ndarray,
    run_regions: ndarray,
    is_pending: ndarray,
    ring_regions: ndarray,
    ring_offsets: ndarray,
    vertices: ndarray,
) -> int:
    """Walk from corner to corner with the region on the left, so down the start of each run. Return the ring count."""
    ring_count = 0
    vertex_count = 0
    for first_y in range(len(row_offsets) - 1):
        for first_run in range(row_offsets[first_y], row_offsets[first_y + 1]):
            if not is_pending[first_run]:
                continue
            region = run_regions[first_run]
            run = first_run
            x = np.int64(starts[run])
            y = first_y
            step_x = 0
            step_y = 1
            while step_y != 1 or is_pending[run]:
                if step_y == 1:
                    is_pending[run] = False
                x += step_x
                y += step_y
                # The two pixels ahead of the corner (x, y).
                left_run = _find_run(row_offsets, stops, y + (step_y - step_x >> 1), x + (step_x + step_y >> 1))
                right_run = _find_run(row_offsets, stops, y + (step_y + step_x >> 1), x + (step_x - step_y >> 1))
                if right_run >= 0 and run_regions[right_run] == region:
                    run = right_run
                    step_x, step_y = -step_y, step_x
                elif left_run >= 0 and run_regions[left_run] == region:
                    run = left_run
                    continue
                else:
                    step_x, step_y = step_y, -step_x
                vertices[vertex_count, 0] = x
                vertices[vertex_count, 1] = y
                vertex_count += 1
            ring_regions[ring_count] = region
            ring_count += 1
            ring_offsets[ring_count] = vertex_count
    return ring_count


def format_rings(rings: Rings, transform: ndarray, decimal_count: int) -> tuple[ndarray, ndarray]:
    """Return the rings as JSON arrays, each followed by a comma, and the offset of each region's rings in that text.

    Args:
        rings: The rings. Regions are printed in ascending order.
        transform: float64 (2, 3), which maps (x, y, 1) to the printed coordinates. Exteriors are counterclockwise in
            those, with y pointing up.
        decimal_count: The number of decimal places. Coordinates times 10 to this power must fit in int64.
    """
    order = rings.regions.argsort(kind="stable")
    text = np.empty((len(rings.vertices) + len(order)) * MAX_VERTEX_BYTES, np.uint8)
    text_offsets = np.zeros(len(order) + 1, np.int64)
    is_reversed = transform[0, 0] * transform[1, 1] > transform[0, 1] * transform[1, 0]
    scaled_transform = transform * 10.0**decimal_count
    _format_rings_kernel(
        rings.offsets, rings.vertices, order, scaled_transform, decimal_count, bool(is_reversed), text, text_offsets
    )
    first_rings = np.flatnonzero(np.diff(rings.regions[order], prepend=-1, append=-1))
    return text[: text_offsets[-1]], text_offsets[first_rings]


@jit_inline
def _write_number(text: ndarray, offset: int, scaled_value: float, decimal_count: int) -> int:
    """Write `scaled_value` / 10 ** `decimal_count` without trailing zeros, and return the offset after it."""
    digits = np.uint64(abs(scaled_value) + 0.5)
    ten = np.uint64(10)
    if scaled_value < 0 and digits:
        text[offset] = _MINUS
        offset += 1
    while decimal_count and digits % ten == 0:
        digits //= ten
        decimal_count -= 1
    digit_count = 1
    remainder = digits // ten
    while remainder:
        remainder //= ten
        digit_count += 1
    stop = offset + max(digit_count, decimal_count + 1) + (decimal_count > 0)
    point_offset = stop - 1 - decimal_count if decimal_count else -1
    for index in range(stop - 1, offset - 1, -1):
        if index == point_offset:
            text[index] = _POINT
        else:
            text[index] = np.uint64(_ZERO) + digits % ten
            digits //= ten
    return stop


@SerialKernel
def _format_rings_kernel(
    ring_offsets: ndarray,
    vertices: ndarray,
    order: ndarray,
    scaled_transform: ndarray,
    decimal_count: int,
    is_reversed: bool,
    text: ndarray,
    text_offsets: ndarray,
) -> None:
    offset = 0
    for position in range(len(order)):
        first_vertex = ring_offsets[order[position]]
        vertex_count = ring_offsets[order[position] + 1] - first_vertex
        for index in range(vertex_count + 1):
            vertex = first_vertex
            if 0 < index < vertex_count:
                vertex += vertex_count - index if is_reversed else index
            x = vertices[vertex, 0]
            y = vertices[vertex, 1]
            text[offset] = _COMMA if index else _OPEN_BRACKET
            offset += 1
            for axis in range(2):
                text[offset] = _COMMA if axis else _OPEN_BRACKET
                value = scaled_transform[axis, 0] * x + scaled_transform[axis, 1] * y + scaled_transform[axis, 2]
                offset = _write_number(text, offset + 1, value, decimal_count)
            text[offset] = _CLOSE_BRACKET
            offset += 1
        text[offset] = _CLOSE_BRACKET
        text[offset + 1] = _COMMA
        offset += 2
        text_offsets[position + 1] = offset
