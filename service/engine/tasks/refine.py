"""Converts an uploaded image and prediction into a task that refines the prediction."""

import math

from crispseg.models.errors import InputTooLargeError, InvalidInputError
from crispseg.models.imaging.limits import ReservePixels
from crispseg.models.inference.jobs import (
    MAX_FEATURE_GUIDE_LABELS,
    Guide,
    PredictionKind,
    RefineJob,
    Size,
    limit_size,
)
from crispseg.service.codecs.images import get_image_limits, read_job_image, read_stored_size
from crispseg.service.codecs.predictions import check_prediction, read_mask, read_scores
from crispseg.service.engine.tasks.base import Task, check_options
from crispseg.service.engine.tasks.output import plan_output
from crispseg.service.options import RefineOptions
from crispseg.service.settings import Settings


def create_refine_task(
    image: bytes, kind: PredictionKind, data: bytes, options: RefineOptions, settings: Settings, reserve: ReservePixels
) -> Task:
    """Decode an image file, and the file `data` of a prediction of type `kind`, into a task.

    `reserve` is called with the pixel count before the image or a mask is decoded. Raises an `InputError` if a file is
    unreadable, if their sizes don't match, or if they or `options` exceed a limit in `settings`.
    """
    check_options(options, settings)
    limits = get_image_limits(settings)
    # The image is decoded last, so that a request that is refused costs little.
    stored_size = read_stored_size(image, limits)
    point_count = count_crf_points(stored_size, options.max_side, settings)
    if kind != "mask" and options.ignore is not None:
        raise InvalidInputError(f"ignore is for masks: in {kind}, give an unknown pixel 1 / classes in every channel")
    crf_overrides = options.get_crf_overrides(stored_size)
    if kind == "mask":
        prediction, label_mapping = read_mask(data, options.ignore, limits, reserve)
    else:
        prediction, label_mapping = read_scores(data, kind)
    check_prediction(prediction, [stored_size, stored_size[::-1]], options.stretch)
    check_label_count(kind, prediction.label_count, point_count, options.guide, settings)
    output = plan_output(image, label_mapping, options, settings)

    pixels, size = read_job_image(image, settings, reserve, options.max_side)
    check_prediction(prediction, [size], options.stretch)
    job = RefineJob(
        pixels,
        size,
        options.iterations,
        confidence=options.output_format.needs_confidence,
        probability_labels=output.probability_labels,
        prediction=prediction,
        guide=options.guide,
        mask_confidence=options.confidence,
        crf_overrides=crf_overrides,
        max_side=options.max_side,
    )
    return Task.from_file(job, image, limits, output)


def count_crf_points(size: Size, max_side: int | None, settings: Settings) -> int:
    """Return the pixels of `size` within `max_side`. Raise `InputTooLargeError` if they exceed `max_refine_pixels`."""
    point_count = math.prod(limit_size(size, max_side))
    if point_count > settings.max_refine_pixels:
        raise InputTooLargeError(
            f"the image to refine has {point_count:,} pixels; the limit is {settings.max_refine_pixels:,}: "
            "reduce it with max_side"
        )
    return point_count


def check_label_count(name: str, label_count: int, point_count: int, guide: Guide, settings: Settings) -> None:
    """Raise an `InputError` if the input called `name` has too many labels, alone or for `point_count` pixels."""
    max_label_count = settings.max_labels if guide == "color" else min(settings.max_labels, MAX_FEATURE_GUIDE_LABELS)
    if label_count > max_label_count:
        raise InvalidInputError(f"{label_count:,} classes are in the {name}; the limit is {max_label_count:,}")
    if point_count * label_count > settings.max_refine_scores:
        raise InputTooLargeError(
            f"{point_count:,} pixels × {label_count} classes exceeds the limit of {settings.max_refine_scores:,}: "
            "reduce the image with max_side"
        )
