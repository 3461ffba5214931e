import threading
import time
import weakref

import numpy as np
import pytest

from crispseg.models.errors import InputTooLargeError
from crispseg.models.inference.batching import BatchLimits, Workload
from crispseg.service.engine.batcher import Batcher, BatchTooLargeError, QueuedItem
from crispseg.service.errors import InferenceError, OverloadedError

from helpers.server import wait_until

TIMEOUT = 30


def create_batcher(
    launch_batch, translate_error=lambda error: error, max_queue=9, overflow_batcher=None, thread_count=1
):
    return Batcher(
        launch_batch,
        translate_error,
        limits=BatchLimits(max_size=3, max_bytes=10),
        max_queue=max_queue,
        max_in_flight_batches=thread_count,
        overflow_batcher=overflow_batcher,
    )


def submit_job(batcher, job, batch_key="a", estimated_bytes=1):
    item = QueuedItem(job, Workload(batch_key, estimated_bytes, 1))
    batcher.submit(item)
    return item.future


def negate_jobs(jobs, report_progress=None):
    return lambda: [-job for job in jobs]


class BlockedBatcher:
    """A batcher that negates numbers. A first job, 0, blocks it until `get_outcomes` is called."""

    def __init__(self, errors=None, **options):
        """The launch of a batch with a job in `errors` raises that job's exception."""
        self.batches = []
        self.errors = errors or {}
        self.started = threading.Event()
        self.released = threading.Event()
        self.batcher = create_batcher(self.launch_batch, **options)
        self.submit(0)
        assert self.started.wait(TIMEOUT)

    def launch_batch(self, jobs, report_progress):
        self.started.set()
        self.released.wait(TIMEOUT)
        self.batches.append(jobs)
        for job in jobs:
            if job in self.errors:
                raise self.errors[job]
        return negate_jobs(jobs)

    def submit(self, job, **workload):
        return submit_job(self.batcher, job, **workload)

    def get_outcomes(self, futures):
        self.released.set()
        return [future.exception(TIMEOUT) or future.result() for future in futures]


def test_batcher_groups_oldest_jobs_by_batch_key_and_size():
    batcher = BlockedBatcher()
    futures = [batcher.submit(job, batch_key=batch_key) for job, batch_key in enumerate("abaaab", 1)]
    assert batcher.get_outcomes(futures) == [-1, -2, -3, -4, -5, -6]
    assert batcher.batches == [[0], [1, 3, 4], [2, 6], [5]]


def test_batcher_runs_job_above_max_bytes_alone():
    batcher = BlockedBatcher()
    batcher.get_outcomes([batcher.submit(job, estimated_bytes=size) for job, size in enumerate([50, 1, 50, 1], 1)])
    assert batcher.batches == [[0], [1], [2, 4], [3]]


def test_batcher_max_queue_excludes_cancelled_jobs():
    batcher = BlockedBatcher(max_queue=2)
    batcher.submit(1).cancel()
    futures = [batcher.submit(2), batcher.submit(3)]
    with pytest.raises(OverloadedError, match="queue is full"):
        batcher.submit(4).result(0)
    assert batcher.get_outcomes(futures) == [-2, -3]
    assert batcher.batches == [[0], [2, 3]]


def test_batcher_frees_cancelled_job_while_another_runs():
    batcher = BlockedBatcher()
    job = np.zeros(1)
    job_reference = weakref.ref(job)
    future = batcher.submit(job)
    del job
    assert job_reference() is not None
    future.cancel()
    assert job_reference() is None
    assert batcher.get_outcomes([batcher.submit(1)]) == [-1]


def test_batcher_survives_failing_callback_and_error_translation():
    batcher = BlockedBatcher(translate_error=lambda error: 1 / 0)
    batcher.submit(1).cancel()
    futures = [batcher.submit(3), batcher.submit("not a number"), batcher.submit(5)]
    futures[0].add_done_callback(lambda _: 1 / 0)
    first, failed, last = batcher.get_outcomes(futures)
    assert (first, last) == (-3, -5)
    assert isinstance(failed, InferenceError)
    assert batcher.get_outcomes([batcher.submit(6)]) == [-6]


@pytest.mark.parametrize(("error", "launch_count"), [(MemoryError(), 2), (InputTooLargeError("too large"), 1)])
def test_batcher_repeats_launch_only_after_transient_error(error, launch_count):
    batcher = BlockedBatcher({1: error})
    (outcome,) = batcher.get_outcomes([batcher.submit(1)])
    assert type(outcome) is type(error)
    assert batcher.batches.count([1]) == launch_count


def test_batcher_finishes_later_batch_first_but_repeats_launch_after_earlier_one():
    launched_jobs = []
    released = threading.Event()

    def launch_batch(jobs, report_progress):
        launched_jobs.extend(jobs)
        if jobs == [1]:
            return lambda: [released.wait(TIMEOUT)]
        if jobs == [3] and not released.is_set():
            raise MemoryError
        return negate_jobs(jobs)

    batcher = create_batcher(launch_batch, thread_count=2)
    submit_job(batcher, 1)
    wait_until(lambda: batcher.get_stall_seconds() > 0.05)
    assert submit_job(batcher, 2).result(TIMEOUT) == -2
    assert batcher.get_stall_seconds() > 0.05  # a later batch's progress must not hide a hang
    future = submit_job(batcher, 3)
    wait_until(lambda: 3 in launched_jobs)
    time.sleep(0.05)
    released.set()
    assert future.result(TIMEOUT) == -3
    assert launched_jobs == [1, 2, 3, 3]


def test_batcher_forwards_only_oversized_job_to_overflow_batcher():
    overflow_batcher = create_batcher(lambda jobs, _: lambda: [100 * job for job in jobs])
    batcher = BlockedBatcher({2: BatchTooLargeError()}, overflow_batcher=overflow_batcher)
    assert batcher.get_outcomes([batcher.submit(job) for job in (1, 2, 3)]) == [-1, 200, -3]


def test_batcher_cancellation_stops_running_batch():
    started = threading.Event()

    def launch_batch(jobs, report_progress):
        started.set()
        while jobs == ["endless"]:
            report_progress()
            time.sleep(0.001)
        return negate_jobs(jobs)

    batcher = create_batcher(launch_batch)
    future = submit_job(batcher, "endless")
    assert started.wait(TIMEOUT)
    assert future.cancel()
    assert submit_job(batcher, 1).result(TIMEOUT) == -1


def test_batcher_cancellation_of_one_job_does_not_stop_its_batch():
    futures = []

    class CancellingBatcher(BlockedBatcher):
        def launch_batch(self, jobs, report_progress):
            if 1 in jobs:
                futures[0].cancel()
                report_progress()
            return super().launch_batch(jobs, report_progress)

    batcher = CancellingBatcher()
    futures += [batcher.submit(1), batcher.submit(2)]
    assert batcher.get_outcomes(futures[1:]) == [-2]
    assert batcher.batches == [[0], [1, 2]]


def test_batcher_stall_seconds_restart_at_each_progress_report():
    measurements = []

    def launch_batch(jobs, report_progress):
        wait_until(lambda: batcher.get_stall_seconds() > 0.05)
        report_time = time.monotonic()
        report_progress()
        measurements.append((batcher.get_stall_seconds(), time.monotonic() - report_time))
        return negate_jobs(jobs)

    batcher = create_batcher(launch_batch)
    assert submit_job(batcher, 1).result(TIMEOUT) == -1
    [(stall_seconds, seconds_since_report)] = measurements
    assert stall_seconds <= seconds_since_report
    assert batcher.get_stall_seconds() == 0
