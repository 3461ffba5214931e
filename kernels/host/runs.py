"""The runs of equal labels in a mask's rows. Most work on a mask is then proportional to its boundaries' length."""

from typing import NamedTuple

import numpy as np
from numpy import ndarray

from crispseg.kernels.host.memory import BYTE_BROADCAST, find_mismatch
from crispseg.kernels.runtime.numba_kernel import SerialKernel

_UINT16_BROADCAST = np.uint64(0x0001000100010001)


class Runs(NamedTuple):
    """A mask's runs, in raster order."""

    row_offsets: ndarray  # int64 (height + 1,): the index of each row's first run
    starts: ndarray  # int32: each run's first x
    stops: ndarray  # int32: the x after each run's last
    labels: ndarray  # uint16

    @property
    def size(self) -> tuple[int, int]:
        """The mask's (height, width)."""
        return len(self.row_offsets) - 1, int(self.stops[-1])


def find_runs(labels: ndarray) -> Runs:
    """Return the runs of `labels`, which is uint8 or uint16 (H, W)."""
    height, width = labels.shape
    # The system doesn't back the part of these arrays that stays unused.
    starts = np.empty(labels.size, np.int32)
    stops = np.empty(labels.size, np.int32)
    run_labels = np.empty(labels.size, np.uint16)
    row_offsets = np.empty(height + 1, np.int64)
    label_bytes = np.ascontiguousarray(labels).reshape(-1).view(np.uint8)
    run_count = _find_runs_kernel(label_bytes, width, labels.itemsize - 1, row_offsets, starts, stops, run_labels)
    return Runs(row_offsets, starts[:run_count], stops[:run_count], run_labels[:run_count])


@SerialKernel
def _find_runs_kernel(
    label_bytes: ndarray,
    width: int,
    size_shift: int,
    row_offsets: ndarray,
    starts: ndarray,
    stops: ndarray,
    labels: ndarray,
) -> int:
    run = 0
    for y in range(len(row_offsets) - 1):
        row_offsets[y] = run
        row_start = y * width << size_shift
        row_stop = (y + 1) * width << size_shift
        x = 0
        while x < width:
            offset = row_start + (x << size_shift)
            label = np.uint64(label_bytes[offset])
            if size_shift:
                label |= np.uint64(label_bytes[offset + 1]) << np.uint64(8)
            pattern = label * (_UINT16_BROADCAST if size_shift else BYTE_BROADCAST)
            starts[run] = x
            x = find_mismatch(label_bytes, offset, row_stop, pattern) - row_start >> size_shift
            stops[run] = x
            labels[run] = label
            run += 1
    row_offsets[-1] = run
    return run


def fill_runs(runs: Runs, table: ndarray) -> ndarray:
    """Return the mask (H, W, …) in which each pixel has its label's entry in `table` (label_count, …)."""
    values = np.repeat(table[runs.labels], runs.stops - runs.starts, axis=0)
    return values.reshape(*runs.size, *table.shape[1:])


def sum_runs(runs: Runs, values: ndarray) -> ndarray:
    """Return the sum over each run of uint8 `values` (H, W), as int64."""
    sums = np.empty(len(runs.labels), np.int64)
    _sum_runs_kernel(runs.row_offsets, runs.starts, runs.stops, np.ascontiguousarray(values), sums)
    return sums


@SerialKernel
def _sum_runs_kernel(row_offsets: ndarray, starts: ndarray, stops: ndarray, values: ndarray, sums: ndarray) -> None:
    for y in range(len(row_offsets) - 1):
        for run in range(row_offsets[y], row_offsets[y + 1]):
            run_values = values[y, starts[run] : stops[run]]
            total = np.uint32(0)  # narrow, for wider SIMD vectors; a run of 2²⁴ pixels would overflow it
            for x in range(len(run_values)):
                total = np.uint32(total + run_values[x])
            sums[run] = total


def find_column_major_runs(runs: Runs) -> tuple[ndarray, ndarray]:
    """Return the start index and the label of each run of the mask in column-major order, which is COCO's."""
    counts = np.zeros(runs.size[1], np.int64)
    _find_column_runs_kernel(
        runs.row_offsets, runs.stops, runs.labels, counts, np.empty(0, np.int64), np.empty(0, np.uint16)
    )
    column_stops = counts.cumsum()
    starts = np.empty(column_stops[-1], np.int64)
    labels = np.empty(column_stops[-1], np.uint16)
    _find_column_runs_kernel(runs.row_offsets, runs.stops, runs.labels, column_stops - counts, starts, labels)
    is_new_label = np.ones(len(labels), bool)  # a run may continue in the next column
    is_new_label[1:] = labels[1:] != labels[:-1]
    return starts[is_new_label], labels[is_new_label]


@SerialKernel
def _find_column_runs_kernel(
    row_offsets: ndarray,
    stops: ndarray,
    labels: ndarray,
    cursors: ndarray,
    column_starts: ndarray,
    column_labels: ndarray,
) -> None:
    """Advance a column's cursor at each pixel that differs from the one above. Empty outputs aren't written."""
    height = len(row_offsets) - 1
    for y in range(height):
        run = row_offsets[y]
        run_above = row_offsets[max(0, y - 1)]
        start = 0
        while start < len(cursors):
            stop = min(stops[run], stops[run_above])
            if y == 0 or labels[run] != labels[run_above]:
                for x in range(start, stop):
                    if len(column_starts):
                        column_starts[cursors[x]] = x * height + y
                        column_labels[cursors[x]] = labels[run]
                    cursors[x] += 1
            run += stops[run] == stop
            run_above += stops[run_above] == stop
            start = stop


def tint_rows(runs: Runs, image: ndarray, tints: ndarray, rows: slice) -> ndarray:
    """Return `rows` of the uint8 `image` (H, W, 3), blended with each label's uint8 RGBA in `tints`."""
    tinted = image[rows].copy()
    _tint_kernel(*runs, rows.start, np.ascontiguousarray(tints), tinted.reshape(len(tinted), -1))
    return tinted


@SerialKernel
def _tint_kernel(
    row_offsets: ndarray, starts: ndarray, stops: ndarray, labels: ndarray, top: int, tints: ndarray, rows: ndarray
) -> None:
    for y in range(len(rows)):
        for run in range(row_offsets[top + y], row_offsets[top + y + 1]):
            label = labels[run]
            opacity = tints[label, 3]
            if opacity == 0:
                continue
            transparency = np.uint16(256 - opacity)
            red = np.uint16(tints[label, 0] * opacity + 128)
            green = np.uint16(tints[label, 1] * opacity + 128)
            blue = np.uint16(tints[label, 2] * opacity + 128)
            samples = rows[y, 3 * starts[run] :]
            for x in range(stops[run] - starts[run]):
                samples[3 * x] = np.uint16(samples[3 * x] * transparency + red) >> 8
                samples[3 * x + 1] = np.uint16(samples[3 * x + 1] * transparency + green) >> 8
                samples[3 * x + 2] = np.uint16(samples[3 * x + 2] * transparency + blue) >> 8
