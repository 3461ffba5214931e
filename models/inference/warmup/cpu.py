"""The warm-up on the CPU, where a variant takes a second or two to compile, and milliseconds to load."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch

from crispseg.kernels.runtime.background_compile import compile_in_background
from crispseg.kernels.runtime.precompile import list_missing_variants
from crispseg.models.inference.geometry import compute_grids
from crispseg.models.inference.jobs import Prediction, RefineJob, SegmentJob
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

# The rows of common requests: the narrowest, as most images have after pruning, and PASCAL VOC's.
COMMON_LABEL_COUNTS = (8, 21)
# The kernels vary with the length of the vector that divides a row.
RARE_LABEL_COUNTS = (32, 16)


def warm_up_cpu(segmenter: Segmenter, max_label_count: int) -> None:
    """Compile the variants of common requests, and start compiling the others in the background."""
    start_cpu_compilation(_list_rare_calls(max_label_count))
    image = make_synthetic_image(37, 51)
    run_batch(segmenter, [SegmentJob(image, (37, 51))], segmenter.streams)
    for call in _list_common_calls():
        call()


def start_cpu_compilation(rare_calls: Sequence[Call] = ()) -> None:
    """Start compiling the missing CPU kernels of common requests, and then of `rare_calls`, in the background."""
    # The order is reversed, so that this process and the background one start at opposite ends of each list.
    common_variants = list_missing_variants(_list_common_calls())
    all_variants = list_missing_variants([*_list_common_calls(), *rare_calls]) if rare_calls else common_variants
    rare_variants = all_variants[len(common_variants) :]
    compile_in_background(common_variants[::-1] + rare_variants[::-1])


def compile_all_cpu_kernels(segmenter: Segmenter, max_label_count: int) -> None:
    """As `warm_up_cpu`, but return only when every variant has been compiled."""
    warm_up_cpu(segmenter, max_label_count)
    for call in _list_rare_calls(max_label_count):
        call()


def _list_common_calls() -> list[Call]:
    """None of these calls runs the network, so their dry run takes little time."""
    refiner = Refiner(torch.device("cpu"))
    return [partial(_refine_blank_logits, refiner, label_count) for label_count in COMMON_LABEL_COUNTS]


def _list_rare_calls(max_label_count: int) -> list[Call]:
    """Return calls for all the other variants, the least likely first."""
    refiner = Refiner(torch.device("cpu"))
    label_counts = [*list_uint16_label_counts(max_label_count), *RARE_LABEL_COUNTS]
    refine_calls = [partial(_refine_blank_logits, refiner, label_count) for label_count in label_counts]
    downsample_call = partial(_refine_blank_logits, refiner, 8, max_side=20)
    return [partial(_correct_image, refiner.device), *refine_calls, downsample_call]


def _refine_blank_logits(refiner: Refiner, label_count: int, max_side: int | None = None) -> None:
    size = 19, 27
    logits = Prediction("logits", np.zeros((label_count, *size), np.float32), label_count)
    job = RefineJob(make_synthetic_image(*size), size, iterations=1, prediction=logits, max_side=max_side)
    run_batch(refiner, [job], refiner.streams)


def _correct_image(device: torch.device) -> None:
    size = 19, 27
    job = SegmentJob(make_synthetic_image(*size), size, denoise=True, hsv=ADJUSTED_HSV)
    preprocess_job(job, compute_grids(size, size, job.denoise, max(size)), device)
