"""Compiles, caches and calls Numba kernels. It doesn't import PyTorch, so the HTTP workers can use it."""

import ctypes
import hashlib
import logging
import struct
import threading
from collections.abc import Callable, Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numba
import numpy as np

from crispseg.kernels.runtime import numba_internals
from crispseg.kernels.runtime.compile_notice import log_first_compilation
from crispseg.kernels.runtime.numba_cache import hash_sources, preload_sources, read_cache_file, write_cache_file
from crispseg.kernels.runtime.numba_internals import HAS_FAILED, HEADER_FIELD_COUNT, RESULT, ArgumentType, ArrayType

logger = logging.getLogger(__name__)

Signature = tuple[ArgumentType, ...]

# Decorates a function that kernels call.
jit_inline = numba.njit(inline="always", error_model="numpy")


class _LoadedVariant(NamedTuple):
    entry_point: Callable[..., None]
    buffer_layout: struct.Struct
    buffer_type: Any  # a ctypes array of int64


class Kernel:
    """A function that is compiled for each `Signature` at its first call, and cached on disk.

    Its arguments may be NumPy arrays, CPU tensors, integers, floats, booleans, and tuples of integers. A signature
    holds each array's dtype, axis count and contiguity, and each tuple's length.
    """

    is_parallel: bool

    def __init__(self, function: Callable[..., Any], fused: bool = True) -> None:
        """Wrap `function`. `fused` lets the compiler use fused multiply-adds, which change the rounding."""
        self.__module__ = function.__module__  # for pickle
        self.function = function
        self._fused = fused
        self._variants: dict[Signature, _LoadedVariant] = {}
        self._load_lock = threading.Lock()
        preload_sources(function)

    def __reduce__(self) -> str:
        """Pickle the kernel by name, as a function is."""
        return self.function.__name__

    def is_missing_from_cache(self, signature: Signature) -> bool:
        """Return whether there is a writable disk cache, and it lacks the variant for `signature`."""
        path = self._get_cache_path(signature)
        return path is not None and not path.exists()

    def compile_variant(self, signature: Signature) -> bytes:
        """Return the machine code for `signature`: from the disk cache, or else compiled and saved there."""
        path = self._get_cache_path(signature)
        code = None if path is None else read_cache_file(path)
        if code is None:
            log_first_compilation("CPU")
            symbol = self._get_symbol(signature)
            code = numba_internals.compile_entry_point(self.function, signature, symbol, self.is_parallel, self._fused)
            logger.info(f"compiled {self.function.__name__.lstrip('_')}")
            if path is not None:
                write_cache_file(path, code)
        return code

    @cached_property
    def _cache_directory(self) -> Path | None:
        return numba_internals.get_cache_directory(self.function)

    def _get_cache_path(self, signature: Signature) -> Path | None:
        return self._cache_directory and self._cache_directory / f"{self._get_symbol(signature)}.nbc"

    def _get_symbol(self, signature: Signature) -> str:
        identity = repr((hash_sources(self.function), signature, numba_internals.describe_compiler()))
        return f"{self.function.__name__.lstrip('_')}_{hashlib.sha256(identity.encode()).hexdigest()[:16]}"

    def _bind(self, arguments: Sequence[Any], task_count: int = 0, chunk_count: int = 0) -> tuple[Any, Any]:
        """Return the entry point for `arguments`, and its buffer. The buffer doesn't keep the arrays alive."""
        signature, fields = flatten_arguments(arguments)
        variant = self._variants.get(signature) or self._load_variant(signature, fields)
        buffer = variant.buffer_type()
        variant.buffer_layout.pack_into(buffer, 0, 0, 0, task_count, chunk_count, 0, *fields)
        return variant.entry_point, buffer

    def _load_variant(self, signature: Signature, fields: Sequence[int | float]) -> _LoadedVariant:
        with self._load_lock:
            if signature not in self._variants:
                code = self.compile_variant(signature)
                entry_point = numba_internals.load_entry_point(code, self._get_symbol(signature))
                field_formats = ["q"] * HEADER_FIELD_COUNT + ["d" if type(field) is float else "q" for field in fields]
                layout = struct.Struct("".join(field_formats))
                self._variants[signature] = _LoadedVariant(entry_point, layout, ctypes.c_int64 * len(field_formats))
        return self._variants[signature]

    def _check_status(self, buffer: Any) -> None:
        if buffer[HAS_FAILED]:  # the kernels have no `raise`, so only an allocation can fail
            raise MemoryError(f"the kernel {self.function.__name__} failed to allocate an array")


class SerialKernel(Kernel):
    """Decorates a function that runs on the calling thread, without the GIL. It returns an integer, or None as 0."""

    is_parallel = False

    def __call__(self, *arguments: Any) -> int:
        entry_point, buffer = self._bind(arguments)
        entry_point(None, None, None, buffer)
        self._check_status(buffer)
        return int(buffer[RESULT])


def flatten_arguments(arguments: Sequence[Any]) -> tuple[Signature, list[int | float]]:
    """Return the signature of a kernel's `arguments`, and their fields in the entry point's buffer."""
    signature: list[ArgumentType] = []
    fields: list[int | float] = []
    for argument in arguments:
        if type(argument) is int:  # the most frequent types come first
            signature.append("int")
            fields.append(argument)
        elif isinstance(argument, np.ndarray):
            is_contiguous = argument.flags.c_contiguous
            signature.append(_get_array_type(argument.dtype, argument.ndim, is_contiguous))
            fields += argument.ctypes.data, *argument.shape, *(() if is_contiguous else argument.strides)
        elif hasattr(argument, "data_ptr"):  # a tensor
            if not argument.is_cpu:
                raise ValueError(f"a CPU kernel received a tensor on {argument.device}")
            is_contiguous = argument.is_contiguous()
            signature.append(_get_array_type(argument.dtype, argument.ndim, is_contiguous))
            strides = [] if is_contiguous else [stride * argument.itemsize for stride in argument.stride()]
            fields += argument.data_ptr(), *argument.shape, *strides
        elif isinstance(argument, tuple):
            signature.append(len(argument))
            fields += argument
        elif isinstance(argument, bool | np.bool_):
            signature.append("bool")
            fields.append(int(argument))
        elif isinstance(argument, int | np.integer):
            signature.append("int")
            fields.append(int(argument))
        else:
            signature.append("float")
            fields.append(float(argument))
    return tuple(signature), fields


@cache
def _get_array_type(dtype: object, axis_count: int, is_contiguous: bool) -> ArrayType:
    return ArrayType(str(dtype).removeprefix("torch."), axis_count, is_contiguous)
