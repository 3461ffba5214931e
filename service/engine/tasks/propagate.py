"""Converts an uploaded image and scribbles into a task that labels every pixel."""

from dataclasses import dataclass, field, replace

import numpy as np

from crispseg.models.imaging.limits import ReservePixels
from crispseg.models.inference.jobs import RefineJob, Result
from crispseg.service.codecs.images import get_image_limits, read_job_image, read_stored_size
from crispseg.service.codecs.predictions import check_proportions
from crispseg.service.codecs.scribbles import Scribbles, read_scribbles
from crispseg.service.engine.client import CancellationToken, EngineClient
from crispseg.service.engine.tasks.base import Task, check_options
from crispseg.service.engine.tasks.output import plan_output
from crispseg.service.engine.tasks.refine import check_label_count, count_crf_points
from crispseg.service.options import PropagateOptions
from crispseg.service.settings import Settings


@dataclass(frozen=True)
class PropagateTask(Task):
    """A task whose result keeps the labels of `scribbles`, which the job has only at a reduced size."""

    scribbles: Scribbles = field(kw_only=True)

    def run(
        self, engine: EngineClient, token: CancellationToken | None = None, deadline: float | None = None
    ) -> Result:
        result = super().run(engine, token, deadline)
        scribbles = self.scribbles.enlarge(self.job.size)
        labels = _set_pixels(result.labels, scribbles.indices, scribbles.labels)
        confidence = None if result.confidence is None else _set_pixels(result.confidence, scribbles.indices, 255)
        probabilities = result.probabilities
        if probabilities is not None:
            one_hot = np.array(self.job.probability_labels)[:, None] == scribbles.labels
            probabilities = _set_pixels(probabilities, scribbles.indices, one_hot)
        return replace(result, labels=labels, confidence=confidence, probabilities=probabilities)


def _set_pixels(planes: np.ndarray, indices: np.ndarray, values: np.ndarray | int) -> np.ndarray:
    """Return `planes` (..., H, W) with `values` at the flat `indices`. They are modified in place if possible."""
    planes = np.require(planes, requirements=["C_CONTIGUOUS", "WRITEABLE"])
    planes.reshape(*planes.shape[:-2], -1)[..., indices] = values
    return planes


def create_propagate_task(
    image: bytes, data: bytes, options: PropagateOptions, settings: Settings, reserve: ReservePixels
) -> PropagateTask:
    """Decode an image file, and the file `data` of its scribbles, into a task.

    `reserve` is called with the pixel count before each is decoded. Raises an `InputError` if a file is unreadable, if
    their sizes don't match, or if they or `options` exceed a limit in `settings`.
    """
    check_options(options, settings)
    limits = get_image_limits(settings)
    max_side = options.max_side or settings.crf_side
    stored_size = read_stored_size(image, limits)
    point_count = count_crf_points(stored_size, max_side, settings)
    crf_overrides = options.get_crf_overrides(stored_size)
    scribbles, label_mapping = read_scribbles(data, options.ignore, limits, reserve)
    check_proportions("scribbles", scribbles.size, [stored_size, stored_size[::-1]], options.stretch)
    check_label_count("scribbles", scribbles.label_count, point_count, "features", settings)
    output = plan_output(image, label_mapping, options, settings)

    pixels, size = read_job_image(image, settings, reserve, max_side)
    check_proportions("scribbles", scribbles.size, [size], options.stretch)
    job = RefineJob(
        pixels,
        size,
        options.iterations,
        confidence=options.output_format.needs_confidence,
        probability_labels=output.probability_labels,
        crf_overrides=crf_overrides,
        prediction=scribbles.to_prediction(),
        guide="features",
        is_scribbles=True,
        max_side=max_side,
    )
    return PropagateTask.from_file(job, image, limits, output, scribbles=scribbles)
