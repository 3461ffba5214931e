"""Computes a cutout's alpha and colors near a mask's boundary, from the models of `color_models`.

A pixel is background, foreground, or a mix of the two. Its alpha is the posterior mean over those cases, given its
color and the mask. Where the two sides' colors overlap, that is the antialiased mask.
"""

import numba
import numpy as np
from numpy import float32, ndarray

from crispseg.kernels.host.color_models import (
    CLOSENESS,
    DIRECTION,
    FIELD_COUNT,
    MEANS,
    OFFSET,
    PROJECTED_VARIANCES,
    TOTAL_VARIANCES,
)
from crispseg.kernels.host.runs import Runs
from crispseg.kernels.runtime.numba_kernel import SerialKernel, jit_inline

# These constants were fitted on the composites of `benchmarks/cutout.py`, and then made more cautious on real photos.
# A side's variance along the projection is a multiple of its model's, plus a minimum, plus a term for a color that
# lies off the line between the two means.
VARIANCE_FACTOR = float32(0.5)
MIN_VARIANCE = float32(0.0004)
OFF_LINE_FACTOR = float32(0.08)
TAIL_FACTOR = float32(0.4)
# The priors of contradicting the mask and of a mix, beside 1 for the mask's label. They fall with the distance from the
# boundary, except the one for the pixels that touch it.
FLIP_PRIOR = float32(0.07)
MIX_PRIOR = float32(0.4)
BOUNDARY_MIX_PRIOR = float32(100)
# The color is trusted while the variance is below a tolerance, which is higher at the boundary.
BOUNDARY_TOLERANCE = float32(0.125)
MIN_TOLERANCE = float32(0.004)
# Alpha this close to 0 or 1 is rounded, which removes haze.
ALPHA_MARGIN = float32(0.07)
# Below 1, more of a mixed pixel's unexplained color is attributed to the background, which is discarded.
FOREGROUND_VARIANCE_FACTOR = float32(0.5)

# The band's columns are processed in blocks. A block's buffer has one plane for each value, at a constant offset, which
# lets the compiler vectorize the loop over its columns.
BLOCK_COLUMNS = 32
_UPPER_MODELS = 0  # the models at the row of cells above
_MODEL_STEPS = FIELD_COUNT  # their change to the row below
_COLORS = 2 * FIELD_COUNT
_ALPHA = _COLORS + 3
_PLANE_COUNT = _ALPHA + 1

_ZERO = float32(0)
_ONE = float32(1)


def matte_rows(image: ndarray, mask: ndarray, runs: Runs, models: ndarray, cell_side: int, rows: slice) -> ndarray:
    """Return `rows` of the cutout, as uint8 RGBA with straight alpha. Transparent pixels are all zero.

    `models` is the result of `estimate_color_models` for the other arguments.
    """
    cutout = np.zeros((rows.stop - rows.start, mask.shape[1], 4), np.uint8)
    _copy_foreground_kernel(*runs, image.reshape(len(image), -1), rows.start, cutout.view(np.uint32)[..., 0])
    columns = np.empty(mask.shape[1], np.uint32)
    block = np.zeros(_PLANE_COUNT * BLOCK_COLUMNS, np.float32)
    _matte_band_kernel(image, mask, models, cell_side, rows.start, cutout, columns, block)
    return cutout


@SerialKernel
def _copy_foreground_kernel(
    row_offsets: ndarray, starts: ndarray, stops: ndarray, labels: ndarray, image: ndarray, top: int, cutout: ndarray
) -> None:
    for y in range(top, top + len(cutout)):
        for run in range(row_offsets[y], row_offsets[y + 1]):
            if labels[run]:
                samples = image[y, 3 * starts[run] :]
                pixels = cutout[y - top, starts[run] : stops[run]]
                for x in range(len(pixels)):
                    pixels[x] = samples[3 * x] | samples[3 * x + 1] << 8 | samples[3 * x + 2] << 16 | 0xFF000000


@jit_inline
def _get_index(plane: int, lane: int) -> np.uint64:
    """Return an index into a block. Numba's check for a negative one would keep loops from being vectorized."""
    return np.uint64(plane * BLOCK_COLUMNS + lane)


@jit_inline
def _locate_cells(position: int, cell_side: int, cell_count: int) -> tuple[int, int, float32]:
    """Return the two cells whose centers are around the pixel `position`, and the second one's weight."""
    coordinate = min(max((position + 0.5) / cell_side - 0.5, 0.0), cell_count - 1.0)
    cell = int(coordinate)
    return cell, min(cell + 1, cell_count - 1), float32(coordinate - cell)


@jit_inline
def _antialias(mask: ndarray, y: int, x: int) -> float32:
    """Return `mask` at (`x`, `y`) after a 3×3 binomial filter."""
    left = np.uint64(max(x - 1, 0))
    right = np.uint64(min(x + 1, mask.shape[1] - 1))
    above = np.uint64(max(y - 1, 0))
    below = np.uint64(min(y + 1, mask.shape[0] - 1))
    row = np.uint64(y)
    column = np.uint64(x)
    corners = mask[above, left] + mask[above, right] + mask[below, left] + mask[below, right]
    edges = mask[above, column] + mask[below, column] + mask[row, left] + mask[row, right]
    return float32(np.int32(corners + 2 * edges + 4 * mask[row, column])) * float32(1 / 16)


@SerialKernel
def _matte_band_kernel(
    image: ndarray,
    mask: ndarray,
    models: ndarray,
    cell_side: int,
    top: int,
    cutout: ndarray,
    columns: ndarray,
    block: ndarray,
) -> None:
    """Overwrite the band's pixels. The rows between two rows of cells share their band, and its interpolated models."""
    grid_height, grid_width, _ = models.shape
    width = mask.shape[1]
    start = top
    while start < top + len(cutout):
        upper, lower, _ = _locate_cells(start, cell_side, grid_height)
        stop = min(top + len(cutout), max(start + 1, (upper + 1) * cell_side + cell_side // 2))
        column_count = 0
        for left in range(grid_width):
            right = min(left + 1, grid_width - 1)
            upper_closeness = models[upper, left, CLOSENESS] + models[upper, right, CLOSENESS]
            if upper_closeness + models[lower, left, CLOSENESS] + models[lower, right, CLOSENESS] > 0:
                first_x = left * cell_side + cell_side // 2
                for x in range(first_x if left else 0, min(width, first_x + cell_side)):
                    columns[column_count] = x
                    column_count += 1
        for first_column in range(0, column_count, BLOCK_COLUMNS):
            block_columns = columns[first_column : min(column_count, first_column + BLOCK_COLUMNS)]
            for lane in range(len(block_columns)):
                left, right, weight = _locate_cells(block_columns[np.uint64(lane)], cell_side, grid_width)
                for field in range(FIELD_COUNT):
                    upper_value = models[upper, left, field] * (_ONE - weight) + models[upper, right, field] * weight
                    lower_value = models[lower, left, field] * (_ONE - weight) + models[lower, right, field] * weight
                    block[_get_index(_UPPER_MODELS + field, lane)] = upper_value
                    block[_get_index(_MODEL_STEPS + field, lane)] = lower_value - upper_value
            for y in range(start, stop):
                for lane in range(len(block_columns)):
                    column = block_columns[np.uint64(lane)]
                    for channel in range(3):
                        block[_get_index(_COLORS + channel, lane)] = image[np.uint64(y), column, channel]
                    block[_get_index(_ALPHA, lane)] = _antialias(mask, y, np.int64(column))
                _, _, weight = _locate_cells(y, cell_side, grid_height)
                _matte_block(block, weight)
                for lane in range(len(block_columns)):
                    column = block_columns[np.uint64(lane)]
                    for channel in range(4):
                        level = np.int32(block[_get_index(_COLORS + channel, lane)])
                        cutout[np.uint64(y - top), column, channel] = level
        start = stop


@jit_inline
def _clamp(value: float32, high: float32) -> float32:
    value = value if value > _ZERO else _ZERO
    return value if value < high else high


@jit_inline
def _get_field(block: ndarray, lane: int, weight: float32, field: int) -> float32:
    """Return a field of the model at `lane`, where the lower row of cells has `weight`."""
    step = block[_get_index(_MODEL_STEPS + field, lane)]
    return block[_get_index(_UPPER_MODELS + field, lane)] + weight * step


@jit_inline
def _compute_likelihood(distance: float32, variance: float32) -> float32:
    """Return a density with heavy tails, since a side's colors aren't really Gaussian."""
    precision = _ONE / variance
    falloff = _ONE + TAIL_FACTOR * distance * distance * precision
    return np.sqrt(precision) / (falloff * falloff)


@jit_inline
def _estimate_alpha(block: ndarray, lane: int, weight: float32) -> float32:
    projection = _get_field(block, lane, weight, OFFSET)
    for channel in range(3):
        color = block[_get_index(_COLORS + channel, lane)]
        projection += _get_field(block, lane, weight, DIRECTION + channel) * color
    projection = _clamp(projection, _ONE)
    squared_residual = _ZERO
    squared_contrast = _ONE
    for channel in range(3):
        background = _get_field(block, lane, weight, MEANS + channel)
        contrast = _get_field(block, lane, weight, MEANS + 3 + channel) - background
        residual = block[_get_index(_COLORS + channel, lane)] - background - projection * contrast
        squared_residual += residual * residual
        squared_contrast += contrast * contrast
    added_variance = MIN_VARIANCE + OFF_LINE_FACTOR * squared_residual / squared_contrast
    background_variance = VARIANCE_FACTOR * _get_field(block, lane, weight, PROJECTED_VARIANCES) + added_variance
    foreground_variance = VARIANCE_FACTOR * _get_field(block, lane, weight, PROJECTED_VARIANCES + 1) + added_variance
    background_likelihood = _compute_likelihood(projection, background_variance)
    foreground_likelihood = _compute_likelihood(_ONE - projection, foreground_variance)

    variance = background_variance + foreground_variance
    closeness = _get_field(block, lane, weight, CLOSENESS)
    tolerance = MIN_TOLERANCE + BOUNDARY_TOLERANCE * closeness * closeness
    reliability = tolerance / (tolerance + variance)
    reliability *= reliability
    coverage = block[_get_index(_ALPHA, lane)]
    mask_weight = coverage * foreground_likelihood + (_ONE - coverage) * background_likelihood
    flip_prior = FLIP_PRIOR * closeness * reliability
    background_weight = flip_prior * coverage * background_likelihood
    foreground_weight = flip_prior * (_ONE - coverage) * foreground_likelihood
    mix_weight = reliability * (MIX_PRIOR * closeness + BOUNDARY_MIX_PRIOR * coverage * (_ONE - coverage))
    mix_alpha = coverage + (projection - coverage) / (_ONE + variance + variance)
    alpha = mask_weight * coverage + foreground_weight + mix_weight * mix_alpha
    alpha /= mask_weight + background_weight + foreground_weight + mix_weight
    return _clamp((alpha - ALPHA_MARGIN) * (_ONE / (_ONE - ALPHA_MARGIN - ALPHA_MARGIN)), _ONE)


@jit_inline
def _matte_pixel(block: ndarray, lane: int, weight: float32) -> None:
    """Replace the color and the antialiased mask of `lane` with its RGBA, plus 0.5 for rounding.

    The color is the most likely foreground color that explains the pixel at its alpha, which removes the halo.
    """
    alpha = _estimate_alpha(block, lane, weight)
    foreground_share = alpha * FOREGROUND_VARIANCE_FACTOR * _get_field(block, lane, weight, TOTAL_VARIANCES + 1)
    background_share = (_ONE - alpha) * _get_field(block, lane, weight, TOTAL_VARIANCES)
    gain = foreground_share / (alpha * foreground_share + (_ONE - alpha) * background_share)
    alpha_level = alpha * float32(255) + float32(0.5)
    for channel in range(3):
        foreground = _get_field(block, lane, weight, MEANS + 3 + channel)
        mixed = alpha * foreground + (_ONE - alpha) * _get_field(block, lane, weight, MEANS + channel)
        residual = block[_get_index(_COLORS + channel, lane)] - mixed
        level = _clamp(foreground + gain * residual + float32(0.5), float32(255))
        block[_get_index(_COLORS + channel, lane)] = level if alpha_level >= _ONE else _ZERO
    block[_get_index(_ALPHA, lane)] = alpha_level


@numba.njit(error_model="numpy", fastmath={"contract"}, no_cpython_wrapper=True, no_cfunc_wrapper=True)
def _matte_block(block: ndarray, weight: float32) -> None:
    """Compiled separately, because the shorter optimization of a `SerialKernel` doesn't vectorize this loop."""
    for lane in range(BLOCK_COLUMNS):
        _matte_pixel(block, lane, weight)
