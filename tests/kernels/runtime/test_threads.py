import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numba
import pytest
import torch

from crispseg.kernels.crf import dense_crf
from crispseg.kernels.median import median3x3_downsample
from crispseg.kernels.runtime import numba_parallel

from helpers.inputs import get_relative_error, make_crf_inputs


def test_dense_crf_concurrent_calls_match_serial_calls(compiled):
    inputs = [make_crf_inputs(compiled, 5, (150 + i, 160)) for i in range(8)]
    expected = [dense_crf(*arguments).cpu() for arguments in inputs]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda arguments: dense_crf(*arguments).cpu(), inputs * 3))
    for result, expected_result in zip(results, expected * 3, strict=True):
        assert get_relative_error(result, expected_result) < 1e-5


@pytest.mark.usefixtures("two_threads")
def test_parallel_kernel_does_not_wait_for_another_threads_call(monkeypatch):
    median3x3_downsample(torch.zeros(4, 4))
    if numba.threading_layer() == "workqueue":
        pytest.skip("needs a thread-safe threading layer")
    barrier = threading.Barrier(2, timeout=60)
    arrival_indices = []
    monkeypatch.setattr(numba_parallel, "run_on_thread_pool", lambda *_: arrival_indices.append(barrier.wait()))
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(median3x3_downsample, torch.zeros(2, 4, 4)))
    assert sorted(arrival_indices) == [0, 1]


def test_parallel_kernel_concurrent_calls_work_under_workqueue():
    script = """
from concurrent.futures import ThreadPoolExecutor
import numba, torch
from crispseg.kernels.median import median3x3_downsample
torch.set_num_threads(2)
image = torch.rand(1000, 1000)
expected = median3x3_downsample(image)
with ThreadPoolExecutor(4) as pool:
    assert all(torch.equal(result, expected) for result in pool.map(median3x3_downsample, [image] * 40))
print(numba.threading_layer())
"""
    environment = os.environ | {"NUMBA_THREADING_LAYER": "workqueue", "NUMBA_NUM_THREADS": "2"}
    assert subprocess.check_output([sys.executable, "-c", script], env=environment, text=True) == "workqueue\n"


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_parallel_kernel_with_fewer_tasks_than_threads_restarts_no_thread():
    script = """
import os, torch
from crispseg.kernels.crf import dense_crf
torch.set_num_threads(16)
for _ in range(2):
    dense_crf(torch.randn(1, 3, 375, 500), torch.zeros(1, 3, 375, 500, dtype=torch.uint8))
    print(sorted(os.listdir("/proc/self/task")))
"""
    environment = os.environ | {"NUMBA_NUM_THREADS": "16"}
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    first_thread_ids, second_thread_ids = output.splitlines()
    assert first_thread_ids == second_thread_ids
