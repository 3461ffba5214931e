"""Runs the stages of inference in order, on batches of jobs."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from crispseg.kernels.crf.mean_field import get_storage_dtype
from crispseg.models.inference.argmax import compute_results
from crispseg.models.inference.batching import (
    DEFAULT_MAX_BATCH_BYTES,
    BatchKey,
    BatchLimits,
    Workload,
    get_default_max_batch_size,
    select_batch,
)
from crispseg.models.inference.cost import estimate_work
from crispseg.models.inference.crf import BatchContext, CrfInput, CrfOutput, TermParams, get_label_dtype, run_exact_crf
from crispseg.models.inference.errors import MemoryLimitError
from crispseg.models.inference.geometry import Grids, compose_mappings
from crispseg.models.inference.jobs import Job, Result
from crispseg.models.inference.observer import NULL_OBSERVER, BatchObserver
from crispseg.models.inference.preprocess import DeviceInput, preprocess_batch
from crispseg.models.inference.streams import DeviceStreams
from crispseg.models.inference.unary import Unary

# For a typical image: the bytes of a point's lattice entries, and its share of all rows of scores.
TYPICAL_LATTICE_BYTES_PER_POINT = 300
TYPICAL_ROWS_PER_POINT = 6


@dataclass
class PendingBatch:
    """A batch that the device may still be computing."""

    get_results: Callable[[], list[Result]]  # may be called once the device has finished
    finished_event: torch.cuda.Event | None
    # Buffers from the side stream or the host, which must not be reused before the batch has finished.
    retained_buffers: list[object]

    def wait(self) -> list[Result]:
        """Block until the batch has finished, and return its results."""
        if self.finished_event is not None:
            self.finished_event.synchronize()
        self.retained_buffers.clear()
        return self.get_results()


class _IndexedWorkload(NamedTuple):
    job_index: int
    workload: Workload


class Pipeline[JobType: Job](ABC):
    """The stages that all jobs share: preprocess, unary, CRF, argmax. A subclass supplies the unary.

    Threads may share a pipeline.
    """

    # What a user can change in a job that is too large.
    size_advice: str

    def __init__(self, device: torch.device, normalization: str) -> None:
        self.device = device
        self.dtype = get_storage_dtype(torch.float16, device, normalization)
        self.streams = DeviceStreams(device)
        # The label compatibility matrix of each term, padded; None for the Potts model.
        self.compatibility_matrices: Tensor | None = None

    @abstractmethod
    def get_batch_key(self, job: JobType) -> BatchKey:
        """Return the key that `job` shares with the jobs that it can be batched with."""

    @abstractmethod
    def get_grids(self, job: JobType) -> Grids:
        """Return the pixel grids of `job`."""

    @abstractmethod
    def _compute_unaries(
        self, jobs: Sequence[JobType], inputs: Sequence[DeviceInput], batch_key: BatchKey, streams: DeviceStreams
    ) -> list[Unary]:
        """Return each job's unary, computed on the main stream of `streams`."""

    @abstractmethod
    def _get_term_params(self, job: JobType, grids: Grids) -> TermParams:
        """Return the job's CRF parameters on its CRF grid."""

    def _make_guide(self, pixels: Tensor) -> Tensor:
        """Return the CRF's guide for uint8 RGB `pixels` (points, 3)."""
        return pixels

    def _count_unary_bytes(self, job: JobType, grids: Grids, row_bytes: int) -> int:
        """Return the bytes of the unary stage that grow with the job."""
        return 0

    def _complete_results(
        self,
        jobs: Sequence[JobType],
        inputs: Sequence[DeviceInput],
        unaries: Sequence[Unary],
        output: CrfOutput,
        context: BatchContext,
    ) -> Callable[[], list[Result]]:
        """Enqueue any further outputs, and return a function that gives the final results after the batch."""
        results = output.results
        return lambda: results

    def estimate_point_bytes(self, batch_key: BatchKey) -> int:
        """Return the CRF's memory for each point of a typical image."""
        row_bytes = batch_key.padded_label_count * self.dtype.itemsize
        return TYPICAL_LATTICE_BYTES_PER_POINT + TYPICAL_ROWS_PER_POINT * row_bytes

    def count_row_bytes(self, batch_key: BatchKey, grids: Grids) -> int:
        """Return the bytes of a job's scores on the CRF's grid, or 0 if they are never stored."""
        if not batch_key.iterations:
            return 0
        return math.prod(grids.crf_size) * batch_key.padded_label_count * self.dtype.itemsize

    def get_workload(self, job: JobType) -> Workload:
        """Return the batch key of `job`, and estimates of its memory and its work."""
        batch_key = self.get_batch_key(job)
        point_count = math.prod(self.get_grids(job).crf_size)
        work = estimate_work(point_count, math.prod(job.size), batch_key.padded_label_count, batch_key.iterations)
        return Workload(batch_key, point_count * self.estimate_point_bytes(batch_key) + count_image_bytes(job), work)

    def run(self, jobs: Iterable[JobType]) -> Iterator[Result]:
        """Yield the result of each job, in order. Only one batch's worth of jobs is read ahead."""
        limits = BatchLimits(get_default_max_batch_size(self.device.type), DEFAULT_MAX_BATCH_BYTES)
        buffered_jobs: list[JobType] = []
        buffered_bytes = 0
        for job in jobs:
            job_bytes = self.get_workload(job).estimated_bytes
            if not limits.allows(len(buffered_jobs) + 1, buffered_bytes + job_bytes):
                yield from self._run_batches(buffered_jobs, limits)
                buffered_jobs = []
                buffered_bytes = 0
            buffered_jobs.append(job)
            buffered_bytes += job_bytes
        yield from self._run_batches(buffered_jobs, limits)

    def _run_batches(self, jobs: Sequence[JobType], limits: BatchLimits) -> list[Result]:
        """Launch one batch for each batch key in `jobs`, and then wait for all of them."""
        waiting = [_IndexedWorkload(index, self.get_workload(job)) for index, job in enumerate(jobs)]
        launched = []
        results: dict[int, Result] = {}
        try:
            while waiting:
                batch, waiting = select_batch(waiting, limits)
                indices = [item.job_index for item in batch]
                launched.append((indices, self.launch([jobs[index] for index in indices])))
        finally:
            for indices, pending_batch in launched:
                results.update(zip(indices, pending_batch.wait(), strict=True))
        return [results[index] for index in range(len(jobs))]

    def check_memory(self, jobs: Sequence[JobType], max_bytes: int) -> int:
        """Return the bytes that a batch of `jobs` takes besides its lattice.

        Raises:
            MemoryLimitError: If they exceed `max_bytes`.
        """
        batch_key = self.get_batch_key(jobs[0])
        row_bytes = batch_key.padded_label_count * self.dtype.itemsize
        buffer_bytes = 0
        for job in jobs:
            grids = self.get_grids(job)
            buffer_bytes += count_image_bytes(job) + self._count_unary_bytes(job, grids, row_bytes)
            buffer_bytes += self.count_row_bytes(batch_key, grids)
        if buffer_bytes > max_bytes:
            raise MemoryLimitError.from_limit(max_bytes, self.size_advice)
        return buffer_bytes

    def launch(
        self,
        jobs: Sequence[JobType],
        streams: DeviceStreams | None = None,
        max_bytes: int | None = None,
        observer: BatchObserver = NULL_OBSERVER,
    ) -> PendingBatch:
        """Start a batch. On the CPU, this also finishes it.

        Args:
            jobs: Jobs with one batch key.
            streams: The streams to run on, by default the pipeline's own. Batches on different streams run
                concurrently.
            max_bytes: The memory limit of the batch, or None for no limit.
            observer: Receives the batch's progress.

        Raises:
            MemoryLimitError: If the batch needs more than `max_bytes`.
        """
        streams = streams or self.streams
        batch_key = self.get_batch_key(jobs[0])
        with streams.use_main_stream():
            buffer_bytes = 0 if max_bytes is None else self.check_memory(jobs, max_bytes)
            context = BatchContext(batch_key, streams, observer, max_bytes, buffer_bytes, self.size_advice)
            inputs, unaries = self._prepare_batch(jobs, context)
            observer.on_unary()
            if batch_key.iterations:
                output = self.run_crf(self._make_crf_inputs(jobs, inputs, unaries), context)
            else:
                job_grids = [device_input.grids for device_input in inputs]
                needs_confidence = [job.confidence for job in jobs]
                probability_labels = [job.probability_labels for job in jobs]
                label_dtype = get_label_dtype(batch_key)
                output = CrfOutput(
                    compute_unary_results(job_grids, unaries, needs_confidence, label_dtype, probability_labels)
                )
            get_results = self._complete_results(jobs, inputs, unaries, output, context)
            finished_event = streams.record_event(blocking=len(jobs) > 1)
            return PendingBatch(get_results, finished_event, [jobs, inputs, output.retained_buffers])

    def run_crf(self, inputs: Sequence[CrfInput], context: BatchContext) -> CrfOutput:
        """Enqueue the CRF stage on the main stream. Raise `MemoryLimitError` if it exceeds the limit in `context`."""
        return run_exact_crf(inputs, context, self.compatibility_matrices, self._make_guide)

    def _prepare_batch(self, jobs: Sequence[JobType], context: BatchContext) -> tuple[list[DeviceInput], list[Unary]]:
        """Enqueue the stages before the CRF."""
        with context.streams.use_side_stream():
            inputs = preprocess_batch(jobs, [self.get_grids(job) for job in jobs], self.device)
        context.streams.join_side_stream()
        return inputs, self._compute_unaries(jobs, inputs, context.batch_key, context.streams)

    def _make_crf_inputs(
        self, jobs: Sequence[JobType], inputs: Sequence[DeviceInput], unaries: Sequence[Unary]
    ) -> list[CrfInput]:
        return [
            CrfInput(job, device_input, unary, self._get_term_params(job, device_input.grids))
            for job, device_input, unary in zip(jobs, inputs, unaries, strict=True)
        ]


def compute_unary_results(
    job_grids: Sequence[Grids],
    unaries: Sequence[Unary],
    needs_confidence: Sequence[bool],
    label_dtype: torch.dtype,
    probability_labels: Sequence[tuple[int, ...]] | None = None,
) -> list[Result]:
    """Return each job's result without the CRF, as `compute_results` does."""
    mappings = [
        compose_mappings(grids.result_to_image, unary.image_to_scores)
        for grids, unary in zip(job_grids, unaries, strict=True)
    ]
    job_scores = [unary.scores for unary in unaries]
    return compute_results(job_scores, mappings, needs_confidence, label_dtype, probability_labels)


def count_image_bytes(job: Job) -> int:
    """Return the bytes of the image and one copy of it, and of the result's labels and probabilities."""
    return 2 * job.pixels.size + 2 * math.prod(job.size) * (1 + len(job.probability_labels))
