"""Decodes scribbles: an image in which a few strokes mark pixels with classes, and the other pixels are unmarked."""

from dataclasses import dataclass, replace

import numpy as np

from crispseg.models.errors import InvalidInputError
from crispseg.models.imaging.limits import ImageLimits, ReservePixels
from crispseg.models.imaging.mask_values import count_values, find_distinct_values
from crispseg.models.imaging.masks import Mask, convert_to_mask
from crispseg.models.imaging.palette import GRAY_MULTIPLIER, pack_colors
from crispseg.models.imaging.samples import read_samples
from crispseg.models.imaging.strokes import find_marked_pixels, find_stroke_pixels
from crispseg.models.inference.jobs import Prediction, Size, limit_size
from crispseg.models.outputs.label_mapping import LabelMapping
from crispseg.service.codecs.predictions import create_label_mapping, resolve_ignored_value

# The prompt network samples a mask at slightly more than this long side, so it sees every pixel of one this small.
MAX_PREDICTION_SIDE = 480


@dataclass(frozen=True)
class Scribbles:
    """The marked pixels of an image.

    Attributes:
        size: The image's size.
        indices: (N,), each marked pixel's index in the flattened image.
        labels: (N,), each marked pixel's label.
        label_count: The number of labels.
    """

    size: Size
    indices: np.ndarray
    labels: np.ndarray
    label_count: int

    def to_prediction(self) -> Prediction:
        """Return a small mask whose unmarked pixels are unknown. A pixel is marked if it covers any marked one."""
        return Prediction("mask", self._draw_labels(limit_size(self.size, MAX_PREDICTION_SIDE)), self.label_count)

    def enlarge(self, size: Size) -> "Scribbles":
        """Return these scribbles scaled up to `size`, with pixel centers aligned."""
        if size == self.size:
            return self
        labels = self._draw_labels(self.size)
        for axis, length in enumerate(size):
            labels = labels.take((2 * np.arange(length) + 1) * self.size[axis] // (2 * length), axis)
        indices = np.flatnonzero(labels != self.label_count)
        return replace(self, size=size, indices=indices, labels=labels.take(indices))

    def _draw_labels(self, size: Size) -> np.ndarray:
        """Return the labels at `size`, which is no larger than their own, with `label_count` for unmarked pixels."""
        labels = np.full(size, self.label_count, self.labels.dtype)
        rows, columns = np.divmod(self.indices, self.size[1])
        labels[rows * size[0] // self.size[0], columns * size[1] // self.size[1]] = self.labels
        return labels


def read_scribbles(
    data: bytes, ignore: int | None, limits: ImageLimits, reserve: ReservePixels
) -> tuple[Scribbles, LabelMapping]:
    """Decode scribbles, and number the distinct values of their strokes as labels.

    Args:
        data: The image file. Its transparent pixels are unmarked.
        ignore: The value of further unmarked pixels, if there are any.
        limits: The maximum size of the image.
        reserve: Called with the number of pixels before they are decoded.

    Returns:
        The scribbles, and the mapping from their labels back to the strokes' values.

    Raises:
        InputError: If the file is unreadable or lossy, or has no marked pixel or no unmarked one.
    """
    samples = read_samples(data, limits, reserve, name="scribbles")
    if samples.is_lossy:
        raise InvalidInputError(
            f"the scribbles are a lossy {samples.format} file, whose compression invents values around every stroke: "
            "save the original as a PNG"
        )
    mask = convert_to_mask(samples)
    if ignore is not None:
        ignore = _resolve_unmarked_value(mask, ignore)
    is_marked = find_marked_pixels(mask, samples.alpha, ignore)
    if is_marked.all():
        raise _create_no_unmarked_error(mask)
    indices = find_stroke_pixels(mask, is_marked, samples.alpha, ignore)
    if len(indices) == 0:
        raise InvalidInputError("the scribbles have no strokes: every pixel is transparent or has the value of ignore")
    pixel_values = mask.values.take(indices)
    values = find_distinct_values(pixel_values)
    labels = values.searchsorted(pixel_values).astype(np.min_scalar_type(len(values)))
    size = mask.values.shape[0], mask.values.shape[1]
    return Scribbles(size, indices, labels, len(values)), create_label_mapping(mask, values)


def _resolve_unmarked_value(mask: Mask, ignore: int) -> int:
    """Return the value of `mask` that `ignore` means. PNG optimizers store colors as palette indices or gray levels."""
    if mask.is_color or mask.values.dtype != np.uint8 or ignore < 256:
        return resolve_ignored_value(mask, ignore)
    values = mask.distinct_values
    colors = values.astype(int) * GRAY_MULTIPLIER if mask.palette is None else pack_colors(mask.palette)[values]
    matching_values = values[colors == ignore]
    return int(matching_values[0]) if len(matching_values) == 1 else ignore


def _create_no_unmarked_error(mask: Mask) -> InvalidInputError:
    commonest_value = mask.distinct_values[count_values(mask.values, mask.distinct_values).argmax()]
    return InvalidInputError(
        "the scribbles have no unmarked pixels: make those transparent, or give their value as ignore "
        f"(the most common value is {commonest_value})"
    )
