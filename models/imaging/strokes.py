"""Separates the strokes of a drawing from its unmarked pixels, and from the blends along soft or anti-aliased edges."""

import numpy as np

from crispseg.models.errors import InvalidInputError
from crispseg.models.imaging.mask_values import find_distinct_values
from crispseg.models.imaging.masks import Mask
from crispseg.models.imaging.palette import unpack_colors
from crispseg.models.imaging.soft_edges import MIN_BLEND_VALUES

# A pixel with less than this fraction of the drawing's highest alpha is unmarked, like the remains of an erased stroke.
MIN_ALPHA_FRACTION = 1 / 8
# A value is a stroke's own if at least this share of its pixels are solid. See `_find_solid_pixels`.
MIN_SOLID_SHARE = 0.3
# In a drawing with blends, a value within this many levels of the unmarked one, or of a stroke's color, is a blend.
MAX_BLEND_DISTANCE = 16
# If no stroke's color has a channel above this level, the colors are ids such as (1, 1, 1), which may be adjacent.
MAX_ID_LEVEL = 32
MAX_STROKE_VALUES = 4096
# A blend lies in a cell that has a stroke, or next to one. A cell is this fraction of the long side, or larger.
CELLS_PER_SIDE = 32
MIN_CELL_SIDE = 16


def find_marked_pixels(drawing: Mask, alpha: np.ndarray | None, ignore: int | None) -> np.ndarray:
    """Return which pixels (H, W) are neither transparent nor equal to `ignore`. See `find_stroke_pixels`."""
    is_marked = np.ones(drawing.values.shape, bool) if ignore is None else drawing.values != ignore
    if alpha is not None:
        is_marked &= alpha > int(alpha.max() * MIN_ALPHA_FRACTION)
    return is_marked


def find_stroke_pixels(
    drawing: Mask, is_marked: np.ndarray, alpha: np.ndarray | None, ignore: int | None
) -> np.ndarray:
    """Return the indices, in the flattened `drawing`, of the pixels that hold a stroke's own value.

    Args:
        drawing: The values, which may have soft edges.
        is_marked: The result of `find_marked_pixels`.
        alpha: Uint8 (H, W), or None if the drawing is opaque.
        ignore: The value of unmarked pixels, besides the transparent ones.

    Raises:
        InvalidInputError: If a stroke consists only of blends.
    """
    values = drawing.values
    indices = np.flatnonzero(is_marked)
    pixel_values = values.take(indices)
    distinct_values = find_distinct_values(pixel_values)
    # An editor that premultiplies by alpha changes the colors along a soft edge by a few levels.
    has_soft_alpha = alpha is not None and len(find_distinct_values(alpha.take(indices))) > 1
    min_blend_count = 1 if has_soft_alpha else MIN_BLEND_VALUES
    if len(distinct_values) <= min_blend_count:
        return indices

    value_indices = distinct_values.searchsorted(pixel_values)
    areas = np.bincount(value_indices)
    solid_areas = np.bincount(value_indices, _find_solid_pixels(values, is_marked).take(indices))
    is_stroke_value = solid_areas >= MIN_SOLID_SHARE * areas
    if np.count_nonzero(~is_stroke_value) < min_blend_count or np.count_nonzero(is_stroke_value) > MAX_STROKE_VALUES:
        return indices
    if drawing.palette is None:
        _remove_nearby_values(is_stroke_value, distinct_values, areas, drawing.is_color, ignore)
    is_stroke = is_stroke_value[value_indices]
    _check_blends_adjoin_strokes(indices, is_stroke, values.shape)
    return indices[is_stroke]


def _find_solid_pixels(values: np.ndarray, is_marked: np.ndarray) -> np.ndarray:
    """Return which pixels are in a 2×2 block of one value, or touch no marked pixel of another value."""
    touches_other = np.zeros(values.shape, bool)
    for touches, plane, marked in ((touches_other, values, is_marked), (touches_other.T, values.T, is_marked.T)):
        differs = (plane[1:] != plane[:-1]) & marked[1:] & marked[:-1]
        touches[1:] |= differs
        touches[:-1] |= differs
    is_solid = ~touches_other
    corners = [(rows, columns) for rows in np.s_[:-1, 1:] for columns in np.s_[:-1, 1:]]
    is_block = np.logical_and.reduce([(values[corner] == values[:-1, :-1]) & is_marked[corner] for corner in corners])
    for corner in corners:
        is_solid[corner] |= is_block
    return is_solid


def _remove_nearby_values(
    is_stroke_value: np.ndarray, values: np.ndarray, areas: np.ndarray, is_color: bool, ignore: int | None
) -> None:
    """Clear `is_stroke_value` for the flat steps in the ramp of a soft brush. Gray strokes may have adjacent ids."""

    def find_nearby(value: int) -> np.ndarray:
        if not is_color:
            return np.asarray(np.abs(candidate_values - value) <= MAX_BLEND_DISTANCE)
        differences = unpack_colors(candidate_values).astype(int) - unpack_colors(np.array(value))
        return np.asarray(np.abs(differences).max(1) <= MAX_BLEND_DISTANCE)

    candidates = np.flatnonzero(is_stroke_value)
    candidate_values = values[candidates].astype(np.int64)
    if ignore is not None and (is_color or ignore > MAX_BLEND_DISTANCE):
        is_stroke_value[candidates[find_nearby(ignore)]] = False
    if is_color and unpack_colors(candidate_values).max(initial=0) > MAX_ID_LEVEL:
        for index in candidates[np.argsort(-areas[candidates])]:
            if is_stroke_value[index]:
                is_stroke_value[candidates[find_nearby(int(values[index]))]] = False
                is_stroke_value[index] = True


def _check_blends_adjoin_strokes(indices: np.ndarray, is_stroke: np.ndarray, size: tuple[int, ...]) -> None:
    cell_side = max(MIN_CELL_SIDE, -(-max(size) // CELLS_PER_SIDE))
    rows, columns = np.divmod(indices, size[1])
    cell_rows = rows // cell_side
    cell_columns = columns // cell_side
    has_stroke = np.zeros((CELLS_PER_SIDE + 2, CELLS_PER_SIDE + 2), bool)
    has_stroke[cell_rows[is_stroke] + 1, cell_columns[is_stroke] + 1] = True
    is_near_stroke = np.lib.stride_tricks.sliding_window_view(has_stroke, (3, 3)).any((2, 3))
    is_stray = ~is_near_stroke[cell_rows, cell_columns]
    if is_stray.any():
        first = is_stray.argmax()
        raise InvalidInputError(
            f"the scribbles have no solid value near x={columns[first]}, y={rows[first]}, as with a thin anti-aliased "
            "stroke or a photo: draw on an empty layer, with a hard brush or one at least 4 pixels wide"
        )
