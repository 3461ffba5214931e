"""A Numba type for a vector of 8 to 32 numbers, held in SIMD registers.

Numba's own vectorizer skips loops as short as a row of labels, and keeps their sums in memory.

The functions here work only in compiled code. `+`, `-`, `*`, `/`, `<`, `<=` and `==` take two vectors, or a vector
and then a number. A comparison gives a vector of booleans, for `select`.
An `@intrinsic` receives its arguments' Numba types, and returns its signature and a function that emits LLVM IR.
"""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from crispseg.kernels.runtime.numba_internals import emit_data_pointer
from crispseg.kernels.runtime.numba_kernel import jit_inline

# The narrowest part of a vector. Every length is a multiple of it.
LANES_PER_PART = 8
# The float32 lanes of an AVX-512 register. For other CPUs, LLVM splits such a part into several registers.
_MAX_PART_WIDTH = 16

# A tuple with an item for each `LANES_PER_PART` lanes of a vector. The length must be known at compile time, and a
# tuple's length is part of its Numba type.
VectorSpan = tuple[int, ...]

_CACHE_LINE_BYTES = 64
_INT32 = ir.IntType(32)


class Vector(types.Type):
    """The Numba type of `part_count` × `part_width` values of `dtype`.

    Each part is one LLVM vector. Its width must be a power of two, or LLVM moves it lane by lane.
    """

    def __init__(self, dtype: Any, part_count: int, part_width: int) -> None:
        self.dtype = dtype
        self.part_count = part_count
        self.part_width = part_width
        super().__init__(f"Vector({dtype}, {part_count}, {part_width})")

    def with_dtype(self, dtype: Any) -> "Vector":
        """Return the type with the same lanes, of `dtype`."""
        return Vector(dtype, self.part_count, self.part_width)


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector_type: Vector) -> None:
        part_type = ir.VectorType(manager.lookup(vector_type.dtype).get_value_type(), vector_type.part_width)
        super().__init__(manager, vector_type, ir.ArrayType(part_type, vector_type.part_count))


def _get_vector_type(dtype: Any, span: Any) -> Vector:
    """Rows start on multiples of their width, so no part straddles a cache line."""
    lane_count = LANES_PER_PART * len(span)
    part_width = math.gcd(lane_count, _MAX_PART_WIDTH)
    return Vector(dtype, lane_count // part_width, part_width)


def get_vector_span(row_width: int) -> VectorSpan:
    """Return, on the host, the span of the longest vector that divides `row_width`: 8, 24 or a multiple of 16."""
    for span_length in (4, 3, 2, 1):
        lane_count = LANES_PER_PART * span_length
        if row_width == lane_count or (span_length % 2 == 0 and row_width % lane_count == 0):
            return (0,) * span_length
    raise ValueError(f"row_width must be 8, 24 or a multiple of 16, not {row_width}")


@jit_inline
def get_row_width(rows: np.ndarray, span: VectorSpan) -> int:
    """Return `rows.shape[1]`. An odd span covers a whole row, so the compiler can then drop the loops over it."""
    return LANES_PER_PART * len(span) if len(span) % 2 else rows.shape[1]


@jit_inline
def allocate_aligned(length: int, like: np.ndarray) -> np.ndarray:
    """Return `length` zeros with the dtype of `like`, starting on a cache line."""
    array = np.empty(length + _CACHE_LINE_BYTES, like.dtype)
    for index in range(len(array)):
        array[np.uint64(index)] = 0
    start = np.int64(array.ctypes.data) % _CACHE_LINE_BYTES
    start = (_CACHE_LINE_BYTES - start) // array.itemsize
    return array[start : start + length]


def _emit_parts(builder: Any, vector: Any) -> list[Any]:
    return cgutils.unpack_tuple(builder, vector, vector.type.count)


def emit_part_pointers(
    context: Any, builder: Any, array_type: Any, array: Any, offset: Any, vector_type: Vector
) -> list[Any]:
    """Emit a pointer to each part of the vector that starts `offset` elements into the contiguous `array`."""
    element_pointer = builder.gep(emit_data_pointer(context, builder, array_type, array), [offset])
    part_type = context.get_value_type(vector_type).element
    first_part_pointer = builder.bitcast(element_pointer, part_type.as_pointer())
    return [builder.gep(first_part_pointer, [_INT32(index)]) for index in range(vector_type.part_count)]


def emit_load(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """Emit the body of an intrinsic that takes an array and an offset, and returns the vector at that offset."""
    pointers = emit_part_pointers(context, builder, signature.args[0], values[0], values[1], signature.return_type)
    return cgutils.pack_array(builder, [builder.load(pointer, align=4) for pointer in pointers])


def emit_broadcast(builder: Any, scalar: Any, part_width: int) -> Any:
    """Emit a part with `scalar` in each lane."""
    undefined = ir.Constant(ir.VectorType(scalar.type, part_width), ir.Undefined)
    first_lane_set = builder.insert_element(undefined, scalar, _INT32(0))
    zero_indices = ir.Constant(ir.VectorType(_INT32, part_width), None)
    return builder.shuffle_vector(first_lane_set, undefined, zero_indices)


def _emit_llvm_call(builder: Any, name: str, *arguments: Any) -> Any:
    """Emit a call of the intrinsic `llvm.name`, whose arguments and result have one vector type."""
    part_type = arguments[0].type
    bit_count = 32 if isinstance(part_type.element, ir.FloatType) else 64
    function_type = ir.FunctionType(part_type, [part_type] * len(arguments))
    function_name = f"llvm.{name}.v{part_type.count}f{bit_count}"
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, function_name), arguments)


def _emit_shuffle(builder: Any, first: Any, second: Any, lanes: Sequence[int]) -> Any:
    """Emit the given `lanes` of the concatenation of two parts."""
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(_INT32, len(lanes)), list(lanes)))


def _emit_reduction(builder: Any, vector: Any, combine: Callable[[Any, Any], Any]) -> Any:
    """Emit the reduction of all lanes of `vector` by `combine`, in an order that is the same on every CPU."""

    def split(part: Any, width: int) -> list[Any]:
        starts = range(0, part.type.count, width)
        return [_emit_shuffle(builder, part, part, range(start, start + width)) for start in starts]

    result = reduce(combine, [piece for part in _emit_parts(builder, vector) for piece in split(part, LANES_PER_PART)])
    while result.type.count > 1:
        result = combine(*split(result, result.type.count // 2))
    return builder.extract_element(result, _INT32(0))


def _emit_select(builder: Any, comparison: str, first: Any, second: Any) -> Any:
    """Emit `second` in the lanes where `second <comparison> first`, and `first` in the others."""
    return builder.select(builder.fcmp_ordered(comparison, second, first), second, first)


@intrinsic
def load(typing_context: Any, array: Any, offset: Any, span: Any) -> Any:
    """Return the vector that starts `offset` elements into the contiguous `array`."""
    return _get_vector_type(array.dtype, span)(array, types.intp, span), emit_load


@intrinsic
def store(typing_context: Any, array: Any, offset: Any, vector: Any) -> Any:
    """Write `vector` at `offset` elements into the contiguous `array`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        pointers = emit_part_pointers(context, builder, array, values[0], values[1], vector)
        for part, pointer in zip(_emit_parts(builder, values[2]), pointers, strict=True):
            builder.store(part, pointer, align=4)

    return types.void(array, types.intp, vector), emit


@intrinsic
def prefetch(typing_context: Any, array: Any, offset: Any) -> Any:
    """Prefetch the cache line at `offset` elements into `array`. An offset out of bounds is safe."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        pointer = builder.gep(emit_data_pointer(context, builder, array, values[0]), [values[1]])
        function_type = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _INT32, _INT32, _INT32])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        # The constants mean: for reading, with the highest locality, into the data cache.
        builder.call(function, [builder.bitcast(pointer, cgutils.voidptr_t), _INT32(0), _INT32(3), _INT32(1)])

    return types.void(array, types.intp), emit


@intrinsic
def make_vector(typing_context: Any, array: Any, number: Any, span: Any) -> Any:
    """Return a vector of `array`'s dtype with `number` in each lane."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        parts = _emit_operand(context, builder, values[1], array.dtype, signature.return_type)
        return cgutils.pack_array(builder, parts)

    return _get_vector_type(array.dtype, span)(array, array.dtype, span), emit


@intrinsic
def zero_unless(typing_context: Any, vector: Any, condition: Any) -> Any:
    """Return `vector` if `condition` is true, and zeros otherwise, without a branch."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        lane_mask = builder.sext(values[1], ir.IntType(vector.dtype.bitwidth))
        masked_parts = []
        for part in _emit_parts(builder, values[0]):
            mask = emit_broadcast(builder, lane_mask, part.type.count)
            masked_parts.append(builder.bitcast(builder.and_(builder.bitcast(part, mask.type), mask), part.type))
        return cgutils.pack_array(builder, masked_parts)

    return vector(vector, types.boolean), emit


@intrinsic
def reduce_sum(typing_context: Any, vector: Any) -> Any:
    """Return the sum of the lanes of `vector`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _emit_reduction(builder, values[0], builder.fadd)

    return vector.dtype(vector), emit


@intrinsic
def reduce_max(typing_context: Any, vector: Any) -> Any:
    """Return the largest lane of `vector`. If a lane is NaN, the result is any of the lanes."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _emit_reduction(builder, values[0], partial(_emit_select, builder, ">"))

    return vector.dtype(vector), emit


@intrinsic
def find_lane(typing_context: Any, vector: Any, number: Any) -> Any:
    """Return the index of the first lane of `vector` that equals `number`, or 64 if none does."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        int64 = ir.IntType(64)
        match_bits = int64(0)
        for part in reversed(_emit_parts(builder, values[0])):
            is_equal = builder.fcmp_ordered("==", part, emit_broadcast(builder, values[1], part.type.count))
            part_bits = builder.zext(builder.bitcast(is_equal, ir.IntType(part.type.count)), int64)
            match_bits = builder.or_(builder.shl(match_bits, int64(part.type.count)), part_bits)
        return builder.cttz(match_bits, cgutils.false_bit)

    return types.int64(vector, vector.dtype), emit


@intrinsic
def transpose_block(
    typing_context: Any,
    source: Any,
    source_offset: Any,
    source_stride: Any,
    target: Any,
    target_offset: Any,
    target_stride: Any,
) -> Any:
    """Copy 8×8 elements from `source` to `target`, transposed. Offsets and row strides count elements."""
    row_type = Vector(source.dtype, 1, LANES_PER_PART)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        def locate_rows(array_type: Any, array: Any, offset: Any, stride: Any) -> list[Any]:
            offsets = [builder.add(offset, builder.mul(stride, stride.type(row))) for row in range(LANES_PER_PART)]
            return [emit_part_pointers(context, builder, array_type, array, start, row_type)[0] for start in offsets]

        rows = [builder.load(pointer, align=4) for pointer in locate_rows(source, *values[:3])]
        # Each round exchanges one bit of the row index with that bit of the column index.
        for bit in (4, 2, 1):
            low_lanes = [LANES_PER_PART + lane - bit if lane & bit else lane for lane in range(LANES_PER_PART)]
            high_lanes = [lane + bit for lane in low_lanes]
            rows = [
                _emit_shuffle(builder, rows[row & ~bit], rows[row | bit], high_lanes if row & bit else low_lanes)
                for row in range(LANES_PER_PART)
            ]
        for row, pointer in zip(rows, locate_rows(target, *values[3:]), strict=True):
            builder.store(row, pointer, align=4)

    return types.void(source, types.intp, types.intp, target, types.intp, types.intp), emit


# A polynomial for 2^f on [-½, ½], highest power first. Its error is under 2e-7.
_EXP2_COEFFICIENTS = (
    np.polynomial.Chebyshev.interpolate(np.exp2, 5, (-0.5, 0.5)).convert(kind=np.polynomial.Polynomial).coef[::-1]
)
# Below this argument `exp` gives zero, so that no later product is subnormal, which is slow on many CPUs.
_MIN_EXP_ARGUMENT = -50.0
# Adding it to a float32 rounds that to an integer, and leaves the integer plus the exponent's bias in the low bits.
_ROUNDING_CONSTANT = 1.5 * 2**23 + 127


def _emit_exp(builder: Any, x: Any) -> Any:
    """Emit e^x. In float32 that is 2^n · 2^f, where x·log₂e = n + f for an integer n and |f| ≤ ½."""
    if isinstance(x.type.element, ir.DoubleType):
        return _emit_llvm_call(builder, "exp", x)

    def make_constant(number: float) -> Any:
        return ir.Constant(x.type, [float(number)] * x.type.count)

    log2_e = make_constant(math.log2(math.e))
    rounded = _emit_llvm_call(builder, "fmuladd", x, log2_e, make_constant(_ROUNDING_CONSTANT))
    fraction = _emit_llvm_call(builder, "fmuladd", x, log2_e, builder.fsub(make_constant(_ROUNDING_CONSTANT), rounded))
    result = make_constant(_EXP2_COEFFICIENTS[0])
    for coefficient in _EXP2_COEFFICIENTS[1:]:
        result = _emit_llvm_call(builder, "fmuladd", result, fraction, make_constant(coefficient))
    # Shifting the biased n into the exponent field gives the bits of 2^n.
    integer_type = ir.VectorType(_INT32, x.type.count)
    exponent = builder.shl(builder.bitcast(rounded, integer_type), ir.Constant(integer_type, [23] * x.type.count))
    result = builder.fmul(result, builder.bitcast(exponent, x.type))
    return builder.select(builder.fcmp_ordered("<", x, make_constant(_MIN_EXP_ARGUMENT)), make_constant(0), result)


def _define_binary_operation(
    operation: Callable[..., Any], emit_part: Callable[[Any, Any, Any], Any], result_dtype: Any = None
) -> None:
    """Define `operation(vector, vector or number)` by `emit_part(builder, left_part, right_part)`."""

    @type_callable(operation)
    def infer_type(context: Any) -> Any:
        return lambda left, right: left.with_dtype(result_dtype or left.dtype) if isinstance(left, Vector) else None

    @lower_builtin(operation, Vector, Vector)
    @lower_builtin(operation, Vector, types.Number)
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        left_type, right_type = signature.args
        right_parts = _emit_operand(context, builder, values[1], right_type, left_type)
        pairs = zip(_emit_parts(builder, values[0]), right_parts, strict=True)
        return cgutils.pack_array(builder, [emit_part(builder, *pair) for pair in pairs])


def _emit_operand(context: Any, builder: Any, value: Any, value_type: Any, vector_type: Vector) -> list[Any]:
    """Emit the parts of `value`. A number is first broadcast to `vector_type`."""
    if isinstance(value_type, Vector):
        return _emit_parts(builder, value)
    scalar = context.cast(builder, value, value_type, vector_type.dtype)
    return [emit_broadcast(builder, scalar, vector_type.part_width)] * vector_type.part_count


def _emit_arithmetic(name: str, builder: Any, left: Any, right: Any) -> Any:
    """Emit the instruction `name`, or its floating-point form. The kernel's options decide whether it may be fused."""
    return getattr(builder, name if isinstance(left.type.element, ir.IntType) else f"f{name}")(left, right)


def maximum(first: Any, second: Any) -> Any:
    """Return the larger value in each lane, or `first`'s where either is NaN."""


def minimum(first: Any, second: Any) -> Any:
    """Return the smaller value in each lane, or `first`'s where either is NaN."""


_define_binary_operation(operator.add, partial(_emit_arithmetic, "add"))
_define_binary_operation(operator.sub, partial(_emit_arithmetic, "sub"))
_define_binary_operation(operator.mul, partial(_emit_arithmetic, "mul"))
_define_binary_operation(operator.truediv, lambda builder, a, b: builder.fdiv(a, b))
_define_binary_operation(maximum, lambda builder, a, b: _emit_select(builder, ">", a, b))
_define_binary_operation(minimum, lambda builder, a, b: _emit_select(builder, "<", a, b))
_define_binary_operation(operator.lt, lambda builder, a, b: builder.fcmp_ordered("<", a, b), types.boolean)
_define_binary_operation(operator.le, lambda builder, a, b: builder.fcmp_ordered("<=", a, b), types.boolean)
_define_binary_operation(operator.eq, lambda builder, a, b: builder.fcmp_ordered("==", a, b), types.boolean)


@intrinsic
def select(typing_context: Any, condition: Any, vector: Any, other: Any) -> Any:
    """Return `vector` in the lanes where `condition` is true, and the vector or number `other` in the others."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        other_parts = _emit_operand(context, builder, values[2], other, vector)
        triples = zip(_emit_parts(builder, values[0]), _emit_parts(builder, values[1]), other_parts, strict=True)
        return cgutils.pack_array(builder, [builder.select(*triple) for triple in triples])

    return vector(condition, vector, other), emit


def _make_lanewise_function(name: str, emit_part: Callable[[Any, Any], Any]) -> Any:
    """Return an intrinsic that applies `emit_part(builder, part)` to each part of a vector."""

    def infer_type(typing_context: Any, vector: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return cgutils.pack_array(builder, [emit_part(builder, part) for part in _emit_parts(builder, values[0])])

        return vector(vector), emit

    infer_type.__name__ = name
    return intrinsic(infer_type)


# e^x, for lanes x ≤ 0. NaN stays NaN.
exp = _make_lanewise_function("exp", _emit_exp)
ceil = _make_lanewise_function("ceil", lambda builder, part: _emit_llvm_call(builder, "ceil", part))
sqrt = _make_lanewise_function("sqrt", lambda builder, part: _emit_llvm_call(builder, "sqrt", part))


@intrinsic
def to_int64(typing_context: Any, vector: Any) -> Any:
    """Convert a vector of floats that hold integers within int32's range."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        # Through int32, since AVX2 has no direct conversion.
        int32_part = ir.VectorType(_INT32, vector.part_width)
        int64_part = ir.VectorType(ir.IntType(64), vector.part_width)
        parts = [builder.fptosi(part, int32_part) for part in _emit_parts(builder, values[0])]
        return cgutils.pack_array(builder, [builder.sext(part, int64_part) for part in parts])

    return vector.with_dtype(types.int64)(vector), emit
