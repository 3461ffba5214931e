"""Converts an uploaded image into a task for a model."""

import math

import numpy as np

from crispseg.models.imaging.baseline_jpeg import BaselineJpeg, parse_baseline_jpeg
from crispseg.models.imaging.limits import ImageLimits, ReservePixels
from crispseg.models.inference.jobs import SegmentJob, Size
from crispseg.models.outputs.label_mapping import LabelMapping
from crispseg.service.codecs.images import get_image_limits, read_job_image, read_stored_size
from crispseg.service.engine.tasks.base import Task, check_options
from crispseg.service.engine.tasks.output import OutputPlan, plan_output
from crispseg.service.ipc.messages import ModelInfo
from crispseg.service.options import SegmentOptions
from crispseg.service.settings import Settings

QUICK_FORMATS = ("png", "npy")
MAX_QUICK_PIXELS = 500_000
MAX_QUICK_METADATA_BYTES = 8192


def create_segment_task(
    image: bytes, options: SegmentOptions, model_info: ModelInfo, settings: Settings, reserve: ReservePixels
) -> Task:
    """Decode an image file into a task for the model that `model_info` describes.

    `reserve` is called with the pixel count before the image is decoded. Raises an `InputError` if the image is
    unreadable, or if it or `options` exceed a limit in `settings`.
    """
    check_options(options, settings)
    output = plan_output(image, get_label_mapping(model_info), options, settings)
    side = _get_required_side(image, options, model_info, settings)
    pixels, size = read_job_image(image, settings, reserve, side)
    return _assemble_task(image, pixels, size, output, options, model_info, get_image_limits(settings))


def allows_quick_task(options: SegmentOptions, settings: Settings) -> bool:
    """Return whether `options` request a plain mask, and `settings` have the GPU decode JPEGs."""
    return settings.jpeg_decoder == "gpu" and options.format in QUICK_FORMATS


def create_quick_segment_task(
    image: bytes, options: SegmentOptions, model_info: ModelInfo, settings: Settings, reserve: ReservePixels
) -> Task | None:
    """As `create_segment_task`, or None unless creating the task and encoding its result each take about a millisecond.

    That holds for a small JPEG that the GPU decodes. `allows_quick_task(options, settings)` must be true.
    """
    limits = get_image_limits(settings)
    jpeg = parse_baseline_jpeg(image, limits, MAX_QUICK_METADATA_BYTES)
    if jpeg is None or math.prod(jpeg.shape[:2]) > MAX_QUICK_PIXELS:
        return None
    check_options(options, settings)
    output = plan_output(image, get_label_mapping(model_info), options, settings)
    size = jpeg.shape[:2]
    reserve(math.prod(size))
    return _assemble_task(image, jpeg, size, output, options, model_info, limits)


def _assemble_task(
    image: bytes,
    pixels: np.ndarray | BaselineJpeg,
    size: Size,
    output: OutputPlan,
    options: SegmentOptions,
    model_info: ModelInfo,
    limits: ImageLimits,
) -> Task:
    job = SegmentJob(
        pixels,
        size,
        options.iterations,
        confidence=options.output_format.needs_confidence,
        probability_labels=output.probability_labels,
        model=model_info.name,
        crf_overrides=options.get_crf_overrides(size),
        denoise=options.denoise,
        hsv=(options.hue, options.saturation, options.value),
        network_side=options.network_side,
    )
    return Task.from_file(job, image, limits, output, needs_image=options.output_format.needs_image)


def get_label_mapping(model_info: ModelInfo) -> LabelMapping:
    """Return the names and colors of the model's classes."""
    return LabelMapping.from_label_count(len(model_info.classes), tuple(model_info.classes), model_info.colors)


def _get_required_side(image: bytes, options: SegmentOptions, model_info: ModelInfo, settings: Settings) -> int | None:
    """Return the largest long side that the network or the CRF works at, or None if the image can't be reduced."""
    # The median filter must run before any reduction, which would average the noise into its neighbors.
    if options.denoise or options.network_side == "full":
        return None
    if options.network_side != "auto":
        return max(settings.crf_side, options.network_side)
    if model_info.pixel_scale is None:
        return settings.crf_side
    long_side = max(read_stored_size(image, get_image_limits(settings)))
    return max(settings.crf_side, round(model_info.pixel_scale * long_side))
