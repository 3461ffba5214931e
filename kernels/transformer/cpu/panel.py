"""The CPU's layout of tokens, and the matrix product's micro-kernel on it, for x86 with AVX2 or AVX-512.

A *panel* holds `PANEL_WIDTH` tokens as a contiguous array (features, PANEL_WIDTH). A *row* of it is three SIMD
registers with one token in each lane, so a norm or a softmax needs no operation across lanes, and one product's output
is the next one's input without a transposition.

An `@intrinsic` receives its arguments' Numba types, and returns its signature and a function that emits LLVM IR.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from crispseg.kernels.runtime.numba_internals import emit_data_pointer, get_cpu_features
from crispseg.kernels.runtime.numba_kernel import jit_inline
from crispseg.kernels.runtime.numba_simd import Vector, emit_broadcast, emit_load, emit_part_pointers

_CPU_FEATURES = get_cpu_features()
_HAS_AVX512 = "avx512bw" in _CPU_FEATURES
_HAS_VNNI = ("avx512vnni" if _HAS_AVX512 else "avxvnni") in _CPU_FEATURES
IS_CPU_SUPPORTED = {"avx2", "fma"} <= _CPU_FEATURES

# A tile of the output takes 24 of AVX-512's 32 registers, or 12 of AVX2's 16. The operands take four more.
REGISTER_LANES, TILE_ROWS = (16, 8) if _HAS_AVX512 else (8, 4)
REGISTERS_PER_ROW = 3
PANEL_WIDTH = REGISTERS_PER_ROW * REGISTER_LANES
CACHE_LINE_WORDS = 16
_PREFETCH_WORDS = 512
_PREFETCH_FOR_READING = tuple(map(ir.IntType(32), (0, 3, 1)))

_FLOAT_REGISTER = ir.VectorType(ir.FloatType(), REGISTER_LANES)
_INT32_REGISTER = ir.VectorType(ir.IntType(32), REGISTER_LANES)
_INT16_REGISTER = ir.VectorType(ir.IntType(16), 2 * REGISTER_LANES)
# Adding it to a float32 rounds that to an integer, which the low bits then hold in two's complement.
_ROUNDING_CONSTANT = 1.5 * 2**23


def _get_row_type(dtype: Any, row_count: int = 1) -> Vector:
    return Vector(dtype, row_count * REGISTERS_PER_ROW, REGISTER_LANES)


@intrinsic
def load_row(typing_context: Any, array: Any, offset: Any) -> Any:
    """Return the `PANEL_WIDTH` values that start `offset` elements into the contiguous `array`."""
    return _get_row_type(array.dtype)(array, types.intp), emit_load


@intrinsic
def fill_row(typing_context: Any, number: Any) -> Any:
    """Return a float32 row with `number` in each lane."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return cgutils.pack_array(builder, [emit_broadcast(builder, values[0], REGISTER_LANES)] * REGISTERS_PER_ROW)

    return _get_row_type(types.float32)(types.float32), emit


@intrinsic
def invert_square_root(typing_context: Any, row: Any) -> Any:
    """Return 1 / √x for each lane x of the float32 `row`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        name = f"llvm.sqrt.v{REGISTER_LANES}f32"
        roots = [_emit_call(builder, name, _FLOAT_REGISTER, part) for part in cgutils.unpack_tuple(builder, values[0])]
        return cgutils.pack_array(builder, [builder.fdiv(_FLOAT_REGISTER(1.0), root) for root in roots])

    return row(row), emit


@intrinsic
def round_to_int16_pairs(typing_context: Any, low: Any, high: Any) -> Any:
    """Round two float32 rows to int16, and return an int32 row with `low` and `high` as the halves of each lane."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        def emit_rounding(part: Any) -> Any:
            rounded = builder.fadd(part, _FLOAT_REGISTER(_ROUNDING_CONSTANT), flags=("contract",))
            return builder.bitcast(rounded, _INT32_REGISTER)

        pairs = []
        for low_part, high_part in zip(*(cgutils.unpack_tuple(builder, value) for value in values), strict=True):
            low_bits = builder.and_(emit_rounding(low_part), _INT32_REGISTER(0xFFFF))
            pairs.append(builder.or_(low_bits, builder.shl(emit_rounding(high_part), _INT32_REGISTER(16))))
        return cgutils.pack_array(builder, pairs)

    return _get_row_type(types.int32)(low, high), emit


def _emit_call(builder: Any, name: str, result_type: Any, *arguments: Any) -> Any:
    function_type = ir.FunctionType(result_type, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), arguments)


def _emit_multiply_add(builder: Any, total: Any, left: Any, right: Any) -> Any:
    """Emit `total` + `left` · `right`: a product in float32 lanes, or a dot product of int16 pairs in int32 lanes."""
    if total.type == _FLOAT_REGISTER:
        return builder.fadd(total, builder.fmul(left, right, flags=("contract",)), flags=("contract",))
    if _HAS_VNNI:
        # The saturating form, because LLVM may split the other into the two instructions below.
        return _emit_call(builder, f"llvm.x86.avx512.vpdpwssds.{32 * REGISTER_LANES}", total.type, total, left, right)
    name = "llvm.x86.avx512.pmaddw.d.512" if _HAS_AVX512 else "llvm.x86.avx2.pmadd.wd"
    operands = [builder.bitcast(operand, _INT16_REGISTER) for operand in (left, right)]
    return builder.add(total, _emit_call(builder, name, total.type, *operands))


@intrinsic
def multiply_tile(
    typing_context: Any, output: Any, left: Any, left_strides: Any, right: Any, depth: Any, accumulates: Any
) -> Any:
    """Multiply a matrix (TILE_ROWS, `depth`) by `depth` rows of a panel, and write `TILE_ROWS` float32 rows.

    Args:
        output, left, right: Each is a tuple of a contiguous array and the offset of the operand's first element.
            `left` and `right` both hold float32, or both hold int16 pairs as int32, whose sums must fit in int32.
        left_strides: The two strides of the left matrix, in elements.
        accumulates: Whether the product is added to the output. Only for float32 operands.
    """
    dtype = left[0].dtype

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        output_array, output_offset, left_array, left_offset, row_stride, depth_stride, right_array, right_offset = (
            item for value in values[:4] for item in cgutils.unpack_tuple(builder, value)
        )
        index_type = output_offset.type
        tile_type = _get_row_type(types.float32, TILE_ROWS)
        output_pointers = emit_part_pointers(context, builder, output[0], output_array, output_offset, tile_type)
        left_pointer = builder.gep(emit_data_pointer(context, builder, left[0], left_array), [left_offset])
        is_float = dtype == types.float32
        zeros = (_FLOAT_REGISTER if is_float else _INT32_REGISTER)(None)
        totals = [cgutils.alloca_once_value(builder, zeros) for _ in output_pointers]
        if is_float:
            with builder.if_then(values[5]):
                for total, pointer in zip(totals, output_pointers, strict=True):
                    builder.store(builder.load(pointer, align=4), total)
        with cgutils.for_range(builder, values[4]) as loop:
            row_offset = builder.add(right_offset, builder.mul(loop.index, index_type(PANEL_WIDTH)))
            pointers = emit_part_pointers(context, builder, right[0], right_array, row_offset, _get_row_type(dtype))
            right_parts = [builder.load(pointer, align=4) for pointer in pointers]
            column_pointer = builder.gep(left_pointer, [builder.mul(loop.index, depth_stride)])
            if not is_float:  # weights, which stream from the L3 cache
                address = builder.gep(column_pointer, [index_type(_PREFETCH_WORDS)])
                _emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), address, *_PREFETCH_FOR_READING)
            for row in range(TILE_ROWS):
                scalar = builder.load(builder.gep(column_pointer, [builder.mul(index_type(row), row_stride)]))
                factor = emit_broadcast(builder, scalar, REGISTER_LANES)
                for total, part in zip(totals[row * REGISTERS_PER_ROW :], right_parts, strict=False):
                    builder.store(_emit_multiply_add(builder, builder.load(total), factor, part), total)
        for total, pointer in zip(totals, output_pointers, strict=True):
            result = builder.load(total)
            builder.store(result if is_float else builder.sitofp(result, _FLOAT_REGISTER), pointer, align=4)

    return types.void(output, left, types.UniTuple(types.intp, 2), right, types.intp, types.boolean), emit


@jit_inline
def allocate_rows(row_count: int) -> np.ndarray:
    """Return a flat, uninitialized float32 array of `row_count` rows, which starts on a cache line."""
    buffer = np.empty(row_count * PANEL_WIDTH + CACHE_LINE_WORDS, np.float32)
    return buffer[-np.int64(buffer.ctypes.data) // buffer.itemsize % CACHE_LINE_WORDS :]
