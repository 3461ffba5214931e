"""Runs Numba kernels on as many threads as PyTorch uses."""

import threading
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from typing import Any

import numba
import torch

from crispseg.kernels.runtime.fork import is_numba_pool_inherited
from crispseg.kernels.runtime.numba_internals import run_on_thread_pool
from crispseg.kernels.runtime.numba_kernel import Kernel, flatten_arguments
from crispseg.kernels.runtime.precompile import is_dry_run, record_missing_variant

_THREAD_SAFE_LAYERS = ("omp", "tbb")
_CHUNKS_PER_THREAD = 4

_pool_lock = threading.Lock()


class ParallelKernel(Kernel):
    """Decorates `kernel(start, stop, *arguments)`, which is then called as `kernel(task_count, *arguments)`.

    The call splits range(task_count) into chunks, and runs them on `torch.get_num_threads()` threads without the GIL.
    Tensors arrive as NumPy arrays. Calls from several threads run concurrently, except under Numba's `workqueue`
    threading layer.
    """

    is_parallel = True

    def __call__(self, task_count: int, *arguments: Any) -> None:
        if is_dry_run():
            signature, _ = flatten_arguments(arguments)
            if self.is_missing_from_cache(signature):
                record_missing_variant((self, signature), partial(self.compile_variant, signature))
            return
        # All threads or one: GNU OpenMP ends the threads that a smaller team leaves out, and must restart them.
        thread_count = min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS)
        if thread_count == 1 or task_count <= 1 or is_numba_pool_inherited():
            entry_point, buffer = self._bind(arguments, task_count, min(task_count, 1))
            entry_point(None, None, None, buffer)
        else:
            entry_point, buffer = self._bind(arguments, task_count, min(task_count, _CHUNKS_PER_THREAD * thread_count))
            with _get_pool_guard():
                run_on_thread_pool(entry_point, buffer, thread_count)
        self._check_status(buffer)


@cache
def _get_pool_guard() -> AbstractContextManager[Any]:
    """Start Numba's thread pool, and return the context manager to hold while using it.

    That is a lock only under `workqueue`, Numba's fallback threading layer, which aborts when two threads enter it.
    """
    torch_thread_count = torch.get_num_threads()
    numba.get_num_threads()  # starts the pool, which resets PyTorch's thread count
    torch.set_num_threads(torch_thread_count)
    return nullcontext() if numba.threading_layer() in _THREAD_SAFE_LAYERS else _pool_lock
