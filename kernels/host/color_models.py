"""Local color models of a mask's two sides, on a coarse grid of cells near its boundary.

Each side's colors are a Gaussian. Fisher's linear discriminant between the two gives the projection that best tells
them apart, scaled so that the background's mean is 0 and the foreground's is 1. For a pixel that mixes the two, it is
an estimate of alpha.
"""

import math

import numpy as np
from numpy import ndarray

from crispseg.kernels.host.runs import Runs
from crispseg.kernels.runtime.numba_kernel import SerialKernel, jit_inline
from crispseg.kernels.runtime.numba_simd import get_vector_span, load, make_vector, store

# The fields of a cell's model. A color takes three.
CLOSENESS = 0  # 1 at the boundary, falling to 0 at the band's edge
DIRECTION = 1  # with `OFFSET`, the projection
OFFSET = 4
MEANS = 5  # of the background, and then of the foreground, as for the next two
PROJECTED_VARIANCES = 11
TOTAL_VARIANCES = 13
FIELD_COUNT = 15

# Distances are in cells. The band reaches farther out than in, since a mask misses hair more often than it fills gaps.
OUTER_BAND_RADIUS = 4
INNER_BAND_RADIUS = 1.5
WINDOW_RADIUS = 4
WINDOW_SIGMA = 1.05
# A sample's weight rises from `BOUNDARY_WEIGHT` to 1 at this distance from the boundary.
FULL_WEIGHT_DISTANCE = 2
BOUNDARY_WEIGHT = 0.03
# A boundary cell is sampled more densely, so that a thin object isn't missed.
SAMPLES_PER_CELL_SIDE = 3
SAMPLES_PER_BOUNDARY_CELL_SIDE = 8
NOISE_VARIANCE = 2.0  # of each channel, in 8-bit levels

# For each side: the weight, 3 sums and 6 sums of products, padded to a whole number of SIMD vectors.
_MOMENT_COUNT = 12
_MOMENT_SPAN = get_vector_span(2 * _MOMENT_COUNT)
_FOREGROUND_SIDE = 0b10
_BOTH_SIDES = 0b11
_MAX_PROJECTED_VARIANCE = 2.0
# Keeps the projection finite where the two means coincide. It is a squared Mahalanobis distance.
_MIN_SEPARATION = 0.01
_WINDOW = np.exp(-0.5 * (np.arange(-WINDOW_RADIUS, WINDOW_RADIUS + 1) / WINDOW_SIGMA) ** 2).astype(np.float32)
_DIAGONAL = math.sqrt(2)

Color = tuple[float, float, float]


def estimate_color_models(image: ndarray, mask: ndarray, runs: Runs, cell_side: int) -> ndarray:
    """Return each cell's model, float32 (rows, columns, `FIELD_COUNT`). It is zero far from the boundary.

    Args:
        image: Contiguous uint8 (H, W, 3).
        mask: Contiguous uint8 (H, W): 1 in the foreground, and 0 in the background.
        runs: The runs of `mask`.
        cell_side: In pixels.
    """
    grid_size = -(-mask.shape[0] // cell_side), -(-mask.shape[1] // cell_side)
    sides = np.zeros(grid_size, np.uint8)
    _mark_sides_kernel(*runs, cell_side, sides)
    distances = np.where(sides == _BOTH_SIDES, np.float32(0), np.float32(np.inf))
    _compute_distances_kernel(distances)
    moments = np.zeros((*grid_size, 2 * _MOMENT_COUNT), np.float32)
    _accumulate_moments_kernel(image, mask, distances, cell_side, moments)
    models = np.zeros((*grid_size, FIELD_COUNT), np.float32)
    radii = np.where(sides == _FOREGROUND_SIDE, np.float32(INNER_BAND_RADIUS), np.float32(OUTER_BAND_RADIUS))
    _fit_models_kernel(moments, distances, radii, models)
    return models


@SerialKernel
def _mark_sides_kernel(
    row_offsets: ndarray, starts: ndarray, stops: ndarray, labels: ndarray, cell_side: int, sides: ndarray
) -> None:
    """Set a bit for each side that occurs in a cell, or in the row or the column of pixels before it."""
    for y in range(len(row_offsets) - 1):
        for cell_y in range(y // cell_side, min(len(sides), (y + 1) // cell_side + 1)):
            for run in range(row_offsets[y], row_offsets[y + 1]):
                cells = sides[cell_y, starts[run] // cell_side : stops[run] // cell_side + 1]
                bit = np.uint8(1 << labels[run])
                for index in range(len(cells)):
                    cells[index] |= bit


@SerialKernel
def _compute_distances_kernel(distances: ndarray) -> None:
    """Replace each infinity with the chamfer distance to the nearest zero: a pass down, and then a pass up."""
    height, width = distances.shape
    for step in (1, -1):
        for row_index in range(height):
            y = row_index if step == 1 else height - 1 - row_index
            previous_y = min(max(y - step, 0), height - 1)
            distance = np.inf
            for column_index in range(width):
                x = column_index if step == 1 else width - 1 - column_index
                diagonal = min(distances[previous_y, max(x - 1, 0)], distances[previous_y, min(x + 1, width - 1)])
                vertical = min(distances[y, x], min(distances[previous_y, x] + 1, diagonal + _DIAGONAL))
                distance = min(distance + 1, vertical)
                distances[y, x] = distance


@SerialKernel
def _accumulate_moments_kernel(
    image: ndarray, mask: ndarray, distances: ndarray, cell_side: int, moments: ndarray
) -> None:
    """Pixels near the boundary count little, as they may be mixed or mislabeled, but a thin object has no others."""
    height, width = mask.shape
    for cell_y in range(distances.shape[0]):
        for cell_x in range(distances.shape[1]):
            distance = distances[cell_y, cell_x]
            if distance > OUTER_BAND_RADIUS + WINDOW_RADIUS:
                continue
            weight = np.float32(min(1.0, BOUNDARY_WEIGHT + (distance / FULL_WEIGHT_DISTANCE) ** 2))
            step = max(1, cell_side // (SAMPLES_PER_CELL_SIDE if distance else SAMPLES_PER_BOUNDARY_CELL_SIDE))
            weight *= np.float32(step * step / cell_side**2)
            cell_moments = moments[cell_y, cell_x]
            for y in range(cell_y * cell_side, min(height, (cell_y + 1) * cell_side), step):
                for x in range(cell_x * cell_side, min(width, (cell_x + 1) * cell_side), step):
                    index = np.uint64(mask[y, x] * _MOMENT_COUNT)
                    side_moments = cell_moments[index:]
                    red = np.float32(image[y, x, 0])
                    green = np.float32(image[y, x, 1])
                    blue = np.float32(image[y, x, 2])
                    side_moments[0] += weight
                    side_moments[1] += weight * red
                    side_moments[2] += weight * green
                    side_moments[3] += weight * blue
                    side_moments[4] += weight * red * red
                    side_moments[5] += weight * red * green
                    side_moments[6] += weight * red * blue
                    side_moments[7] += weight * green * green
                    side_moments[8] += weight * green * blue
                    side_moments[9] += weight * blue * blue


@SerialKernel
def _fit_models_kernel(moments: ndarray, distances: ndarray, radii: ndarray, models: ndarray) -> None:
    """Sum the moments in a Gaussian window around each cell in the band or next to it, and fit its model."""
    height, width, sum_count = moments.shape
    column_sums = np.empty((width, sum_count), np.float32)
    sums = np.empty(sum_count, np.float32)
    for y in range(height):
        summed_width = 0
        for x in range(width):
            if distances[y, x] >= radii[y, x] + _DIAGONAL:
                continue
            first_x = max(0, x - WINDOW_RADIUS)
            stop_x = min(width, x + WINDOW_RADIUS + 1)
            for column in range(max(first_x, summed_width), stop_x):
                _sum_window(moments[0, column], width * sum_count, height, y, column_sums[column])
            summed_width = stop_x
            _sum_window(column_sums[0], sum_count, width, x, sums)
            _fit_model(sums, max(0.0, 1 - distances[y, x] / radii[y, x]), models[y, x])


@jit_inline
def _sum_window(moments: ndarray, stride: int, length: int, center: int, sums: ndarray) -> None:
    """Sum a line of `length` cells, which starts at `moments` and has `stride`, in the window around `center`."""
    total = make_vector(moments, 0, _MOMENT_SPAN)
    for index in range(max(0, center - WINDOW_RADIUS), min(length, center + WINDOW_RADIUS + 1)):
        total = load(moments, index * stride, _MOMENT_SPAN) * _WINDOW[index - center + WINDOW_RADIUS] + total
    store(sums, 0, total)


@jit_inline
def _dot(a: Color, b: Color) -> float:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


@jit_inline
def _cross(a: Color, b: Color) -> Color:
    return a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]


@jit_inline
def _add_sides(sums: ndarray, index: int) -> float:
    return np.float64(sums[index]) + sums[_MOMENT_COUNT + index]


@jit_inline
def _fit_model(sums: ndarray, closeness: float, model: ndarray) -> None:
    """`sums` become each side's mean and the upper triangle of its covariance."""
    has_both_sides = sums[0] > 0 and sums[_MOMENT_COUNT] > 0
    for side in range(2):
        moments = sums[side * _MOMENT_COUNT :]
        scale = 1 / moments[0] if moments[0] > 0 else 0.0
        for index in range(1, 10):
            moments[index] *= scale
        index = 4
        for row in range(3):
            for column in range(row, 3):
                moments[index] += (NOISE_VARIANCE if row == column else 0.0) - np.float64(moments[1 + row]) * moments[
                    1 + column
                ]
                index += 1
            model[MEANS + 3 * side + row] = moments[1 + row]
        model[TOTAL_VARIANCES + side] = moments[4] + moments[7] + moments[9]

    background = sums
    foreground = sums[_MOMENT_COUNT:]
    difference = (foreground[1] - background[1], foreground[2] - background[2], foreground[3] - background[3])
    # The rows of the sum of the two covariances.
    red_row = (_add_sides(sums, 4), _add_sides(sums, 5), _add_sides(sums, 6))
    green_row = (red_row[1], _add_sides(sums, 7), _add_sides(sums, 8))
    blue_row = (red_row[2], green_row[2], _add_sides(sums, 9))
    # Cramer's rule, without the division by the determinant.
    red_cofactors = _cross(green_row, blue_row)
    direction = (
        _dot(red_cofactors, difference),
        _dot(_cross(blue_row, red_row), difference),
        _dot(_cross(red_row, green_row), difference),
    )
    separation = _dot(direction, difference)
    scale = 1 / (separation + _MIN_SEPARATION * _dot(red_cofactors, red_row))
    red, green, blue = direction[0] * scale, direction[1] * scale, direction[2] * scale
    model[CLOSENESS] = closeness if has_both_sides else 0.0
    model[DIRECTION] = red
    model[DIRECTION + 1] = green
    model[DIRECTION + 2] = blue
    model[OFFSET] = -(red * background[1] + green * background[2] + blue * background[3])
    for side in range(2):
        moments = sums[side * _MOMENT_COUNT :]
        variance = red * red * moments[4] + green * green * moments[7] + blue * blue * moments[9]
        variance += 2 * (red * green * moments[5] + red * blue * moments[6] + green * blue * moments[8])
        variance += 4 * (1 - separation * scale) ** 2  # coinciding means have no direction, and say nothing
        model[PROJECTED_VARIANCES + side] = min(variance if has_both_sides else np.inf, _MAX_PROJECTED_VARIANCE)
