"""The only module that uses Numba's private API: its compiler, its code libraries and its thread pool.

`numba.njit` would generate a Python wrapper for each kernel, and a parallel loop around it would optimize the kernel
three more times. Together those take most of the compile time. Here a kernel is compiled once, into a C function, its
*entry point*, which takes all arguments in one buffer of 8-byte fields.
"""

import ctypes
import pickle
from collections.abc import Callable, Iterator
from functools import cache
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import llvmlite
import numba
import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils, compiler
from numba.core.caching import FunctionCache
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.core.runtime import rtsys

# The fields that precede the arguments in the buffer.
HAS_FAILED, RESULT, TASK_COUNT, CHUNK_COUNT, NEXT_CHUNK, HEADER_FIELD_COUNT = range(6)

# The type of function that Numba's thread pool runs. An entry point uses only the last parameter, for the buffer.
EntryPoint = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 4)
_ParallelFor = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 5, ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int)

_INT64 = ir.IntType(64)
_SCALAR_TYPES = {"int": types.int64, "float": types.float64, "bool": types.boolean}

# Numba frees a library's code along with the library.
_loaded_libraries: list[Any] = []


class ArrayType(NamedTuple):
    """An array argument. Its fields are its address, its shape and, unless it is contiguous, its strides in bytes."""

    dtype_name: str
    axis_count: int
    is_contiguous: bool


# An array, a key of `_SCALAR_TYPES`, or the length of a tuple of integers.
ArgumentType = ArrayType | str | int


def describe_compiler() -> str:
    """Return the compiler's version and the CPU's features, on which machine code depends."""
    return repr((numba.__version__, llvmlite.__version__, cpu_target.target_context.codegen().magic_tuple()))


def get_cpu_features() -> frozenset[str]:
    """Return LLVM's names of the instruction set extensions that compiled code may use, such as "avx2"."""
    _, _, features = cpu_target.target_context.codegen().magic_tuple()
    return frozenset(feature[1:] for feature in features.split(",") if feature.startswith("+"))


def get_cache_directory(function: Callable[..., Any]) -> Path | None:
    """Return Numba's cache directory for `function`, or None if it finds no writable one."""
    try:
        return Path(FunctionCache(function).cache_path)
    except RuntimeError:
        return None


@global_compiler_lock
def compile_entry_point(
    function: Callable[..., Any], signature: tuple[ArgumentType, ...], symbol: str, is_parallel: bool, fused: bool
) -> bytes:
    """Compile `function`, and return the machine code for `load_entry_point`.

    Args:
        function: Returns an integer or None.
        signature: The types of the arguments in the buffer.
        symbol: A name for the entry point, which is unique to the other arguments.
        is_parallel: Whether `function` first takes a range of tasks. The entry point then calls it for one chunk after
            another until none is left, and several threads may run it on one buffer.
        fused: Whether the compiler may use fused multiply-adds.
    """
    flags = compiler.Flags()
    # Only contraction, of all fast-math flags: the kernels rely on IEEE 754's NaN and infinity.
    options = {"nopython": True, "error_model": "numpy", "fastmath": {"contract"} if fused else False}
    cpu_target.options.parse_as_flags(flags, options)
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = flags.forceinline = True

    library = cpu_target.target_context.codegen().create_library(symbol)
    library.enable_object_caching()
    # This pass repeats a part of the final optimization, before inlining has removed the unused code.
    library._optimize_functions = lambda module: None
    range_types = (types.int64, types.int64) if is_parallel else ()
    argument_types = (*range_types, *map(_to_numba_type, signature))
    contexts = cpu_target.typing_context, cpu_target.target_context
    compiled = compiler.compile_extra(*contexts, function, argument_types, None, flags, {}, library)
    with compiled.target_context.push_code_library(library):
        library.add_ir_module(_emit_entry_point(compiled, symbol, is_parallel))
    library.get_function(compiled.fndesc.mangled_name).linkage = "internal"  # so that only the inlined copy remains
    library.finalize()
    if library.has_dynamic_globals:
        raise TypeError(f"{function.__name__} can't be cached: it uses a large global array or a function pointer")
    return pickle.dumps(library.serialize_using_object_code())


@global_compiler_lock
def load_entry_point(code: bytes, symbol: str) -> Callable[..., None]:
    """Load the result of `compile_entry_point`, and return an `EntryPoint`, which releases the GIL while it runs."""
    rtsys.initialize(cpu_target.target_context)
    library = cpu_target.target_context.codegen().unserialize_library(pickle.loads(code))
    _loaded_libraries.append(library)
    return EntryPoint(library.get_pointer_to_function(symbol))


def run_on_thread_pool(entry_point: Callable[..., None], buffer: Any, thread_count: int) -> None:
    """Call `entry_point` with `buffer` on `thread_count` threads of Numba's pool, which must have been started."""
    loop_length = ctypes.byref(ctypes.c_size_t(thread_count))
    _get_parallel_for()(entry_point, None, loop_length, None, buffer, 0, 0, thread_count)


@cache
def _get_parallel_for() -> Callable[..., None]:
    return _ParallelFor(binding.address_of_symbol("numba_parallel_for"))


def emit_data_pointer(context: Any, builder: Any, array_type: Any, array: Any) -> Any:
    """Emit the IR for the pointer to the first element of `array`."""
    return context.make_array(array_type)(context, builder, array).data


def _to_numba_type(argument_type: ArgumentType) -> Any:
    if isinstance(argument_type, ArrayType):
        dtype = numba.from_dtype(np.dtype(argument_type.dtype_name))
        return types.Array(dtype, argument_type.axis_count, "C" if argument_type.is_contiguous else "A")
    if isinstance(argument_type, int):
        return types.UniTuple(types.int64, argument_type)
    return _SCALAR_TYPES[argument_type]


def _emit_entry_point(compiled: Any, symbol: str, is_parallel: bool) -> Any:
    """Return an IR module with the entry point of the function `compiled`."""
    context = compiled.target_context
    module = context.create_module(symbol)
    entry_point = ir.Function(module, ir.FunctionType(ir.VoidType(), [_INT64.as_pointer()] * 4), symbol)
    builder = ir.IRBuilder(entry_point.append_basic_block())

    def locate_field(index: int) -> Any:
        return builder.gep(entry_point.args[3], [_INT64(index)])

    fields = (builder.load(locate_field(index)) for index in count(HEADER_FIELD_COUNT))
    argument_types = compiled.signature.args[2:] if is_parallel else compiled.signature.args
    arguments = [_emit_argument(context, builder, argument_type, fields) for argument_type in argument_types]

    def emit_call(*task_range: Any) -> Any:
        function = context.declare_function(module, compiled.fndesc)
        return_type = compiled.signature.return_type
        status, result = context.call_conv.call_function(
            builder, function, return_type, compiled.signature.args, [*task_range, *arguments]
        )
        with builder.if_then(status.is_error, likely=False):
            builder.store(_INT64(1), locate_field(HAS_FAILED))
        return result

    if is_parallel:
        task_count = builder.load(locate_field(TASK_COUNT))
        chunk_count = builder.load(locate_field(CHUNK_COUNT))
        loop_block = builder.append_basic_block()
        builder.branch(loop_block)
        builder.position_at_end(loop_block)
        chunk = builder.atomic_rmw("add", locate_field(NEXT_CHUNK), _INT64(1), "monotonic")
        with builder.if_then(builder.icmp_signed("<", chunk, chunk_count)):
            chunk_bounds = chunk, builder.add(chunk, _INT64(1))
            emit_call(*[builder.udiv(builder.mul(bound, task_count), chunk_count) for bound in chunk_bounds])
            builder.branch(loop_block)
    else:
        result = emit_call()
        if compiled.signature.return_type != types.none:
            result = context.cast(builder, result, compiled.signature.return_type, types.int64)
            builder.store(result, locate_field(RESULT))
    builder.ret_void()
    return module


def _emit_argument(context: Any, builder: Any, argument_type: Any, fields: Iterator[Any]) -> Any:
    """Emit a value of the Numba type `argument_type` from the next `fields`. Arrays get no reference count."""
    if argument_type == types.float64:
        return builder.bitcast(next(fields), ir.DoubleType())
    if isinstance(argument_type, types.UniTuple):
        return cgutils.pack_array(builder, [next(fields) for _ in argument_type], _INT64)
    if not isinstance(argument_type, types.Array):
        return builder.trunc(next(fields), context.get_value_type(argument_type))
    element_type = context.get_data_type(argument_type.dtype)
    element_bytes = context.get_abi_sizeof(element_type)
    data = builder.inttoptr(next(fields), element_type.as_pointer())
    shape = [next(fields) for _ in range(argument_type.ndim)]
    if argument_type.layout == "C":
        strides = [_INT64(element_bytes)] * len(shape)
        for axis in reversed(range(len(shape) - 1)):
            strides[axis] = builder.mul(strides[axis + 1], shape[axis + 1])
    else:
        strides = [next(fields) for _ in shape]
    array = context.make_array(argument_type)(context, builder)
    context.populate_array(array, data=data, shape=shape, strides=strides, itemsize=element_bytes, meminfo=None)
    return array._getvalue()
