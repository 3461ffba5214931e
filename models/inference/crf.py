"""The CRF stage: from a batch's unaries to its results, by exact mean field."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from crispseg.kernels.crf import CrfParams
from crispseg.kernels.crf.mean_field import run_mean_field
from crispseg.kernels.crf.params import make_crf_terms
from crispseg.kernels.downsample import downsample_forward
from crispseg.kernels.lattice.interface import LatticeTooLargeError, MeanFieldFilter, build_topology
from crispseg.kernels.runtime.memory import allocate_tensor
from crispseg.kernels.scores import resample
from crispseg.models.inference.argmax import compute_results
from crispseg.models.inference.batching import BatchKey
from crispseg.models.inference.errors import MemoryLimitError
from crispseg.models.inference.geometry import CACHE_SIZE, compose_mappings
from crispseg.models.inference.jobs import Job, Result
from crispseg.models.inference.observer import BatchObserver
from crispseg.models.inference.preprocess import DeviceInput
from crispseg.models.inference.streams import DeviceStreams
from crispseg.models.inference.unary import Unary


class TermParams(NamedTuple):
    """One job's parameters of the spatial and the bilateral term, on the CRF's grid."""

    sigmas: tuple[tuple[float, ...], tuple[float, ...]]
    weights: tuple[float, float]
    normalization: str


class CrfInput(NamedTuple):
    """One image, or one tile of an image. Its job says which outputs are needed."""

    job: Job
    device_input: DeviceInput
    unary: Unary
    params: TermParams


class BatchContext(NamedTuple):
    """Where a batch runs, and its limits."""

    batch_key: BatchKey
    streams: DeviceStreams
    observer: BatchObserver
    max_bytes: int | None
    buffer_bytes: int  # the part of `max_bytes` that the other stages take
    size_advice: str  # what a user can change in a job that is too large


class CrfOutput(NamedTuple):
    """A batch's results. On a GPU, they are valid only once the main stream has finished."""

    results: list[Result]
    retained_buffers: object = None  # from the side stream; keep them referenced until then
    # Nonzero for each input that exceeded the approximation's capacity. It must be run again with exact mean field.
    overflow_flags: Tensor | None = None

    def list_overflowed_indices(self) -> list[int]:
        """Return the indices of the results that are invalid."""
        flags = [] if self.overflow_flags is None else self.overflow_flags.tolist()[: len(self.results)]
        return [index for index, flag in enumerate(flags) if flag]


@lru_cache(CACHE_SIZE)
def scale_term_params(params: CrfParams, scale: float) -> TermParams:
    """Return `params` for a uint8 RGB image that has been resized by the factor `scale`."""
    spatial_sigmas, bilateral_sigmas = params.scale_sigma_xy(scale).get_sigmas(2, 3, torch.uint8)
    weights = params.spatial_weight, params.bilateral_weight
    return TermParams((tuple(spatial_sigmas), tuple(bilateral_sigmas)), weights, params.normalization)


def get_guide_image(device_input: DeviceInput) -> Tensor:
    """Return the image on the CRF's grid, as uint8 (1, 3, *crf_size)."""
    grids = device_input.grids
    if grids.crf_size == grids.image_size:
        return device_input.image
    return downsample_forward(device_input.image, *grids.crf_size).round_().byte()


def gather_guide_pixels(inputs: Sequence[DeviceInput]) -> Tensor:
    """Return the pixels of all images on the CRF's grids, as uint8 (points of all jobs, 3)."""
    guides = [get_guide_image(device_input).permute(0, 2, 3, 1).reshape(-1, 3) for device_input in inputs]
    return torch.cat(guides) if len(guides) > 1 else guides[0]


def run_exact_crf(
    inputs: Sequence[CrfInput], context: BatchContext, matrices: Tensor | None, make_guide: Callable[[Tensor], Tensor]
) -> CrfOutput:
    """Enqueue exact mean field for a batch. Call it on the main stream.

    Args:
        inputs: The batch. Its images must have been prepared on the side stream, or be complete.
        context: Its streams and limits.
        matrices: The label compatibility matrix of each term, padded; None for the Potts model.
        make_guide: Converts uint8 RGB pixels (points, 3) to the guide.

    Raises:
        MemoryLimitError: If the lattice doesn't fit.
    """
    # The host waits for the lattice's vertex count, while the main stream computes the unary.
    with context.streams.use_side_stream():
        lattice_filter = _build_filter(inputs, context, make_guide)
    rows, job_scores = _resample_unaries(inputs)
    context.streams.join_side_stream()
    iterations = context.batch_key.iterations
    run_mean_field(lattice_filter, rows, iterations, matrices, on_iteration=context.observer.on_iteration)
    results = compute_results(
        job_scores,
        [crf_input.device_input.grids.result_to_crf for crf_input in inputs],
        [crf_input.job.confidence for crf_input in inputs],
        get_label_dtype(context.batch_key),
        [crf_input.job.probability_labels for crf_input in inputs],
    )
    return CrfOutput(results, lattice_filter)


def get_label_dtype(batch_key: BatchKey) -> torch.dtype:
    """Return the dtype of the labels of a batch."""
    return torch.uint16 if batch_key.has_uint16_labels else torch.uint8


@contextmanager
def enforce_memory_limit(context: BatchContext) -> Iterator[int | None]:
    """Yield the bytes that are left for the lattice, and convert its `LatticeTooLargeError` to `MemoryLimitError`."""
    try:
        yield None if context.max_bytes is None else context.max_bytes - context.buffer_bytes
    except LatticeTooLargeError as error:
        raise MemoryLimitError.from_limit(context.buffer_bytes + error.allowed_bytes, context.size_advice) from error


def _build_filter(
    inputs: Sequence[CrfInput], context: BatchContext, make_guide: Callable[[Tensor], Tensor]
) -> MeanFieldFilter:
    device_inputs = [crf_input.device_input for crf_input in inputs]
    sizes = [device_input.grids.crf_size for device_input in device_inputs]
    sigmas, weights, normalizations = zip(*(crf_input.params for crf_input in inputs), strict=True)
    terms = make_crf_terms(sizes, make_guide(gather_guide_pixels(device_inputs)), sigmas, weights, normalizations[0])
    scores = inputs[0].unary.scores
    row_width = scores.shape[2]
    with enforce_memory_limit(context) as max_bytes:
        topology = build_topology(terms, scores.device, scores.dtype, row_width, max_bytes)
    context.observer.on_lattice(topology.vertex_count)
    return topology.create_filter(row_width, scores.dtype)


def _resample_unaries(inputs: Sequence[CrfInput]) -> tuple[Tensor, list[Tensor]]:
    """Return the unaries on the CRF's grids as rows (points of all jobs, padded label count), and each job's view."""
    first_scores = inputs[0].unary.scores
    point_counts = [math.prod(crf_input.device_input.grids.crf_size) for crf_input in inputs]
    rows = allocate_tensor((sum(point_counts), first_scores.shape[2]), first_scores.dtype, first_scores.device)
    job_scores = []
    for (_, device_input, unary, _), job_rows in zip(inputs, rows.split_with_sizes(point_counts), strict=True):
        grids = device_input.grids
        scores = job_rows.view(*grids.crf_size, -1)
        resample(unary.scores, *compose_mappings(grids.crf_to_image, unary.image_to_scores), scores)
        job_scores.append(scores)
    return rows, job_scores
