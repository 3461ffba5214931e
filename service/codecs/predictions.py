"""Decodes the prediction that a client sends to be refined: a mask, probabilities or logits."""

import io
from collections.abc import Sequence
from typing import Literal, get_args

import numpy as np
from numpy.lib import format as npy

from crispseg.models.errors import InvalidInputError, get_first_line
from crispseg.models.imaging import masks
from crispseg.models.imaging.limits import ImageLimits, ReservePixels
from crispseg.models.imaging.mask_values import replace_values
from crispseg.models.imaging.palette import GRAY_MULTIPLIER, compute_voc_colors, unpack_colors
from crispseg.models.inference.jobs import Prediction, PredictionKind, Size
from crispseg.models.outputs.label_mapping import LabelMapping

PREDICTION_KINDS: tuple[PredictionKind, ...] = get_args(PredictionKind)

# A prediction's side may differ from the image's proportions by this fraction, plus one cell for a stride's rounding.
PROPORTION_TOLERANCE = 0.02
# Enough for a panorama that a network has resized to a square.
MAX_STRETCH = 5
# An axis is taken for the class axis if its variation is this many times the other's.
CLASS_AXIS_VARIATION_RATIO = 1.5
# Statistics of scores use at most this many positions along each axis.
MAX_SAMPLED_POSITIONS = 64
# Logits are clipped to this magnitude for statistics, since they may be infinite.
MAX_SAMPLED_MAGNITUDE = 1e30
PROBABILITY_RANGE_TOLERANCE = 1e-3
# Probabilities that were quantized to 8 bits, or truncated to the top few classes, sum to within this of 1.
PROBABILITY_SUM_TOLERANCE = 0.1


def read_mask(
    data: bytes, ignore: int | None, limits: ImageLimits, reserve: ReservePixels
) -> tuple[Prediction, LabelMapping]:
    """Decode a mask, and number its distinct values as labels.

    Args:
        data: the image file.
        ignore: the value of the mask's unknown pixels, if it has any.
        limits: the maximum size of the mask.
        reserve: called with the number of pixels before they are decoded.

    Returns:
        The prediction, and the mapping from its labels back to the mask's values.

    Raises:
        InputError: if the file is not a usable mask, or all its pixels are ignored.
    """
    mask = masks.read_mask(data, limits, reserve)
    values = mask.distinct_values
    is_known = np.ones(len(values), bool) if ignore is None else values != resolve_ignored_value(mask, ignore)
    label_count = int(is_known.sum())
    if label_count == 0:
        raise InvalidInputError(f"every pixel of the mask has the ignored value {ignore}: there is nothing to refine")
    labels = np.where(is_known, is_known.cumsum() - 1, label_count).astype(np.min_scalar_type(label_count))
    prediction = Prediction("mask", replace_values(mask.values, values, labels), label_count)
    return prediction, create_label_mapping(mask, values[is_known])


def resolve_ignored_value(mask: masks.Mask, ignore: int) -> int:
    """Return the value of `mask` that `ignore` means. It is a gray level if a gray mask was saved as RGB."""
    is_gray_level = mask.is_color and 0 <= ignore < 256 and ignore not in mask.distinct_values
    return ignore * GRAY_MULTIPLIER if is_gray_level else ignore


def create_label_mapping(mask: masks.Mask, label_values: np.ndarray) -> LabelMapping:
    """Return the mapping from each label to its entry of `label_values`, in the color type of `mask`."""
    if mask.is_color:
        return LabelMapping(None, unpack_colors(label_values), label_values.astype(np.uint32), "RGB")
    if mask.palette is not None:
        return LabelMapping(None, mask.palette[label_values], label_values, "P", mask.palette)
    return LabelMapping(None, compute_voc_colors(label_values), label_values, "gray")


def read_scores(data: bytes, kind: PredictionKind) -> tuple[Prediction, LabelMapping]:
    """Decode the .npy file `data` of probabilities or logits: (classes, height, width) or (height, width).

    Raises:
        InvalidInputError: if it isn't such an array, or its values don't fit `kind`.
    """
    values = _view_npy_array(data, kind)
    shape = values.shape
    if values.ndim == 4 and len(values) == 1:
        values = values[0]
    elif values.ndim == 2:
        values = values[None]
    if values.ndim != 3 or values.size == 0:
        raise InvalidInputError(f"the {kind} must be (classes, height, width) or (height, width), not {shape}")
    if len(values) == 1 and kind == "logits" and values.dtype.kind != "f":
        raise InvalidInputError(
            f"the logits are one channel of {values.dtype}, like class ids: send those as a mask, in a PNG"
        )
    low, high = values.min(), values.max()
    if np.isnan(low):
        index = tuple(map(int, np.unravel_index(np.isnan(values).argmax(), shape)))
        raise InvalidInputError(f"the {kind} hold NaN, first at {index}")
    if kind == "probabilities" and (low < -PROBABILITY_RANGE_TOLERANCE or high > 1 + PROBABILITY_RANGE_TOLERANCE):
        raise InvalidInputError(
            f"the probabilities run from {low:g} to {high:g}, not within 0 to 1: scale them, or send logits"
        )
    label_count = max(2, len(values))
    dtype = np.float16 if values.dtype.kind == "f" and values.itemsize == 2 else np.float32
    with np.errstate(over="ignore"):
        values = np.ascontiguousarray(values, dtype)
    return Prediction(kind, values, label_count), LabelMapping.from_label_count(label_count)


def _view_npy_array(data: bytes, name: str) -> np.ndarray:
    """Return a view of the array in `data`. Unlike `np.load`, this allocates nothing for the size in the header."""
    file = io.BytesIO(data)
    try:
        read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        shape, is_fortran_order, dtype = read_header(file)
        if dtype.kind not in "fiub":
            raise ValueError(f"it holds {'pickled objects' if dtype.hasobject else dtype}, not real numbers")
        order: Literal["F", "C"] = "F" if is_fortran_order else "C"
        return np.frombuffer(data, dtype, offset=file.tell()).reshape(shape, order=order)
    except Exception as error:  # the header is parsed as Python literals, which raises many types of error
        raise InvalidInputError(
            f"the {name} must be one whole .npy array, as from numpy.save: {get_first_line(error)}"
        ) from None


def check_prediction(prediction: Prediction, image_sizes: Sequence[Size], stretch: bool) -> None:
    """Check that `prediction` covers the image, with its channels first and one channel for every class.

    Other proportions than the image's are refused unless `stretch` is set: they may equally come from cropping,
    padding or a missed rotation, each of which would give a wrong mask.

    Args:
        prediction: the decoded prediction.
        image_sizes: each (height, width) that the upright image may have.
        stretch: whether the prediction may have other proportions than the image.

    Raises:
        InvalidInputError: naming the cause.
    """
    shape = prediction.values.shape
    fitting_sizes = check_proportions(prediction.kind, shape, image_sizes, stretch)
    if prediction.kind == "mask" or len(prediction.values) == 1:
        return
    if all(_has_channels_last(prediction.values, size) for size in fitting_sizes):
        raise InvalidInputError(
            f"the {prediction.kind} of shape {shape} appear to be (height, width, classes): send them with "
            "channels first, as array.transpose(2, 0, 1) gives"
        )
    # Only now is the class axis known.
    if prediction.kind == "probabilities" and _lacks_background_channel(prediction.values):
        raise InvalidInputError(
            "the probabilities don't sum to 1, and many pixels have no likely class, as with per-class sigmoid "
            "outputs that have no background channel: put 1 - probabilities.max(axis=0) first, as the background. "
            "Give an unknown pixel 1 / classes in every channel"
        )


def check_proportions(name: str, shape: Sequence[int], image_sizes: Sequence[Size], stretch: bool) -> list[Size]:
    """Return the `image_sizes` that the input called `name` covers, or raise `InvalidInputError` if there are none."""
    fitting_sizes = [size for size in image_sizes if _fits_image(shape[-2:], size, stretch)]
    if not fitting_sizes:
        layout = "end in (height, width), with channels first," if len(shape) > 2 else "be"
        raise InvalidInputError(
            f"the shape {shape} of the {name} doesn't fit the image's {image_sizes[0]}: it must {layout} no larger "
            "than the upright image and in its proportions; stretch=true accepts one that covers the whole image in "
            "other proportions"
        )
    return fitting_sizes


def _fits_image(size: Sequence[int], image_size: Size, stretch: bool) -> bool:
    """Return whether `size` is no larger than `image_size`, and a scaled version of it."""
    lengths = np.array(size)
    min_scale = ((lengths * (1 - PROPORTION_TOLERANCE) - 1) / image_size).max()
    max_scale = ((lengths * (1 + PROPORTION_TOLERANCE) + 1) / image_size).min()
    return bool((lengths <= image_size).all() and min_scale <= max_scale * (MAX_STRETCH if stretch else 1))


def _has_channels_last(scores: np.ndarray, image_size: Size) -> bool:
    """Return whether `scores`, whose last two axes fit the image, are more plausible as (height, width, classes)."""
    first_length, middle_length, last_length = scores.shape
    if not _fits_image(scores.shape[:2], image_size, stretch=True):
        return False
    # Scores change slowly from pixel to pixel, and abruptly from class to class. The middle axis is spatial in both
    # orders, so averaging along it removes noise that hides the difference.
    step = -(-middle_length // MAX_SAMPLED_POSITIONS)
    sampled = scores[:, ::step].astype(np.float32).clip(-MAX_SAMPLED_MAGNITUDE, MAX_SAMPLED_MAGNITUDE)
    for array in (sampled, sampled.mean(1, keepdims=True)):
        first_variation = _measure_variation(array, axis=0)
        last_variation = _measure_variation(array, axis=2)
        if last_length > 1 and first_variation > CLASS_AXIS_VARIATION_RATIO * last_variation:
            return False
        if last_variation > CLASS_AXIS_VARIATION_RATIO * first_variation:
            return True
    # Constant or very noisy scores leave only the shape to go by.
    if first_length == middle_length != last_length:  # networks often resize their input to a square
        return True
    fits_channels_first = _fits_image(scores.shape[1:], image_size, stretch=False)
    fits_channels_last = _fits_image(scores.shape[:2], image_size, stretch=False)
    if fits_channels_first != fits_channels_last:
        return fits_channels_last
    return middle_length != last_length and first_length > last_length


def _measure_variation(scores: np.ndarray, axis: int) -> float:
    """Return the mean squared difference between neighbors along `axis` of the three-dimensional `scores`."""
    if scores.shape[axis] == 1:
        return 0.0
    lines = _sample_positions(np.moveaxis(scores, axis, 0)).astype(np.float64)
    return float(np.square(np.diff(lines, axis=0)).mean())


def _lacks_background_channel(probabilities: np.ndarray) -> bool:
    """Return whether `probabilities` (classes, height, width) are independent, and leave pixels with no class."""
    sampled = _sample_positions(probabilities).astype(np.float32)
    is_unnormalized = np.abs(sampled.sum(0) - 1) > PROBABILITY_SUM_TOLERANCE
    has_no_likely_class = sampled.max(0) < 0.5
    # Sigmoids that include the background leave only a few such pixels, along the edges.
    return bool(is_unnormalized.mean() > 0.02 and has_no_likely_class.mean() > 0.05)


def _sample_positions(array: np.ndarray) -> np.ndarray:
    """Return a regular sample of the last two axes of the three-dimensional `array`."""
    row_step, column_step = (-(-length // MAX_SAMPLED_POSITIONS) for length in array.shape[1:])
    return array[:, ::row_step, ::column_step]
