"""Lanes, and the limits on a job's memory and time. The thresholds are lowered so that small images exceed them."""

import threading
import time
from dataclasses import replace
from itertools import count
from queue import SimpleQueue

import numpy as np
import pytest
import torch

from crispseg.models.errors import InputTooLargeError
from crispseg.models.inference import crf
from crispseg.models.inference.batching import BatchLimits
from crispseg.models.inference.errors import NoFinerScaleError
from crispseg.models.inference.jobs import Prediction, RefineJob, ScaleSearch, SegmentJob
from crispseg.models.inference.refiner import Refiner
from crispseg.models.inference.windows import WindowBlender
from crispseg.models.loading import load_model
from crispseg.service.engine import scheduler as scheduler_module
from crispseg.service.engine.scheduler import Scheduler
from crispseg.service.engine.time_limit import SpeedEstimator

from helpers.server import TOY_MODEL, make_scene, wait_until

PIXELS, EXPECTED_MASK = make_scene()
SIZE = EXPECTED_MASK.shape
SEGMENT_JOB = SegmentJob(PIXELS, SIZE, exact_crf=True)
WINDOWED_JOB = replace(SEGMENT_JOB, network_side="full")
REFINE_JOB = RefineJob(PIXELS, SIZE, prediction=Prediction("mask", EXPECTED_MASK, 4))
# Nearly every corner of every pixel is a vertex of its own.
DENSE_LATTICE_JOB = replace(
    REFINE_JOB,
    prediction=Prediction("mask", EXPECTED_MASK, 32),
    crf_overrides={"bilateral_sigma_xy": 0.1, "spatial_sigma_xy": 0.1},
)
SPARSE_LATTICE_JOB = replace(DENSE_LATTICE_JOB, crf_overrides={"bilateral_sigma_xy": 40, "spatial_sigma_xy": 3})
MAX_REGULAR_WORK = 2e7
ENDLESS_ITERATIONS = 10**9
TIMEOUT = 300  # a first call may compile kernels


@pytest.fixture
def create_scheduler(compiled, monkeypatch):
    device = torch.device(compiled)
    monkeypatch.setattr(scheduler_module, "_estimate_reference_work", lambda _: MAX_REGULAR_WORK)
    monkeypatch.setitem(scheduler_module.LARGE_JOB_FACTORS, device.type, 1)

    def create_toy_scheduler(max_job_bytes=10**9, timeout=None):
        segmenter = load_model(TOY_MODEL, device)
        return Scheduler(
            [segmenter],
            Refiner(segmenter.device),
            lambda error: error,
            limits=BatchLimits(4, 10**9),
            max_queue=8,
            max_job_bytes=max_job_bytes,
            timeout=timeout,
        )

    return create_toy_scheduler


class MeanFieldRecorder:
    """Records each call of `run_mean_field`. If `blocks_next_call` is set, that call waits for `released`."""

    def __init__(self, run_mean_field):
        self.run_mean_field = run_mean_field
        self.point_counts = []
        self.blocks_next_call = False
        self.released = threading.Event()

    def __call__(self, lattice_filter, rows, *arguments, **options):
        should_block = self.blocks_next_call
        self.blocks_next_call = False
        self.point_counts.append(len(rows))
        if should_block:
            self.released.wait(TIMEOUT)
        self.run_mean_field(lattice_filter, rows, *arguments, **options)


@pytest.fixture
def mean_field(monkeypatch):
    recorder = MeanFieldRecorder(crf.run_mean_field)
    monkeypatch.setattr(crf, "run_mean_field", recorder)
    yield recorder
    recorder.released.set()


def submit_blocked_job(scheduler, mean_field, job):
    mean_field.blocks_next_call = True
    future = scheduler.submit(job)
    wait_until(lambda: mean_field.point_counts, TIMEOUT)
    return future


def assert_expected_mask(future):
    np.testing.assert_array_equal(future.result(TIMEOUT).labels, EXPECTED_MASK)


@pytest.mark.parametrize(
    "large_job",
    [replace(REFINE_JOB, iterations=200), replace(SEGMENT_JOB, iterations=200), DENSE_LATTICE_JOB, WINDOWED_JOB],
    ids=["refine", "segment", "dense_lattice", "windowed"],
)
def test_scheduler_serves_small_jobs_during_large_job(create_scheduler, mean_field, large_job):
    scheduler = create_scheduler()
    large_future = submit_blocked_job(scheduler, mean_field, large_job)
    assert_expected_mask(scheduler.submit(SEGMENT_JOB))
    assert_expected_mask(scheduler.submit(REFINE_JOB))
    assert not large_future.done()
    mean_field.released.set()
    assert_expected_mask(large_future)


def test_scheduler_launches_large_job_after_previous_one_has_finished(create_scheduler, monkeypatch):
    monkeypatch.setattr(scheduler_module, "get_max_in_flight_batches", lambda _: 3)
    events = []

    def launch_large_job(scheduler, jobs, report_progress):
        events.append("launch")
        return wait_for_results

    def wait_for_results():
        time.sleep(0.1)
        events.append("finish")
        return [None]

    monkeypatch.setattr(Scheduler, "_launch_large_job", launch_large_job)
    scheduler = create_scheduler()
    futures = [scheduler.submit(WINDOWED_JOB) for _ in range(2)]
    futures[1].result(TIMEOUT)
    assert events == ["launch", "finish"] * 2


def test_scheduler_cancellation_stops_job_between_iterations(create_scheduler, mean_field):
    scheduler = create_scheduler()
    endless_future = scheduler.submit(replace(REFINE_JOB, iterations=ENDLESS_ITERATIONS))
    next_future = scheduler.submit(replace(REFINE_JOB, iterations=200))
    wait_until(lambda: mean_field.point_counts, TIMEOUT)
    assert endless_future.cancel()
    assert_expected_mask(next_future)


def test_scheduler_stall_seconds_restart_at_each_iteration(create_scheduler, mean_field):
    scheduler = create_scheduler()
    future = submit_blocked_job(scheduler, mean_field, replace(REFINE_JOB, iterations=ENDLESS_ITERATIONS))
    try:
        wait_until(lambda: scheduler.get_stall_seconds() > 0.2)
        mean_field.released.set()
        wait_until(lambda: scheduler.get_stall_seconds() < 0.2)
        assert not future.done()
    finally:
        future.cancel()


@pytest.mark.parametrize(("job", "advice"), [(REFINE_JOB, "max_side"), (SEGMENT_JOB, "smaller image")])
def test_scheduler_refuses_job_beyond_timeout_before_it_runs(create_scheduler, mean_field, job, advice):
    scheduler = create_scheduler(timeout=TIMEOUT)
    with pytest.raises(InputTooLargeError, match=f"request_timeout.*{advice}.*fewer iterations"):
        scheduler.submit(replace(job, iterations=10**6 * ENDLESS_ITERATIONS)).result(TIMEOUT)
    assert EXPECTED_MASK.size not in mean_field.point_counts
    assert_expected_mask(scheduler.submit(job))


def test_scheduler_accepts_job_after_slow_startup_measurement(create_scheduler):
    scheduler = create_scheduler(timeout=TIMEOUT)
    scheduler._speed._work_per_second = 1
    assert_expected_mask(scheduler.submit(REFINE_JOB))


def test_scheduler_stops_running_job_that_cannot_finish_within_timeout(create_scheduler, monkeypatch):
    monkeypatch.setattr(SpeedEstimator, "estimate_seconds", lambda self, work: 0)
    future = create_scheduler(timeout=TIMEOUT).submit(replace(REFINE_JOB, iterations=ENDLESS_ITERATIONS))
    with pytest.raises(InputTooLargeError, match="request_timeout"):
        future.result(TIMEOUT)


def test_scheduler_refuses_windows_that_cannot_finish_within_timeout(create_scheduler, monkeypatch):
    monkeypatch.setattr(scheduler_module.time, "thread_time", count(step=TIMEOUT / 5).__next__)
    scheduler = create_scheduler(timeout=TIMEOUT)
    scheduler._segmenters[TOY_MODEL].window_batch_size = 1
    with pytest.raises(InputTooLargeError, match=r"request_timeout.*smaller network_side"):
        scheduler.submit(WINDOWED_JOB).result(TIMEOUT)


def test_scheduler_ends_scale_search_after_half_of_timeout(create_scheduler):
    scheduler = create_scheduler(timeout=TIMEOUT)
    search = ScaleSearch(uncertainty=1000, max_side=128, start_time=time.monotonic())
    assert scheduler.submit(replace(SEGMENT_JOB, scale_search=search)).result(TIMEOUT).network_side == 128
    late_search = replace(search, start_time=search.start_time - TIMEOUT / 2)
    with pytest.raises(NoFinerScaleError):
        scheduler.submit(replace(SEGMENT_JOB, scale_search=late_search)).result(TIMEOUT)


def test_scheduler_cancellation_stops_job_between_windows(create_scheduler, mean_field, monkeypatch):
    scheduler = create_scheduler()
    scheduler._segmenters[TOY_MODEL].window_batch_size = 1
    futures = SimpleQueue()
    cancelled_flags = []
    monkeypatch.setattr(WindowBlender, "add_scores", lambda *_: cancelled_flags.append(futures.get().cancel()))
    future = scheduler.submit(WINDOWED_JOB)
    for _ in range(100):
        futures.put(future)
    assert_expected_mask(scheduler.submit(replace(REFINE_JOB, iterations=200)))
    assert cancelled_flags == [True]


def test_scheduler_refuses_windows_beyond_max_job_bytes(create_scheduler):
    with pytest.raises(InputTooLargeError, match=r"max_job_bytes.*smaller network_side"):
        create_scheduler(max_job_bytes=200_000).submit(WINDOWED_JOB).result(TIMEOUT)


def test_scheduler_refuses_job_whose_scores_exceed_max_job_bytes(create_scheduler):
    future = create_scheduler(max_job_bytes=100_000).submit(REFINE_JOB)
    with pytest.raises(InputTooLargeError, match=r"max_job_bytes\) of 100,000 bytes.*max_side"):
        future.result(0)


def test_scheduler_refuses_only_batch_member_whose_lattice_exceeds_max_job_bytes(
    create_scheduler, mean_field, compiled
):
    """The dense and the sparse job have one batch key, and their estimates fit in one batch."""
    label_count = 256
    size = 30, 40
    pixels = np.zeros((*size, 3), np.uint8)
    prediction = Prediction("mask", np.ones(size, np.uint8), label_count)
    sparse_job = RefineJob(pixels, size, 1, prediction=prediction, crf_overrides=SPARSE_LATTICE_JOB.crf_overrides)
    dense_job = replace(sparse_job, crf_overrides=DENSE_LATTICE_JOB.crf_overrides)
    estimated_bytes = Refiner(torch.device(compiled)).get_workload(sparse_job).estimated_bytes
    scheduler = create_scheduler(max_job_bytes=2 * estimated_bytes)
    submit_blocked_job(scheduler, mean_field, sparse_job)
    futures = [scheduler.submit(job) for job in (dense_job, sparse_job)]
    mean_field.released.set()
    with pytest.raises(InputTooLargeError, match="max_job_bytes"):
        futures[0].result(TIMEOUT)
    np.testing.assert_array_equal(futures[1].result(TIMEOUT).labels, prediction.values)
    assert mean_field.point_counts == [prediction.values.size] * 2
