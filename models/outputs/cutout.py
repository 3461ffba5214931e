"""Cuts the selected classes out of an image, with soft alpha and no halo of the background's color."""

import math
from collections.abc import Callable

import numpy as np

from crispseg.kernels.host.color_models import estimate_color_models
from crispseg.kernels.host.matting import matte_rows
from crispseg.kernels.host.runs import fill_runs, find_runs
from crispseg.models.imaging.srgb import BACKGROUND_COLOR
from crispseg.models.inference.jobs import NOMINAL_SIDE, Result
from crispseg.models.outputs.label_mapping import LabelMapping
from crispseg.models.outputs.png import encode_png_strips
from crispseg.models.outputs.strips import map_strips

# The side of a color model's cell, in pixels of the image as the network saw it: the scale of the mask's errors.
CELL_SIDE = 6
MIN_CELL_SIDE = 3
# Bounds the models' memory, at about 170 bytes a cell.
MAX_CELL_COUNT = 250_000


def make_cutout(
    image: np.ndarray, result: Result, label_mapping: LabelMapping, alpha: np.ndarray | None = None
) -> np.ndarray:
    """Return the cutout of the uint8 `image` (H, W, 3), as uint8 RGBA (H, W, 4) with straight alpha.

    `alpha`, uint8 (H, W), is that of a transparent source, which `image` shows over `BACKGROUND_COLOR`.

    Raises:
        InvalidInputError: If `label_mapping` has neither a selection nor a background.
    """
    height, width = result.labels.shape
    return np.concatenate(map_strips(_prepare_cutout(image, result, label_mapping, alpha), height, 4 * width))


def encode_cutout(
    image: np.ndarray, result: Result, label_mapping: LabelMapping, alpha: np.ndarray | None = None
) -> bytes:
    """Return `make_cutout` as a PNG."""
    height, width = result.labels.shape
    return encode_png_strips(_prepare_cutout(image, result, label_mapping, alpha), height, width, channel_count=4)


def _prepare_cutout(
    image: np.ndarray, result: Result, label_mapping: LabelMapping, alpha: np.ndarray | None
) -> Callable[[slice], np.ndarray]:
    """Return a function that computes a range of the cutout's rows."""
    image = np.ascontiguousarray(image)
    is_kept = label_mapping.make_label_flags(label_mapping.get_foreground_labels())
    mask = fill_runs(find_runs(result.labels), is_kept.view(np.uint8))
    runs = find_runs(mask)
    scale = max(mask.shape) / max(NOMINAL_SIDE, result.network_side or 0)
    cell_side = max(MIN_CELL_SIDE, round(CELL_SIDE * scale), math.ceil(math.sqrt(mask.size / MAX_CELL_COUNT)))
    models = estimate_color_models(image, mask, runs, cell_side)

    def compute_rows(rows: slice) -> np.ndarray:
        cutout = matte_rows(image, mask, runs, models, cell_side, rows)
        if alpha is not None:
            _limit_alpha(cutout, image[rows], alpha[rows])
        return cutout

    return compute_rows


def _limit_alpha(cutout: np.ndarray, image: np.ndarray, alpha: np.ndarray) -> None:
    """Where `cutout` is more opaque than the source's `alpha`, restore the source's alpha and straight color."""
    is_limited = alpha < cutout[..., 3]
    levels = alpha[is_limited][:, None]
    background = np.array(BACKGROUND_COLOR, np.float32)
    colors = background + (image[is_limited] - background) * (np.float32(255) / levels.clip(min=1))
    cutout[is_limited] = np.hstack([np.rint(colors).clip(0, 255) * (levels > 0), levels])
