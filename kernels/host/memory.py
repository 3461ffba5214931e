"""Reads and writes eight bytes at a time, at any alignment. The machine must be little-endian."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from numpy import ndarray

from crispseg.kernels.runtime.numba_internals import emit_data_pointer
from crispseg.kernels.runtime.numba_kernel import jit_inline

# A byte times this fills a word with it.
BYTE_BROADCAST = np.uint64(0x0101010101010101)


def _emit_word_pointer(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    data_pointer = emit_data_pointer(context, builder, signature.args[0], values[0])
    return builder.bitcast(builder.gep(data_pointer, [values[1]]), ir.IntType(64).as_pointer())


@intrinsic
def load_word(typing_context: Any, data: Any, offset: Any) -> Any:
    """Return the uint64 at `offset` in the contiguous uint8 array `data`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(_emit_word_pointer(context, builder, signature, values), align=1)

    return types.uint64(data, types.int64), emit


@intrinsic
def store_word(typing_context: Any, data: Any, offset: Any, word: Any) -> Any:
    """Write the uint64 `word` at `offset` in the contiguous uint8 array `data`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        builder.store(values[2], _emit_word_pointer(context, builder, signature, values), align=1)

    return types.void(data, types.int64, types.uint64), emit


@intrinsic
def _count_trailing_zeros(typing_context: Any, word: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.cttz(values[0], ir.Constant(ir.IntType(1), 0))

    return types.int64(types.uint64), emit


@jit_inline
def find_mismatch(data: ndarray, start: int, stop: int, pattern: np.uint64) -> int:
    """Return the first offset from `start` at which the bytes `data` don't repeat the word `pattern`, or `stop`."""
    offset = start
    while offset + 32 <= stop:
        first_half = load_word(data, offset) ^ pattern | load_word(data, offset + 8) ^ pattern
        second_half = load_word(data, offset + 16) ^ pattern | load_word(data, offset + 24) ^ pattern
        if first_half | second_half:
            break
        offset += 32
    difference = np.uint64(0)
    while offset + 8 <= stop and not difference:
        difference = load_word(data, offset) ^ pattern
        offset += _count_trailing_zeros(difference) >> 3
    while offset < stop and not difference and data[offset] == np.uint8(pattern):
        pattern >>= np.uint64(8)
        offset += 1
    return offset
