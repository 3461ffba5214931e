"""Launches Triton kernels with little work on the host. This is the only module that uses Triton's private API."""

import inspect
import logging
import os
import struct
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from crispseg.kernels.runtime.compile_notice import log_first_compilation
from crispseg.kernels.runtime.kernel_graph import KernelCall
from crispseg.kernels.runtime.launch_recording import Launch, is_recording, run_and_record_launch
from crispseg.kernels.runtime.precompile import is_dry_run, load_lock, record_missing_variant

logger = logging.getLogger(__name__)

BoundLaunch = Callable[[], None]

# A kernel's constant with one of these names also sets Triton's option of that name, in lower case.
OPTION_CONSTANTS = ("NUM_WARPS", "LAUNCH_PDL")

# The `struct` format of each type of scalar parameter.
SCALAR_FORMATS = {tl.int32: "i", tl.int64: "q", tl.float32: "f", tl.float64: "d"}
# Triton appends these pointers to every kernel's parameters. They are null without tensor descriptors or a profiler.
SCRATCH_POINTER_COUNT = 2

# Triton's `always_compile` setting is global, so only one thread at a time may change and restore it.
_recompile_lock = threading.Lock()


class _CompiledVariant(NamedTuple):
    """A kernel compiled for one set of dtypes, alignments and constants, and loaded onto one device."""

    run: Callable[..., None]
    get_current_stream: Callable[[int], int]
    handles: tuple[Any, ...]  # the arguments of `run` between the stream and the kernel's own
    is_only_device: bool
    compiled_kernel: Any  # referenced so that Triton doesn't unload it

    def bind(
        self, device_index: int, program_count: int, scalars: Sequence[Any], addresses: Sequence[int | None]
    ) -> BoundLaunch:
        run, get_current_stream, handles, is_only_device, _ = self
        run_arguments = *handles, *addresses, *scalars

        def launch() -> None:
            if is_only_device or torch.accelerator.current_device_index() == device_index:
                run(program_count, 1, 1, get_current_stream(device_index), *run_arguments)
            else:
                with torch.cuda.device(device_index):
                    run(program_count, 1, 1, get_current_stream(device_index), *run_arguments)

        return launch


class TritonKernel:
    """Decorates a Triton kernel, which is then called as `kernel(program_count, *arguments)`.

    Parameters come in this order: pointers (`tl.tensor`; any but the first may be None), scalars (`tl.int64` and the
    like), then constants (`tl.constexpr`). See OPTION_CONSTANTS for those that set compiler options.

    Scalars are never specialized on, so a new size compiles nothing. That also makes the compiled variant cheap to
    look up, which matters because a small image takes less time on the GPU than Triton's dispatch takes on the host.
    """

    def __init__(self, function: Callable[..., None], **options: Any) -> None:
        """Wrap `function`. `options` are Triton's compiler options, such as `num_stages`."""
        annotations = [parameter.annotation for parameter in inspect.signature(function).parameters.values()]
        self._pointer_count = sum(annotation is tl.tensor for annotation in annotations)
        self._first_constant_index = len(annotations) - sum(annotation is tl.constexpr for annotation in annotations)
        self._scalar_types = annotations[self._pointer_count : self._first_constant_index]
        self._function = function
        self._options = {"enable_fp_fusion": True} | options  # Triton 3.10 turns it off by default
        self._variants: dict[tuple[Any, ...], _CompiledVariant] = {}
        self._precompiled_kernels: dict[tuple[Any, ...], Any] = {}
        self._variants_lock = threading.Lock()
        self.jit = self._create_jit_function()

    def __call__(self, program_count: int, *arguments: Any) -> None:
        self.bind(program_count, *arguments)()

    def bind(self, program_count: int, *arguments: Any) -> BoundLaunch:
        """Return a launch that can be repeated. It holds the tensors' addresses, so keep the tensors alive."""
        if is_dry_run():
            return self._bind_dry_run(program_count, arguments)
        device_index = arguments[0].get_device()
        tensors = arguments[: self._pointer_count]
        scalars = arguments[self._pointer_count :]
        if device_index < 0:  # CPU tensors, under Triton's interpreter
            call = partial(self._bind_interpreted, program_count, scalars)
            return partial(run_and_record_launch, call(tensors), Launch(call, tensors))
        addresses, key = self.get_addresses_and_variant_key(arguments)
        variant = self._variants.get(key) or self._load_variant(key, arguments)
        launch = variant.bind(device_index, program_count, scalars, addresses)
        if not is_recording():
            return launch
        return partial(run_and_record_launch, launch, Launch(self._describe(variant, program_count, scalars), tensors))

    def _describe(self, variant: _CompiledVariant, program_count: int, scalars: Sequence[Any]) -> KernelCall:
        """Return a launch as the driver takes it. Constants, and pointers that are None, aren't parameters there."""
        metadata = variant.compiled_kernel.metadata
        typed_scalars = zip(self._scalar_types, scalars, strict=False)
        parameters = [struct.pack(SCALAR_FORMATS[scalar_type], value) for scalar_type, value in typed_scalars]
        return KernelCall(
            function=variant.compiled_kernel.function,
            program_count=program_count,
            thread_count=32 * metadata.num_warps,
            shared_bytes=metadata.shared,
            is_dependent_launch=metadata.launch_pdl,
            scalars=parameters + [bytes(8)] * SCRATCH_POINTER_COUNT,
            get_current_stream=variant.get_current_stream,
        )

    def _bind_interpreted(self, program_count: int, scalars: Sequence[Any], tensors: Sequence[Any]) -> BoundLaunch:
        arguments = *tensors, *scalars
        return lambda: self.jit[(program_count,)](*arguments, **self.get_options(arguments))

    def get_options(self, arguments: tuple[Any, ...]) -> dict[str, Any]:
        """Return the compiler options for a launch with `arguments`."""
        named_arguments = zip(self.jit.arg_names, arguments, strict=True)
        return self._options | {name.lower(): value for name, value in named_arguments if name in OPTION_CONSTANTS}

    def get_addresses_and_variant_key(self, arguments: tuple[Any, ...]) -> tuple[list[int | None], tuple[Any, ...]]:
        """Return the tensors' addresses, and the device, dtypes, 16-byte alignments and constants as a key."""
        tensors = arguments[: self._pointer_count]
        addresses = [None if tensor is None else tensor.data_ptr() for tensor in tensors]
        return addresses, (
            arguments[0].get_device(),
            *[None if tensor is None else tensor.dtype for tensor in tensors],
            *[not address or not address & 15 for address in addresses],
            *arguments[self._first_constant_index :],
        )

    def _create_jit_function(self) -> Any:
        return triton.jit(self._function, do_not_specialize=range(self._pointer_count, self._first_constant_index))

    def _bind_dry_run(self, program_count: int, arguments: tuple[Any, ...]) -> BoundLaunch:
        """Record the variant, and return a launch that does nothing until the dry run has ended."""
        if arguments[0].is_cuda and torch.cuda.is_current_stream_capturing():
            raise RuntimeError("a CUDA graph that is captured in a dry run would lack its kernels: check is_dry_run()")
        _, key = self.get_addresses_and_variant_key(arguments)
        if key not in self._variants and key not in self._precompiled_kernels:
            record_missing_variant((self, key), partial(self._precompile_variant, key, arguments))
        return lambda: None if is_dry_run() else self(program_count, *arguments)

    def _compile_variant(self, arguments: tuple[Any, ...]) -> Any:
        """Return Triton's compiled kernel, from its disk cache if possible. It isn't loaded onto the device yet."""
        start_time = time.time()
        # A new JIT function each time, since one remembers its compiled kernels, even those that failed to load.
        compiled_kernel = self._create_jit_function().warmup(*arguments, grid=(1,), **self.get_options(arguments))
        if any(os.path.getmtime(path) >= start_time for path in compiled_kernel.metadata_group.values()):
            log_first_compilation("GPU")
        return compiled_kernel

    def _precompile_variant(self, key: tuple[Any, ...], arguments: tuple[Any, ...]) -> None:
        """Do the slow part of `_load_variant`. Unlike that, several threads may run it at once."""
        with torch.cuda.device(arguments[0].device):
            compiled_kernel = self._compile_variant(arguments)
            # This builds the launcher's C code into the disk cache. The object is unusable: see `load_lock`.
            triton.runtime.driver.active.launcher_cls(compiled_kernel.src, compiled_kernel.metadata)
        self._precompiled_kernels[key] = compiled_kernel

    def _load_variant(self, key: tuple[Any, ...], arguments: tuple[Any, ...]) -> _CompiledVariant:
        def compile_and_load() -> _CompiledVariant:
            compiled_kernel = self._precompiled_kernels.pop(key, None)
            if compiled_kernel is None:
                compiled_kernel = self._compile_variant(arguments)
            with load_lock:
                run = compiled_kernel.run  # loads the kernel onto the device
            # The three Nones are the launch metadata and the two hooks that would read it.
            handles = compiled_kernel.function, compiled_kernel.packed_metadata, None, None, None
            get_current_stream = triton.runtime.driver.active.get_current_stream
            return _CompiledVariant(run, get_current_stream, handles, torch.cuda.device_count() == 1, compiled_kernel)

        # A variant must never be replaced: Triton 3.9 would unload it, while launches and graphs hold its handle.
        with self._variants_lock, torch.cuda.device(arguments[0].device):
            if key not in self._variants:
                self._variants[key] = retry_without_cache(compile_and_load)
        return self._variants[key]


def retry_without_cache[Result](compile_kernel: Callable[[], Result]) -> Result:
    """Return `compile_kernel()`. If it fails, call it again, with Triton overwriting its disk cache's entry.

    A corrupt entry fails with one of many exception types. An error with another cause is raised by the second call.
    """
    try:
        return compile_kernel()
    except Exception as error:
        logger.warning("loading a Triton kernel failed (%r); recompiling it without the cache", error)
    with _recompile_lock, triton.knobs.compilation.scope():
        triton.knobs.compilation.always_compile = True
        return compile_kernel()


def ceil_div(dividend: int, divisor: int) -> int:
    """Return `dividend` / `divisor`, rounded up."""
    return -(-dividend // divisor)


def next_power_of_two(count: int) -> int:
    """Return the smallest power of two that is at least `count`."""
    return 1 << (count - 1).bit_length()


@triton.jit
def to_accumulator_dtype(x: tl.tensor) -> tl.tensor:
    """Return `x` in the dtype that sums are kept in: float64 for float64, and float32 otherwise."""
    if x.dtype == tl.float64:
        converted = x
    else:
        converted = x.to(tl.float32)
    return converted
