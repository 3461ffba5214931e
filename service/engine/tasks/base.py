"""A job together with what is needed to run it and to encode its result."""

import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np

from crispseg.models.errors import InputTooLargeError, InvalidInputError
from crispseg.models.imaging.alpha import read_alpha
from crispseg.models.imaging.baseline_jpeg import BaselineJpeg, GpuDecodeError, check_scan
from crispseg.models.imaging.georeference import Georeference
from crispseg.models.imaging.limits import ImageLimits
from crispseg.models.inference.errors import NoFinerScaleError
from crispseg.models.inference.jobs import (
    Job,
    Result,
    SegmentJob,
)
from crispseg.models.outputs.label_mapping import LabelMapping
from crispseg.service.codecs.formats import OUTPUT_FORMATS, OutputFormatName
from crispseg.service.codecs.images import decode_image
from crispseg.service.engine.client import CancellationToken, EngineClient
from crispseg.service.engine.tasks.output import OutputPlan
from crispseg.service.errors import UnavailableError
from crispseg.service.options import Options
from crispseg.service.settings import Settings

# A smaller image is checked or decoded within a few milliseconds, so it gets no further threads.
MIN_CONCURRENT_DECODE_PIXELS = 1_000_000


@dataclass(frozen=True)
class Task:
    """A job, with what is needed to encode its result.

    Attributes:
        job: The job for an `EngineClient`.
        label_mapping: Maps the result's labels to the values, names and colors in the output.
        get_pixels: Returns the image, uint8 (h, w, 3), with a long side of at least the given one or its own.
        georeference: The image's, if it has one and the output format needs it.
        needs_image: Whether the output format shows the image, which `run` may then decode while the job runs.
        get_alpha: Returns the image's alpha channel, uint8 (H, W), or None if it has none.
    """

    job: Job
    label_mapping: LabelMapping
    get_pixels: Callable[[int], np.ndarray]
    georeference: Georeference | None = None
    needs_image: bool = False
    get_alpha: Callable[[], np.ndarray | None] = lambda: None

    @classmethod
    def from_file(cls, job: Job, image: bytes, limits: ImageLimits, output: OutputPlan, **fields: Any) -> Self:
        """Return the task of `job`, which was read from the file `image` within `limits`, with any further `fields`."""
        get_pixels = partial(_get_job_pixels, job, image, limits)
        get_alpha = partial(read_alpha, image, limits)
        return cls(job, output.label_mapping, get_pixels, output.georeference, get_alpha=get_alpha, **fields)

    def run(
        self, engine: EngineClient, token: CancellationToken | None = None, deadline: float | None = None
    ) -> Result:
        """Run the job, and run it again if its result calls for finer scales. Raises as `EngineClient.run_job`.

        At the `time.monotonic()` value `deadline`, the second run is cancelled, and the first result is returned.
        """
        try:
            return self._run_with_image(engine, token, deadline)
        except GpuDecodeError:
            job = replace(self.job, pixels=self.get_pixels(max(self.job.size)))
        return replace(self, job=job)._run_with_image(engine, token, deadline)

    def _run_with_image(self, engine: EngineClient, token: CancellationToken | None, deadline: float | None) -> Result:
        """Run both passes. Meanwhile, check a large JPEG's scan, and decode a large image that the output shows."""
        job = self.job
        if math.prod(job.size) < MIN_CONCURRENT_DECODE_PIXELS:
            self.check_image()
            return self._search_scales(engine.run_job(job, token), engine, token, deadline)
        with ThreadPoolExecutor(2) as executor:
            check = executor.submit(self.check_image)
            image = executor.submit(self._decode_full_image, engine, token) if self.needs_image else None
            result = engine.run_job(job, token)
            check.result()
            result = self._search_scales(result, engine, token, deadline)
            return result if image is None else replace(result, image=image.result())

    def check_image(self) -> None:
        """Raise `GpuDecodeError` if the job has a JPEG that the GPU must not be trusted with. See `check_scan`."""
        if isinstance(self.job.pixels, BaselineJpeg):
            check_scan(self.job.pixels)

    def _decode_full_image(self, engine: EngineClient, token: CancellationToken | None) -> np.ndarray:
        if isinstance(self.job.pixels, BaselineJpeg):
            with suppress(GpuDecodeError):
                return engine.decode_jpeg(self.job.pixels, token)
        return self.get_pixels(max(self.job.size))

    def _search_scales(
        self, result: Result, engine: EngineClient, token: CancellationToken | None, deadline: float | None
    ) -> Result:
        """Return the result of the second pass if the first one's, `result`, calls for it and it succeeds."""
        job = self.job
        search = result.scale_search
        if search is None:
            return result
        assert isinstance(job, SegmentJob)
        pixels = job.pixels if job.pixels.shape[:2] == job.size else self.get_pixels(search.max_side)
        search_job = replace(job, pixels=pixels, scale_search=search)
        search_token = CancellationToken()
        with ExitStack() as stack:
            if token is not None:
                stack.enter_context(token.register_callback(search_token.cancel))
            if deadline is not None:
                timer = threading.Timer(deadline - time.monotonic(), search_token.cancel)
                stack.callback(timer.cancel)
                timer.start()
            try:
                return engine.run_job(search_job, search_token)
            except (NoFinerScaleError, InputTooLargeError, GpuDecodeError):
                return result
            except UnavailableError:
                if deadline is None or time.monotonic() < deadline:
                    raise
                return result

    def encode(self, result: Result, format_name: OutputFormatName) -> bytes:
        """Return `result` as a file in the format `format_name`."""
        output_format = OUTPUT_FORMATS[format_name]
        image = result.image
        if image is None and output_format.needs_image:
            image = self.get_pixels(max(self.job.size))
        alpha = self.get_alpha() if output_format.needs_alpha else None
        return output_format.encode(result, self.label_mapping, image, self.georeference, alpha)


def check_options(options: Options, settings: Settings) -> None:
    """Raise `InvalidInputError` if `options` exceed a limit in `settings`."""
    if (options.iterations or 0) > settings.max_iterations:
        raise InvalidInputError(f"iterations is {options.iterations}; the limit is {settings.max_iterations}")


def _get_job_pixels(job: Job, image: bytes, limits: ImageLimits, side: int) -> np.ndarray:
    """Return the pixels of `job` if their long side is at least `side`, or else decode the file `image`."""
    if isinstance(job.pixels, np.ndarray) and max(job.pixels.shape[:2]) >= min(side, max(job.size)):
        return job.pixels
    pixels, _ = decode_image(image, limits, lambda _: None, side)
    return pixels
