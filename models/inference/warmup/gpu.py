"""The warm-up on a GPU: every variant is compiled before the first request, on all of the host's cores."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from crispseg.kernels.runtime.precompile import precompile_kernels
from crispseg.models.cpu_count import get_cpu_count
from crispseg.models.inference.crf import gather_guide_pixels
from crispseg.models.inference.geometry import compute_grids
from crispseg.models.inference.jobs import NOMINAL_SIDE, Job, Prediction, RefineJob, SegmentJob, Size, scale_size
from crispseg.models.inference.preprocess import preprocess_job
from crispseg.models.inference.refiner import Refiner
from crispseg.models.inference.segmenter import Segmenter
from crispseg.models.inference.warmup.common import (
    ADJUSTED_HSV,
    Call,
    list_uint16_label_counts,
    make_synthetic_image,
    run_batch,
)

# An input and an output width for each variant of `downsample`, which has other variants for the narrowest inputs.
DOWNSAMPLE_WIDTHS = ((17, 8), (24, 8), (48, 8), (96, 8), (192, 8), (384, 8), (16, 8), (16, 5), (16, 3), (16, 2))


def warm_up_gpu(segmenter: Segmenter, max_batch_size: int, max_label_count: int, extra_calls: Sequence[Call]) -> None:
    """Implement `warm_up` for the Triton kernels."""
    calls = [*_generate_calls(segmenter, max_batch_size, max_label_count), *extra_calls]
    if segmenter.device.type == "cuda":
        precompile_kernels(calls, get_cpu_count())
    segmenter.capture_graphs(max_batch_size)
    for call in calls:
        call()


def _generate_calls(segmenter: Segmenter, max_batch_size: int, max_label_count: int) -> Iterator[Call]:
    """Yield calls that together launch every variant. Each may run more than once."""
    for segment_jobs in _generate_segment_batches():
        yield partial(run_batch, segmenter, segment_jobs, segmenter.streams)
    refiner = Refiner(segmenter.device)
    for refine_jobs in _generate_refine_batches(max_label_count):
        yield partial(run_batch, refiner, refine_jobs, segmenter.streams)
    yield partial(_downsample_planar_images, segmenter)
    if segmenter.device.type == "cuda":  # fills the allocator's cache, and lets an eager network select its algorithms
        for input_shape in segmenter.network.shapes:
            yield partial(_segment_full_batch, segmenter, scale_size(input_shape, NOMINAL_SIDE), max_batch_size)


def _segment_full_batch(segmenter: Segmenter, size: Size, batch_size: int) -> None:
    list(segmenter.run([SegmentJob(make_synthetic_image(*size), size)] * batch_size))


def _generate_pairs[JobType: Job](job: JobType) -> Iterator[list[JobType]]:
    """Yield `job` with each kind of result. If its size is odd, the second image of a pair has unaligned buffers."""
    confidence_job = replace(job, confidence=True)
    yield [job, job]
    yield [confidence_job, confidence_job]
    yield [job, confidence_job]
    yield [replace(job, probability_labels=(0,))] * 2


def _generate_segment_batches() -> Iterator[list[SegmentJob]]:
    odd_size = 37, 51
    odd_image = make_synthetic_image(*odd_size)
    for exact_crf in (False, True):
        yield from _generate_pairs(SegmentJob(odd_image, odd_size, exact_crf=exact_crf))
    even_size = 48, 64
    yield [
        SegmentJob(make_synthetic_image(*even_size), even_size, denoise=True, hsv=ADJUSTED_HSV),
        SegmentJob(odd_image, odd_size, hsv=ADJUSTED_HSV),
    ]


def _list_label_counts(max_label_count: int) -> list[int]:
    """The kernels vary with the padded label count up to 48, and with its power of two beyond."""
    powers_of_two = [64 << exponent for exponent in range(max_label_count.bit_length())]
    label_counts = {min(count, max_label_count) for count in (8, 16, 24, 32, 48, *powers_of_two)}
    return sorted(label_counts.union(list_uint16_label_counts(max_label_count)))


def _generate_refine_batches(max_label_count: int) -> Iterator[list[RefineJob]]:
    size = 19, 27
    image = make_synthetic_image(*size)
    for label_count in _list_label_counts(max_label_count):
        mask = Prediction("mask", np.zeros(size, np.uint8), label_count)
        logits = Prediction("logits", np.zeros((label_count, *size), np.float32), label_count)
        yield [RefineJob(image, size, iterations=2, prediction=mask)] * 2
        yield from _generate_pairs(RefineJob(image, size, iterations=2, prediction=logits, max_side=20))
    for input_width, output_width in DOWNSAMPLE_WIDTHS:
        size = 3, input_width
        logits = Prediction("logits", np.zeros((2, *size), np.float32), 2)
        yield [RefineJob(make_synthetic_image(*size), size, prediction=logits, max_side=output_width)]


def _downsample_planar_images(segmenter: Segmenter) -> None:
    """Compile `downsample` for corrected images, which are planar where decoded images are channels-last."""
    for input_width, output_width in DOWNSAMPLE_WIDTHS:
        size = 3, input_width
        job = SegmentJob(make_synthetic_image(*size), size, hsv=ADJUSTED_HSV)
        grids = compute_grids(size, size, False, output_width)
        with segmenter.streams.use_main_stream():
            gather_guide_pixels([preprocess_job(job, grids, segmenter.device)])
