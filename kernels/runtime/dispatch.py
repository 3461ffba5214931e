"""Selects an op's back end by device: its `cpu` module (Numba) or its `cuda` module (Triton)."""

from collections.abc import Callable
from functools import cache
from typing import Literal

import torch

from crispseg.kernels.runtime.fork import register_fork_handlers

register_fork_handlers()  # here, since every op imports this module

BackendName = Literal["cpu", "cuda"]

# Device type -> back end. Tests map "cpu" to "cuda", to run the Triton kernels under Triton's interpreter.
BACKENDS: dict[str, BackendName] = {"cpu": "cpu", "cuda": "cuda"}


def make_backend_getter[Backend](import_backend: Callable[[BackendName], Backend]) -> Callable[[torch.device], Backend]:
    """Return a function that gives an op's back end for a device, and raises `ValueError` if there is none.

    Args:
        import_backend: Imports and returns the op's `cpu` or `cuda` module. It runs on first use, so Numba and Triton
            are imported only when needed. Its return type is the op's `Protocol`, against which mypy checks both
            modules and every call.
    """
    import_once = cache(import_backend)

    def get_backend(device: torch.device) -> Backend:
        name = BACKENDS.get(device.type)
        if name is None:
            raise ValueError(f"crispseg runs on cpu and cuda tensors, not on {device}")
        return import_once(name)

    return get_backend


def uses_triton(device: torch.device) -> bool:
    """Return whether ops on `device` run on the Triton back end."""
    return BACKENDS.get(device.type) == "cuda"


def get_accumulator_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype in which values of `dtype` are summed: float64 for float64, and float32 otherwise."""
    return torch.float64 if dtype == torch.float64 else torch.float32
