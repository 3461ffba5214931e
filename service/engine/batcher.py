"""A queue of jobs that threads run in batches. It depends on neither PyTorch nor HTTP."""

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future
from copy import copy
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from crispseg.models.errors import CrispsegError
from crispseg.models.inference.batching import BatchLimits, Workload, select_batch
from crispseg.service import metrics
from crispseg.service.errors import InferenceError, OverloadedError
from crispseg.service.logging_config import logger

WaitForResults = Callable[[], Sequence[Any]]
# Starts a batch of jobs. It calls its second argument after each step, which raises if the batch is cancelled.
LaunchBatch = Callable[[list[Any], Callable[[], None]], WaitForResults]


class BatchTooLargeError(Exception):
    """Raised by a launch that finds its batch too large for this batcher. A job that raises it alone is forwarded."""


# A batch that raised one of these would raise it again.
_DETERMINISTIC_ERRORS = (CrispsegError, BatchTooLargeError, CancelledError)


@dataclass(eq=False)
class QueuedItem:
    """A job, and the future for its result. The future stays pending while the job runs, so it can be cancelled."""

    job: Any
    workload: Workload
    model: str | None = None  # the name of the model that runs the job
    future: Future[Any] = field(default_factory=Future)
    arrival_time: float = field(default_factory=time.monotonic)

    def complete(self, outcome: Any) -> None:
        """Set the future's result, or its exception if `outcome` is one, unless the future is cancelled."""
        if not self.future.set_running_or_notify_cancel():
            return
        if isinstance(outcome, Exception):
            self.future.set_exception(outcome)
        else:
            self.future.set_result(outcome)


@dataclass(eq=False)
class _RunningBatch:
    items: list[QueuedItem]
    start_time: float = field(default_factory=time.monotonic)
    last_progress_time: float = field(default_factory=time.monotonic)


class Batcher:
    """Each thread takes a batch, launches it and waits for it. With several, the device never waits for the host.

    A job never waits for its batch to fill: a batch holds the jobs that arrived while the previous batches ran.
    """

    def __init__(
        self,
        launch_batch: LaunchBatch,
        translate_error: Callable[[Exception], Exception],
        *,
        limits: BatchLimits,
        max_queue: int,
        max_in_flight_batches: int,
        overflow_batcher: "Batcher | None" = None,
    ) -> None:
        """Start the threads.

        Args:
            launch_batch: Starts a batch, and returns a function that waits for its results. Threads call it at once.
            translate_error: Converts the unexpected exception of a job into the one that its future gets.
            limits: The limits of a batch.
            max_queue: The maximum number of waiting jobs.
            max_in_flight_batches: The number of threads.
            overflow_batcher: Receives each job that raises `BatchTooLargeError` alone.
        """
        self._launch_batch = launch_batch
        self._translate_error = translate_error
        self._limits = limits
        self._max_queue = max_queue
        self._overflow_batcher = overflow_batcher
        self._waiting_items: list[QueuedItem] = []
        self._running_batches: list[_RunningBatch] = []  # oldest first
        lock = threading.RLock()  # guards both lists
        self._queue_condition = threading.Condition(lock)
        self._finish_condition = threading.Condition(lock)
        for _ in range(max_in_flight_batches):
            threading.Thread(target=self._run_batches, daemon=True).start()

    def submit(self, item: QueuedItem) -> None:
        """Queue `item`. If the queue is full, its future gets an `OverloadedError`."""
        with self._queue_condition:
            if len(self._waiting_items) >= self._max_queue:
                item.complete(OverloadedError.from_cause("its queue is full"))
                return
            self._waiting_items.append(item)
            metrics.QUEUE_DEPTH.inc()
            self._queue_condition.notify()
        item.future.add_done_callback(self._drop_if_cancelled)

    def get_stall_seconds(self) -> float:
        """Return the seconds since the oldest unfinished batch last made progress, or 0 if there is no such batch."""
        oldest_batches = self._running_batches[:1]
        return time.monotonic() - oldest_batches[0].last_progress_time if oldest_batches else 0

    def _drop_if_cancelled(self, future: Future[Any]) -> None:
        """Free a cancelled job's arrays at once, since no limit on the requests in flight counts them any longer."""
        if not future.cancelled():
            return
        with self._queue_condition:
            remaining_items = [item for item in self._waiting_items if item.future is not future]
            metrics.DROPPED.inc(len(self._waiting_items) - len(remaining_items))
            self._set_waiting_items(remaining_items)

    def _set_waiting_items(self, items: list[QueuedItem]) -> None:
        metrics.QUEUE_DEPTH.dec(len(self._waiting_items) - len(items))
        self._waiting_items = items

    def _dequeue_batch(self) -> _RunningBatch:
        with self._queue_condition:
            self._queue_condition.wait_for(lambda: self._waiting_items)
            model = self._waiting_items[0].model
            job_type = type(self._waiting_items[0].job)
            candidates = [item for item in self._waiting_items if item.model == model and type(item.job) is job_type]
            items, _ = select_batch(candidates, self._limits)
            selected_items = set(items)
            self._set_waiting_items([item for item in self._waiting_items if item not in selected_items])
            batch = _RunningBatch(items)
            self._running_batches.append(batch)
        return batch

    def _run_batches(self) -> None:
        while True:
            self._run_batch(self._dequeue_batch())

    def _run_batch(self, batch: _RunningBatch) -> None:
        items = batch.items
        outcomes = self._collect_outcomes(batch, items, self._start_batch(batch))
        with self._finish_condition:
            was_oldest = self._running_batches[0] is batch
            self._running_batches.remove(batch)
            if was_oldest and self._running_batches:  # the next one may have been waiting for this one
                self._running_batches[0].last_progress_time = time.monotonic()
            self._finish_condition.notify_all()
        model = items[0].model
        metrics.BATCH_SIZE.labels(model or metrics.NO_MODEL).observe(len(items))
        queue_seconds = metrics.get_stage_histogram("queue", model)
        compute_seconds = metrics.get_stage_histogram("compute", model)
        for item, outcome in zip(items, outcomes, strict=True):
            if isinstance(outcome, BatchTooLargeError) and self._overflow_batcher is not None:
                self._overflow_batcher.submit(item)
                continue
            queue_seconds.observe(batch.start_time - item.arrival_time)
            compute_seconds.observe(time.monotonic() - batch.start_time)
            item.complete(outcome)

    def _start_batch(self, batch: _RunningBatch) -> WaitForResults | None:
        """Launch `batch`. If that fails and may succeed later, return None once the earlier batches have finished."""
        try:
            return self._launch_items(batch, batch.items)
        except _DETERMINISTIC_ERRORS as error:
            return partial(_raise_copy, copy(error))
        except Exception:
            pass  # the handler must end first, because the traceback references the failed attempt's memory
        with self._finish_condition:
            self._finish_condition.wait_for(lambda: self._running_batches[0] is batch)
        return None

    def _launch_items(self, batch: _RunningBatch, items: list[QueuedItem]) -> WaitForResults:
        def report_progress() -> None:
            batch.last_progress_time = time.monotonic()
            if all(item.future.cancelled() for item in items):
                raise CancelledError

        batch.last_progress_time = time.monotonic()
        return self._launch_batch([item.job for item in items], report_progress)

    def _collect_outcomes(
        self, batch: _RunningBatch, items: list[QueuedItem], wait_for_results: WaitForResults | None = None
    ) -> list[Any]:
        """Return a result or an exception for each of `items`. If they fail, retry in halves, down to single jobs."""
        try:
            results = list((wait_for_results or self._launch_items(batch, items))())
            if len(results) != len(items):
                raise RuntimeError(f"a batch of {len(items)} jobs returned {len(results)} results")
            return results
        except CancelledError:
            metrics.DROPPED.inc(len(items))
            return [CancelledError()] * len(items)
        except Exception as error:
            if len(items) == 1:
                return [self._convert_error(error)]
        # Outside the handler, because the traceback references the failed attempt's memory.
        metrics.SPLITS.inc()
        middle = len(items) // 2
        return self._collect_outcomes(batch, items[:middle]) + self._collect_outcomes(batch, items[middle:])

    def _convert_error(self, error: Exception) -> Exception:
        """Return the exception for a job's future. It has no traceback, which would reference the batch's memory."""
        if isinstance(error, _DETERMINISTIC_ERRORS):
            return copy(error)
        try:
            return self._translate_error(error)
        except Exception:
            logger.exception("couldn't translate a job's error")
            return InferenceError("the request failed: see the server's log")


def _raise_copy(error: Exception) -> Sequence[Any]:
    raise copy(error)
