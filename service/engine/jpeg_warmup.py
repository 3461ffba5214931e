"""Starts the GPU's JPEG decoder, and compiles the kernels that its images reach, before the first request."""

import io
from dataclasses import replace

import numpy as np
from PIL import Image

from crispseg.models.imaging.baseline_jpeg import BaselineJpeg
from crispseg.models.inference.jobs import NOMINAL_SIDE, SegmentJob
from crispseg.models.inference.nvjpeg import STATE_COUNT
from crispseg.models.inference.segmenter import Segmenter
from crispseg.models.inference.warmup import ADJUSTED_HSV, make_synthetic_image

_IDENTITY_MATRIX = tuple(np.eye(3).ravel().tolist())


def warm_up_jpeg_decoder(segmenter: Segmenter, max_batch_size: int) -> None:
    """Segment a full batch of JPEGs, and one with each correction. Raises `GpuDecodeError` if they can't be decoded."""
    job = _create_jpeg_job(NOMINAL_SIDE, NOMINAL_SIDE)
    for _ in range(STATE_COUNT):
        segmenter.launch([job] * max_batch_size).wait()
    for side in (128, 131):  # aligned rows select other variants
        job = _create_jpeg_job(side, side)
        assert isinstance(job.pixels, BaselineJpeg)
        converted_job = replace(job, pixels=replace(job.pixels, orientation=6, primaries_matrix=_IDENTITY_MATRIX))
        for corrected_job in (converted_job, replace(job, denoise=True), replace(job, hsv=ADJUSTED_HSV)):
            segmenter.launch([corrected_job]).wait()


def _create_jpeg_job(height: int, width: int) -> SegmentJob:
    file = io.BytesIO()
    Image.fromarray(make_synthetic_image(height, width)).save(file, "JPEG")
    return SegmentJob(BaselineJpeg(file.getvalue(), (height, width, 3)), (height, width))
