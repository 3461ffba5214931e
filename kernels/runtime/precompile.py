"""Finds the kernel variants that a list of calls needs, so that they can be compiled concurrently.

Normally a variant is compiled at its first launch, so compilations run one after another. Here the calls first get a
*dry run*, in which every launch is recorded and skipped.
"""

import logging
import threading
import warnings
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

logger = logging.getLogger(__name__)

PROGRESS_INTERVAL_SECONDS = 5

_ALLOCATION_FUNCTIONS = (torch.empty, torch.empty_like, Tensor.new_empty)

# Held to load a Triton kernel, and throughout a concurrent compilation. Triton 3.6 imports every kernel's launcher as
# a C extension of one name, and those share a module object, so a thread can get another thread's launcher.
load_lock = threading.Lock()

# During a dry run, maps each missing variant to the function that compiles it.
_missing_variants: ContextVar[dict[Hashable, Callable[[], object]]] = ContextVar("missing_variants")


class _ZeroInitializedTensors(TorchFunctionMode):
    """Fills new tensors with zeros, so that the output of a skipped kernel is safe to use as an index or a count."""

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        result = function(*arguments, **(options or {}))
        return result.zero_() if function in _ALLOCATION_FUNCTIONS else result


def is_dry_run() -> bool:
    """Return whether this thread's kernel launches are skipped. If so, cache no result and capture no CUDA graph."""
    return _missing_variants.get(None) is not None


def record_missing_variant(key: Hashable, compile_variant: Callable[[], object]) -> None:
    """During a dry run, schedule `compile_variant`, unless a variant with the same `key` is scheduled."""
    _missing_variants.get().setdefault(key, compile_variant)


def precompile_kernels(calls: Iterable[Callable[[], object]], thread_count: int) -> None:
    """Compile every variant of a Triton kernel that `calls` launch, on `thread_count` threads.

    Each call runs once, with its launches skipped and its result discarded. This function raises none of the errors
    of a call or a compilation: they recur when the call runs normally.
    """
    compile_functions = list_missing_variants(calls)
    # Triton changes the global warning filters while it compiles, and concurrent threads restore them out of order.
    with load_lock, warnings.catch_warnings(), ThreadPoolExecutor(thread_count, "compile") as executor:
        futures = [executor.submit(function) for function in compile_functions]
        try:
            while pending_futures := wait(futures, PROGRESS_INTERVAL_SECONDS).not_done:
                finished_count = len(futures) - len(pending_futures)
                logger.info(f"compiling GPU kernels: {finished_count} of {len(futures)}; later starts use the cache")
        finally:
            executor.shutdown(cancel_futures=True)


def list_missing_variants(calls: Iterable[Callable[[], object]]) -> list[Callable[[], object]]:
    """Give `calls` a dry run, and return a function that compiles each missing variant, in the order of first use."""
    variants: dict[Hashable, Callable[[], object]] = {}
    token = _missing_variants.set(variants)
    try:
        for call in calls:
            try:
                with _ZeroInitializedTensors():
                    call()
            except Exception:
                logger.debug("a dry run failed; its remaining kernels are compiled at their launch", exc_info=True)
    finally:
        _missing_variants.reset(token)
    return list(variants.values())
