"""The inputs and outputs of inference, as plain data that the HTTP workers use without importing PyTorch."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, field
from numbers import Integral
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:  # `crispseg --help` reads the defaults here, and must not import NumPy
    import numpy as np

    from crispseg.models.imaging.baseline_jpeg import BaselineJpeg
    from crispseg.models.inference.gpu_jpeg import DecodedJpeg

Size = tuple[int, int]  # height, width
PredictionKind = Literal["mask", "probabilities", "logits"]
Guide = Literal["color", "features"]
NetworkSide = int | Literal["auto", "full"]
Colors = tuple[tuple[int, int, int], ...]  # 8-bit RGB, for each class

# A model's σ_xy, and the default σ_xy, apply to an image with this long side. Training uses it too.
NOMINAL_SIDE = 500
DEFAULT_CRF_SIDE = 1024
DEFAULT_MAX_WINDOWS = 256
MAX_NETWORK_SIDE = 1_000_000
REFINE_ITERATIONS = 5
MASK_CONFIDENCE = 0.9
# The prompt network's time and memory are proportional to the number of labels.
MAX_FEATURE_GUIDE_LABELS = 256
IDENTITY_HSV = (0.0, 1.0, 1.0)


@dataclass(frozen=True)
class Prediction:
    """Another model's output, which is refined. It may be smaller than the image.

    Attributes:
        kind: How `values` is interpreted.
        values: For a mask, (h, w) labels from 0 to `label_count` - 1, with `label_count` for unknown pixels.
            Otherwise (label_count, h, w) scores, or (1, h, w) for two labels.
        label_count: The number of labels.
    """

    kind: PredictionKind
    values: np.ndarray
    label_count: int


@dataclass(frozen=True)
class ScaleSearch:
    """What the first pass of an "auto" job hands to the second, which tries finer scales.

    Attributes:
        uncertainty: That of the first pass. See `uncertainty.py`.
        max_side: The finest long side that may be tried. The job's pixels should have at least that resolution.
        start_time: The `time.monotonic()` at which the first pass finished.
    """

    uncertainty: float
    max_side: int
    start_time: float


@dataclass(frozen=True)
class BaseJob:
    """The fields of every job.

    Attributes:
        pixels: The image, uint8 (h, w, 3), or a JPEG of that `shape` that the GPU decodes.
        size: The size of the result. It is larger than that of `pixels` if the decoder has reduced the image.
        iterations: The number of mean-field iterations, or None for the pipeline's default.
        confidence: Whether the result includes each pixel's confidence.
        probability_labels: The labels whose probabilities the result includes, in that order.
        model: The name of the served model that the job needs. With None, a job that needs one gets the default.
        crf_overrides: Fields of `CrfParams` that replace the defaults, with σ_xy in the result's pixels.
    """

    pixels: np.ndarray | BaselineJpeg | DecodedJpeg
    size: Size
    iterations: int | None = None
    confidence: bool = False
    probability_labels: tuple[int, ...] = field(default=(), kw_only=True)
    model: str | None = field(default=None, kw_only=True)
    crf_overrides: dict[str, float] = field(default_factory=dict, kw_only=True)


@dataclass(frozen=True)
class SegmentJob(BaseJob):
    """An image for a `Segmenter`.

    Attributes:
        denoise: Whether a 3×3 median filter first halves the image.
        hsv: The hue rotation, and the factors on saturation and value, that are applied before the network.
        network_side: The long side that the network sees the image at, "full" for the image's own, or "auto".
        scale_search: From this job's previous result, if that had one.
        network_labels: Whether the result includes the labels before the CRF.
        exact_crf: Whether to run exact mean field in place of the faster approximation.
    """

    denoise: bool = False
    hsv: tuple[float, float, float] = IDENTITY_HSV
    network_side: NetworkSide = "auto"
    scale_search: ScaleSearch | None = None
    network_labels: bool = False
    exact_crf: bool = False


@dataclass(frozen=True, kw_only=True)
class RefineJob(BaseJob):
    """An image and a prediction for a `Refiner`.

    Attributes:
        prediction: The mask or scores to refine.
        guide: With "features", the prompt network corrects or completes the prediction before the CRF.
        is_scribbles: Whether the prediction is a mask of a few strokes.
        mask_confidence: The probability that a pixel of a mask is correct.
        max_side: The long side that a larger image is reduced to for the CRF, or None for the full size.
    """

    prediction: Prediction
    guide: Guide = "color"
    is_scribbles: bool = False
    mask_confidence: float = MASK_CONFIDENCE
    max_side: int | None = None


Job = SegmentJob | RefineJob


@dataclass(frozen=True)
class Result:
    """The output of a job, at the job's `size`.

    Attributes:
        labels: Each pixel's label: uint8, or uint16 for more than 256 labels.
        confidence: 255 times the probability of each pixel's label, as uint8, if the job requested it.
        network_side: The long side that the network saw the image at, or None if there was no network.
        scale_search: Set if a finer scale may give a better result. The caller then runs the job again with it.
        network_labels: Each pixel's label before the CRF, if the job requested it.
        probabilities: float16 (len(probability_labels), height, width), if the job has `probability_labels`.
        image: uint8 (height, width, 3), if the caller has decoded it while the job ran.
    """

    labels: np.ndarray
    confidence: np.ndarray | None
    network_side: int | None = None
    scale_search: ScaleSearch | None = None
    network_labels: np.ndarray | None = None
    probabilities: np.ndarray | None = None
    image: np.ndarray | None = None


def parse_network_side(value: object) -> NetworkSide:
    """Return `value`, which may be an integer's digits, as a `NetworkSide`. Raise `ValueError` if it is invalid."""
    if value == "auto":
        return "auto"
    if value == "full":
        return "full"
    side = value
    if isinstance(value, str):
        with suppress(ValueError):
            side = int(value)
    if isinstance(side, bool) or not isinstance(side, Integral) or not 1 <= int(side) <= MAX_NETWORK_SIDE:
        raise ValueError(f"network_side must be auto, full, or an integer from 1 to {MAX_NETWORK_SIDE:,}")
    return int(side)


def scale_size(size: Size, side: int) -> Size:
    """Return `size` scaled so that its long side is `side`."""
    height, width = size
    long_side = max(size)
    return max(1, round(height * side / long_side)), max(1, round(width * side / long_side))


def limit_size(size: Size, max_side: int | None) -> Size:
    """Return `size`, scaled down if its long side exceeds `max_side`."""
    if max_side is None or max(size) <= max_side:
        return size
    return scale_size(size, max_side)
