"""Reads a mask from an image file. `refine`, `train` and `eval` all read masks through `read_mask`."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from crispseg.models.errors import InvalidInputError
from crispseg.models.imaging.limits import ImageLimits, ReservePixels
from crispseg.models.imaging.mask_values import find_distinct_values
from crispseg.models.imaging.palette import GRAY_MULTIPLIER, pack_colors
from crispseg.models.imaging.samples import ImageSamples, read_samples
from crispseg.models.imaging.soft_edges import has_soft_edges, restore_two_classes

# These codecs predict each block from its neighbors, so the level of one flat region drifts. JPEG's doesn't.
PREDICTIVE_FORMATS = ("WEBP", "AVIF", "HEIF")
MAX_FLAT_REGION_DRIFT = 4
GRAY_RAMP = np.arange(256) * GRAY_MULTIPLIER


@dataclass(frozen=True)
class Mask:
    """An upright mask with hard edges, in which each distinct value is one class.

    Attributes:
        values: (H, W) integers: gray levels, palette indices or packed colors.
        is_color: whether `values` are colors of the form 0xRRGGBB.
        palette: (256, 3) uint8, if `values` are palette indices.
        is_approximate: whether compression or color quantization may have shifted the values by a few levels.
    """

    values: np.ndarray
    is_color: bool = False
    palette: np.ndarray | None = None
    is_approximate: bool = False

    @cached_property
    def distinct_values(self) -> np.ndarray:
        """The sorted distinct elements of `values`."""
        return find_distinct_values(self.values)

    @property
    def palette_colors(self) -> np.ndarray | None:
        """The packed color of each index, or None if the indices themselves are the data.

        A palette of all 256 grays, ascending or inverted as in ImageJ, only says how to display a gray image.
        """
        if self.palette is None:
            return None
        colors = pack_colors(self.palette)
        return None if np.array_equal(colors, GRAY_RAMP) or np.array_equal(colors, GRAY_RAMP[::-1]) else colors


def read_mask(source: bytes | Path, limits: ImageLimits | None = None, reserve: ReservePixels | None = None) -> Mask:
    """Read a mask. If it has two classes, undo any blur, anti-aliasing or lossy compression of its edges.

    Args:
        source: the file's content or path.
        limits: the maximum size of the image.
        reserve: called with the number of pixels before they are decoded.

    Raises:
        InputError: if the file can't be decoded, or its classes can't be told apart.
        OSError: if the path can't be opened.
    """
    samples = read_samples(source, limits, reserve, name="mask")
    has_soft_alpha = samples.alpha is not None and has_soft_edges(samples.alpha, is_color=False)
    mask = convert_to_mask(samples)
    if has_soft_alpha:
        mask = _expand_palette(mask)
    if samples.alpha is not None and mask.palette is None:
        mask = _apply_alpha(mask, samples.alpha, has_soft_alpha)
    mask = _harden_edges(mask, samples)
    if has_soft_alpha and len(mask.distinct_values) > 2:
        raise _create_soft_edges_error("soft alpha edges")
    return mask


def read_exact_mask(path: Path) -> Mask:
    """Read a mask from a data set that is known to store exact ids, in about half the time of `read_mask`.

    The errors are those of `read_mask`.
    """
    samples = read_samples(path, name="mask")
    return read_mask(path) if samples.is_lossy or samples.alpha is not None else convert_to_mask(samples)


def convert_to_mask(samples: ImageSamples) -> Mask:
    """Return the values of `samples` as they are, without their alpha. Raises `InvalidInputError`."""
    if samples.band_count not in (1, 3):
        raise InvalidInputError(f"the mask has {samples.band_count} bands: save it as a gray, palette or RGB image")
    if samples.palette is not None:
        if len(samples.palette) > 256:  # a 16-bit TIFF's color map
            return Mask(samples.values)
        return Mask(samples.values, palette=np.pad(samples.palette, ((0, 256 - len(samples.palette)), (0, 0))))
    values = _convert_floats(samples.values) if samples.values.dtype.kind == "f" else samples.values
    if values.ndim == 2:
        return Mask(values)
    if values.dtype == np.uint8:
        return Mask(pack_colors(values), is_color=True)
    return _convert_deep_colors(values)


def _convert_floats(values: np.ndarray) -> np.ndarray:
    """Return whole numbers as int32, and fractions from 0 to 1 as uint8 levels."""
    low, high = float(values.min()), float(values.max())
    if low > -(2**31) and high < 2**31 and np.array_equal(values, np.rint(values)):
        return values.astype(np.int32)
    if low >= 0 and high <= 1:
        return np.rint(values * 255).astype(np.uint8)
    raise InvalidInputError(
        f"the mask has fractional or non-finite values, from {low:g} to {high:g}: save integer class ids, "
        "and resize them only with nearest-neighbor interpolation"
    )


def _convert_deep_colors(colors: np.ndarray) -> Mask:
    """Return the mask for RGB `colors` (H, W, 3) of more than 8 bits, with no two classes merged."""
    low, high = colors.min(), colors.max()
    if low >= 0 and high <= 0xFF:
        return Mask(pack_colors(colors.astype(np.uint8)), is_color=True)
    is_16_bit = low >= 0 and high <= 0xFFFF
    is_widened = is_16_bit and not (colors % 257).any()
    if not is_widened and (colors == colors[..., :1]).all():
        return Mask(colors[..., 0])
    if is_16_bit:
        high_bytes = pack_colors((colors >> 8).astype(np.uint8))
        exact_colors = high_bytes.astype(np.int64) << 24 | pack_colors(colors.astype(np.uint8))
        mask = Mask(high_bytes, is_color=True)
        if len(mask.distinct_values) == len(find_distinct_values(exact_colors)) or has_soft_edges(high_bytes, True):
            return mask
    raise InvalidInputError("the mask's colors are distinct only at more than 8 bits: save gray class ids instead")


def _expand_palette(mask: Mask) -> Mask:
    """Return `mask` with colors in place of palette indices."""
    return mask if mask.palette is None else Mask(pack_colors(mask.palette)[mask.values], is_color=True)


def _apply_alpha(mask: Mask, alpha: np.ndarray, has_soft_alpha: bool) -> Mask:
    """Return `mask` with its transparent pixels as one class: 0, unless a visible class has that value."""
    max_alpha = alpha.max()
    is_visible = alpha > (max_alpha // 2 if has_soft_alpha else 0)
    if is_visible.all():
        return mask
    # A partly transparent pixel's color is unreliable: editors blend it with the transparent pixels' color.
    visible_values = find_distinct_values(mask.values[alpha == max_alpha if has_soft_alpha else is_visible])
    if not visible_values.any():  # a black shape, drawn in the alpha channel
        return Mask(is_visible * max_alpha if has_soft_alpha else alpha)
    if len(visible_values) == 1:
        return replace(mask, values=is_visible * visible_values[0])
    if 0 not in visible_values:
        return replace(mask, values=mask.values * is_visible)
    hidden_values = find_distinct_values(mask.values[~is_visible])
    if len(hidden_values) == 1 and hidden_values[0] not in visible_values:
        return mask
    raise InvalidInputError("the mask has both black and transparent pixels: flatten it, with a color for each class")


def _harden_edges(mask: Mask, samples: ImageSamples) -> Mask:
    """Return `mask` if its edges are hard, and otherwise its two classes."""
    displayed = mask if mask.palette_colors is None else _expand_palette(mask)
    if not samples.is_lossy and not has_soft_edges(displayed.values, displayed.is_color):
        return mask
    tolerance = MAX_FLAT_REGION_DRIFT if samples.is_lossy and samples.format in PREDICTIVE_FORMATS else 0
    values = restore_two_classes(displayed.values, displayed.is_color, samples.is_lossy, tolerance)
    if values is None and samples.is_lossy:
        raise InvalidInputError(
            f"the mask is a lossy {samples.format} file, whose compression invents values along every edge. That can "
            "be undone only for two classes with distant values, such as 0 and 255: save the original as a PNG"
        )
    if values is None:
        raise _create_soft_edges_error("soft edges, from blurring, anti-aliasing, interpolation or lossy compression")
    restored = replace(displayed, values=values, is_approximate=samples.is_lossy or displayed.is_color)
    # WebP has no gray mode, so a gray mask in a lossy file may be stored as RGB.
    if samples.is_lossy and restored.is_color and not (restored.distinct_values % GRAY_MULTIPLIER).any():
        return Mask(values.astype(np.uint8), is_approximate=True)
    return restored


def _create_soft_edges_error(cause: str) -> InvalidInputError:
    return InvalidInputError(
        f"the mask has more than two classes and {cause}, so its edge pixels have no class: save it as a PNG with "
        "hard edges, and resize it only with nearest-neighbor interpolation"
    )
