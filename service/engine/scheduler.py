"""Assigns each job to a lane, so that a large job delays no small one, and enforces its limits on memory and time.

A lane is a `Batcher` with its own threads and CUDA streams. The regular lane runs batches of small jobs, and the large
lane runs one job at a time, including every job that runs in windows. A job moves to the large lane if its lattice
turns out to be much larger than estimated.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from copy import copy
from typing import Any

from crispseg.kernels.scores import get_padded_label_count
from crispseg.models.errors import ModelError
from crispseg.models.inference.batching import BatchKey, BatchLimits, get_max_in_flight_batches
from crispseg.models.inference.cost import estimate_vertex_work, estimate_work
from crispseg.models.inference.errors import MemoryLimitError
from crispseg.models.inference.gpu_jpeg import decode_job_images
from crispseg.models.inference.jobs import DEFAULT_CRF_SIDE, REFINE_ITERATIONS, Job, RefineJob, Result, SegmentJob
from crispseg.models.inference.pipeline import BatchObserver, Pipeline
from crispseg.models.inference.refiner import Refiner
from crispseg.models.inference.segmenter import Segmenter
from crispseg.models.inference.streams import DeviceStreams
from crispseg.service.engine.batcher import Batcher, BatchTooLargeError, QueuedItem, WaitForResults
from crispseg.service.engine.time_limit import IterationTimer, SpeedEstimator, WindowTimer, make_time_limit_error
from crispseg.service.errors import UnavailableError, UsageError

# The reference job segments an image of this many pixels with the default crf_side, and at least this many labels.
REFERENCE_RESULT_PIXEL_COUNT = 4096**2
REFERENCE_LABEL_COUNT = 21
# A job is large above this multiple of the reference job's work. On a GPU, that is about as long as a full batch.
LARGE_JOB_FACTORS = {"cpu": 1, "cuda": 16}
# A batch is formed from estimates of its memory, which an ordinary batch may exceed slightly.
BATCH_MEMORY_TOLERANCE = 2
# A search of scales is planned to end within this fraction of the timeout. The rest is for the first pass, for
# encoding, and for the error of the estimates.
SCALE_SEARCH_TIMEOUT_FRACTION = 0.5


class Scheduler:
    """Runs jobs on segmenters and a refiner that share a device."""

    def __init__(
        self,
        segmenters: Sequence[Segmenter],
        refiner: Refiner,
        translate_error: Callable[[Exception], Exception],
        *,
        limits: BatchLimits,
        max_queue: int,
        max_job_bytes: int,
        timeout: float | None,
    ) -> None:
        """Start both lanes and, if there is a `timeout`, measure the device's speed.

        Args:
            segmenters: Run `SegmentJob`s, by name. The first is the default.
            refiner: Runs `RefineJob`s.
            translate_error: Converts the unexpected exception of a job into the one that its future gets.
            limits: The limits of a batch in the regular lane.
            max_queue: The maximum number of waiting jobs in a lane.
            max_job_bytes: The memory limit of a job.
            timeout: The seconds within which a job must be able to finish, or None for no limit.
        """
        device = refiner.device
        self._segmenters = {segmenter.name: segmenter for segmenter in segmenters}
        self._refiner = refiner
        self._translate_error = translate_error
        self._timeout = timeout
        self._max_job_bytes = max_job_bytes
        # No batch may exceed the limit of a job, so that whether a job is refused doesn't depend on its batch.
        self._regular_limits = limits._replace(max_bytes=min(limits.max_bytes, max_job_bytes))
        self._max_regular_bytes = min(BATCH_MEMORY_TOLERANCE * limits.max_bytes, max_job_bytes)
        self._max_regular_work = LARGE_JOB_FACTORS[device.type] * _estimate_reference_work(segmenters)
        self._refiner_streams = segmenters[0].streams if segmenters else refiner.streams
        self._large_streams = DeviceStreams(device)
        self._large_lane = Batcher(
            self._launch_large_job,
            translate_error,
            limits=BatchLimits(1, max_job_bytes),
            max_queue=max_queue,
            max_in_flight_batches=1,  # each job in flight may hold `max_job_bytes`
        )
        self._regular_lane = Batcher(
            self._launch_regular_batch,
            translate_error,
            limits=self._regular_limits,
            max_queue=max_queue,
            max_in_flight_batches=get_max_in_flight_batches(device.type),
            overflow_batcher=self._large_lane,
        )
        self._speed = None if timeout is None else SpeedEstimator(refiner, self._refiner_streams)
        self._benchmark_executor = ThreadPoolExecutor(1)
        self._loading_executor = ThreadPoolExecutor(1)

    def submit(self, job: Job) -> Future[Result]:
        """Queue `job` without blocking, and return a future for its result. Cancelling the future stops the job."""
        pipeline = self._get_pipeline(job)
        model = pipeline.name if isinstance(pipeline, Segmenter) else job.model
        item = QueuedItem(job, pipeline.get_workload(job), model)
        if self._check_duration(item) is None:
            self._enqueue_item(item)
        else:
            self._benchmark_executor.submit(self._recheck_duration, item)
        return item.future

    def get_stall_seconds(self) -> float:
        """Return the longest time for which a lane with unfinished work has made no progress."""
        return max(self._regular_lane.get_stall_seconds(), self._large_lane.get_stall_seconds())

    def _get_pipeline(self, job: Job) -> Pipeline[Any]:
        if isinstance(job, RefineJob):
            return self._refiner
        return self._get_segmenter(job)

    def _get_segmenter(self, job: Job) -> Segmenter:
        name = job.model or next(iter(self._segmenters), None)
        if name not in self._segmenters:
            raise UsageError("the job needs a model that isn't loaded")
        return self._segmenters[name]

    def _is_windowed(self, job: Job) -> bool:
        return isinstance(job, SegmentJob) and self._get_segmenter(job).is_windowed(job)

    def _check_duration(self, item: QueuedItem) -> Exception | None:
        """Return the error for an item whose estimated duration exceeds the timeout, or else None."""
        if self._speed is None or self._timeout is None:
            return None
        seconds = self._speed.estimate_seconds(item.workload.work)
        if seconds <= self._timeout:
            return None
        return make_time_limit_error(seconds, self._timeout, isinstance(item.job, RefineJob))

    def _recheck_duration(self, item: QueuedItem) -> None:
        """Measure the speed again before refusing `item`, since the machine may have been busy the last time."""
        assert self._speed is not None
        try:
            self._speed.refresh()
        except Exception as error:
            item.complete(self._translate_error(error))
            return
        time_limit_error = self._check_duration(item)
        if time_limit_error is None:
            self._enqueue_item(item)
        else:
            item.complete(time_limit_error)

    def _enqueue_after_loading(self, item: QueuedItem) -> None:
        """Load the refiner's network outside the lanes, so that only the jobs that need it wait."""
        if item.future.cancelled():
            return
        try:
            self._refiner.load_network()
        except ModelError as error:
            item.complete(UnavailableError(f"guide=features and propagate need DINOv2: {error}"))
        except Exception as error:
            item.complete(self._translate_error(error))
        else:
            self._enqueue_item(item)

    def _enqueue_item(self, item: QueuedItem) -> None:
        workload = item.workload
        if isinstance(item.job, RefineJob) and not self._refiner.is_ready(item.job):
            self._loading_executor.submit(self._enqueue_after_loading, item)
            return
        # A job in windows checks its own memory, which depends on the scale.
        if isinstance(item.job, SegmentJob) and workload.batch_key.input_shape is None:
            self._large_lane.submit(item)
            return
        if workload.work <= self._max_regular_work and workload.estimated_bytes <= self._regular_limits.max_bytes:
            self._regular_lane.submit(item)
            return
        try:
            self._get_pipeline(item.job).check_memory([item.job], self._max_job_bytes)
        except MemoryLimitError as error:
            item.complete(copy(error))
        else:
            self._large_lane.submit(item)

    def _launch_regular_batch(self, jobs: list[Job], report_progress: Callable[[], None]) -> WaitForResults:
        pipeline = self._get_pipeline(jobs[0])
        max_vertex_work = len(jobs) * self._max_regular_work
        observer = _RegularBatchObserver(report_progress, pipeline.get_batch_key(jobs[0]), max_vertex_work)
        # A segmenter's CUDA graphs run only on its own streams.
        streams = pipeline.streams if isinstance(pipeline, Segmenter) else self._refiner_streams
        with _forward_oversized_batch():
            # Decoding here, outside the streams' lock, overlaps with the launch of another batch.
            decoded_jobs = decode_job_images(jobs, pipeline.device)
            pending_batch = pipeline.launch(decoded_jobs, streams, self._max_regular_bytes, observer)
        return _forward_oversized_batch()(pending_batch.wait)  # which may run an image again, with the exact CRF

    def _launch_large_job(self, jobs: list[Job], report_progress: Callable[[], None]) -> WaitForResults:
        (job,) = jobs
        pipeline = self._get_pipeline(job)
        observer: BatchObserver
        if self._timeout is None or self._speed is None:
            observer = _ProgressObserver(report_progress)
        elif isinstance(job, SegmentJob) and self._is_windowed(job):
            observer = _WindowedJobObserver(report_progress, job, self._speed, self._timeout)
        else:
            timer = IterationTimer(pipeline.get_batch_key(job).iterations)
            observer = _LargeJobObserver(report_progress, timer, self._timeout, isinstance(job, RefineJob))
        return pipeline.launch(jobs, self._large_streams, self._max_job_bytes, observer).wait


@contextmanager
def _forward_oversized_batch() -> Iterator[None]:
    """Convert the regular lane's `MemoryLimitError` into the error that moves a job to the large lane."""
    try:
        yield
    except MemoryLimitError:
        raise BatchTooLargeError from None


def _estimate_reference_work(segmenters: Sequence[Segmenter]) -> float:
    label_count = REFERENCE_LABEL_COUNT
    iterations = REFINE_ITERATIONS
    for segmenter in segmenters:
        label_count = max(label_count, len(segmenter.classes))
        iterations = max(iterations, segmenter.crf.iterations)
    padded_label_count = get_padded_label_count(label_count)
    return estimate_work(DEFAULT_CRF_SIDE**2, REFERENCE_RESULT_PIXEL_COUNT, padded_label_count, iterations)


class _ProgressObserver(BatchObserver):
    """Reports each step to the batcher, which records it as progress and aborts a cancelled batch."""

    def __init__(self, report_progress: Callable[[], None]) -> None:
        self._report_progress = report_progress

    def on_windows(self, finished_count: int, remaining_count: int, crf_work: float) -> None:
        self._report_progress()

    def on_unary(self) -> None:
        self._report_progress()

    def on_lattice(self, vertex_count: int) -> None:
        self._report_progress()

    def on_iteration(self) -> None:
        self._report_progress()


class _RegularBatchObserver(_ProgressObserver):
    """Also aborts a batch whose lattice's vertices exceed `max_vertex_work`."""

    def __init__(self, report_progress: Callable[[], None], batch_key: BatchKey, max_vertex_work: float) -> None:
        super().__init__(report_progress)
        self._batch_key = batch_key
        self._max_vertex_work = max_vertex_work

    def on_lattice(self, vertex_count: int) -> None:
        super().on_lattice(vertex_count)
        vertex_work = estimate_vertex_work(vertex_count, self._batch_key.padded_label_count, self._batch_key.iterations)
        if vertex_work > self._max_vertex_work:
            raise BatchTooLargeError


class _LargeJobObserver(_ProgressObserver):
    """Also aborts a job whose iterations are too slow to finish within the timeout."""

    def __init__(
        self, report_progress: Callable[[], None], timer: IterationTimer, timeout: float, is_refine_job: bool
    ) -> None:
        super().__init__(report_progress)
        self._timer = timer
        self._timeout = timeout
        self._is_refine_job = is_refine_job

    def on_iteration(self) -> None:
        super().on_iteration()
        predicted_seconds = self._timer.record_iteration()
        if predicted_seconds > self._timeout:
            raise make_time_limit_error(predicted_seconds, self._timeout, self._is_refine_job)


class _WindowedJobObserver(_ProgressObserver):
    """Also aborts a scale whose windows and CRF can't finish within the timeout."""

    def __init__(
        self, report_progress: Callable[[], None], job: SegmentJob, speed: SpeedEstimator, timeout: float
    ) -> None:
        super().__init__(report_progress)
        self._speed = speed
        if job.scale_search is None:  # CPU time, so that load never makes a job too large
            self._timer = WindowTimer(time.thread_time, time.thread_time())
            self._timeout = timeout
        else:  # wall-clock time, including the queue, so that a busy server returns a coarser mask and not an error
            self._timer = WindowTimer(time.monotonic, job.scale_search.start_time)
            self._timeout = SCALE_SEARCH_TIMEOUT_FRACTION * timeout

    def on_windows(self, finished_count: int, remaining_count: int, crf_work: float) -> None:
        super().on_windows(finished_count, remaining_count, crf_work)
        seconds = self._timer.record_windows(finished_count, remaining_count) + self._speed.estimate_seconds(crf_work)
        if remaining_count and seconds > self._timeout:
            raise make_time_limit_error(seconds, self._timeout, is_refine_job=False)
