import subprocess
import sys

import numpy as np
import pytest
import torch

from crispseg.kernels.runtime.numba_kernel import SerialKernel
from crispseg.kernels.runtime.numba_parallel import ParallelKernel


@SerialKernel
def copy_scaled(source, target, factor, is_negated, offsets):
    for y in range(source.shape[0]):
        for x in range(source.shape[1]):
            target[y, x] = source[y, x] * (-factor if is_negated else factor) + offsets[y]
    return source.size


@ParallelKernel
def count_visits(start, stop, visit_counts, scratch_length):
    scratch = np.empty(scratch_length, np.int64)
    for task in range(start, stop):
        scratch[task] = 1
    for task in range(start, stop):
        visit_counts[task] += scratch[task]


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
@pytest.mark.parametrize("columns", [slice(None), slice(1, None, 2)])
def test_serial_kernel_passes_every_argument_type(convert, columns):
    source = np.arange(12, dtype=np.int16).reshape(2, 6)[:, columns]
    target = np.empty(source.shape, np.float32)
    assert copy_scaled(convert(source), convert(target), 0.5, True, (10, -20)) == source.size
    np.testing.assert_array_equal(target, source * -0.5 + [[10], [-20]])


def test_serial_kernel_rejects_tensor_on_another_device():
    with pytest.raises(ValueError, match="tensor on meta"):
        copy_scaled(torch.empty(1, 1, device="meta"), torch.empty(1, 1), 0.5, True, (0,))


def test_serial_kernel_does_not_import_pytorch():
    script = "import sys, crispseg.kernels.runtime.numba_kernel; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.usefixtures("two_threads")
@pytest.mark.parametrize("task_count", [0, 1, 3, 1001])
def test_parallel_kernel_runs_each_task_once(task_count):
    visit_counts = np.zeros(task_count + 1, np.int64)
    count_visits(task_count, visit_counts, task_count)
    assert visit_counts.tolist() == [1] * task_count + [0]


@pytest.mark.usefixtures("two_threads")
def test_parallel_kernel_failed_allocation_raises_memory_error():
    with pytest.raises(MemoryError, match="count_visits"):
        count_visits(8, np.zeros(8, np.int64), 2**58)
