"""Vectors of 16 float32s, and arithmetic on pointers, for compiled code.

LLVM keeps such a vector in one register of AVX-512, two of AVX2 or four of NEON.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from engine_worker.torch_engine.compiled.compiling import Floats, compiled

LANES = 16
Vector = Any

_FLOATS = ir.VectorType(ir.FloatType(), LANES)
_WORDS = ir.VectorType(ir.IntType(32), LANES)


class _VectorType(types.Type):
    pass


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: _VectorType) -> None:
        super().__init__(manager, numba_type, _FLOATS)


_VECTOR = _VectorType("vector")


def call_llvm(builder: ir.IRBuilder, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
    function_type = ir.FunctionType(result, [each.type for each in arguments])
    function = cgutils.get_or_insert_function(builder.module, function_type, name)
    return builder.call(function, arguments)


def shuffled(builder: ir.IRBuilder, vector: ir.Value, lanes: list[int]) -> ir.Value:
    return builder.shuffle_vector(vector, vector, ir.VectorType(ir.IntType(32), len(lanes))(lanes))


def repeated(builder: ir.IRBuilder, value: ir.Value, lanes: int = LANES) -> ir.Value:
    empty = ir.VectorType(value.type, 1)(ir.Undefined)
    return shuffled(builder, builder.insert_element(empty, value, ir.IntType(32)(0)), [0] * lanes)


def instruction(signature: Any) -> Callable[[Callable[..., Any]], Any]:
    """Makes a function for compiled code of `emit(builder, *arguments)`, which writes LLVM's IR.

    A number may stand for a vector of it.
    """

    def decorate(emit: Callable[..., Any]) -> Any:
        @intrinsic
        def function(typing_context: Any, *given: types.Type) -> Any:
            def write(context: Any, builder: ir.IRBuilder, _: Any, values: Any) -> ir.Value:
                each_value = cgutils.unpack_tuple(builder, values[0])
                return _emit(context, builder, emit, signature, given, each_value)

            return signature.return_type(types.StarArgTuple.from_types(given)), write

        return function

    return decorate


def _emit(
    context: Any, builder: ir.IRBuilder, emit: Any, signature: Any, given: Any, values: Any
) -> ir.Value:
    arguments = []
    for value, given_type, wanted in zip(values, given, signature.args, strict=True):
        if wanted == _VECTOR != given_type:
            number = context.cast(builder, value, given_type, types.float32)
            arguments.append(repeated(builder, number))
        else:
            arguments.append(context.cast(builder, value, given_type, wanted))
    result = emit(builder, *arguments)
    return context.get_dummy_value() if signature.return_type == types.void else result


def _define_operator(function: Any, emit: Any) -> None:
    @type_callable(function)
    def result_type(_: Any) -> Any:
        return lambda left, right: _VECTOR if _VECTOR in (left, right) else None

    @lower_builtin(function, _VectorType, _VectorType)
    @lower_builtin(function, _VectorType, types.Number)
    @lower_builtin(function, types.Number, _VectorType)
    def write(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        return _emit(context, builder, emit, _VECTOR(_VECTOR, _VECTOR), signature.args, values)


_define_operator(operator.add, ir.IRBuilder.fadd)
_define_operator(operator.sub, ir.IRBuilder.fsub)
_define_operator(operator.mul, ir.IRBuilder.fmul)
_define_operator(operator.truediv, ir.IRBuilder.fdiv)


@type_callable(operator.add)
def _type_of_moved_pointer(_: Any) -> Any:
    return lambda pointer, count: pointer if isinstance(pointer, types.CPointer) else None


@lower_builtin(operator.add, types.CPointer, types.Integer)
def _move_pointer(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
    pointer, count = values
    return builder.gep(pointer, [count])


_POINTER = types.CPointer(types.float32)


@instruction(types.boolean(_POINTER))
def is_given(builder: ir.IRBuilder, pointer: ir.Value) -> ir.Value:
    return cgutils.is_not_null(builder, pointer)


@instruction(_VECTOR(_VECTOR))
def vector_of(builder: ir.IRBuilder, number: ir.Value) -> ir.Value:
    return number


@instruction(_VECTOR(_POINTER))
def load(builder: ir.IRBuilder, source: ir.Value) -> ir.Value:
    return builder.load(builder.bitcast(source, _FLOATS.as_pointer()), align=4)


@instruction(types.void(_POINTER, _VECTOR))
def store(builder: ir.IRBuilder, target: ir.Value, vector: ir.Value) -> None:
    builder.store(vector, builder.bitcast(target, _FLOATS.as_pointer()), align=4)


def _lanes_below(builder: ir.IRBuilder, count: ir.Value) -> ir.Value:
    limit = repeated(builder, builder.trunc(count, ir.IntType(32)))
    return builder.icmp_signed("<", _WORDS(list(range(LANES))), limit)


@instruction(_VECTOR(_POINTER, types.int64))
def load_first(builder: ir.IRBuilder, source: ir.Value, count: ir.Value) -> ir.Value:
    """Reads no more than `count` values. The other lanes are 0."""
    arguments = source, ir.IntType(32)(4), _lanes_below(builder, count), _FLOATS(None)
    return call_llvm(builder, "llvm.masked.load.v16f32.p0", _FLOATS, *arguments)


@instruction(types.void(_POINTER, _VECTOR, types.int64))
def store_first(builder: ir.IRBuilder, target: ir.Value, vector: ir.Value, count: ir.Value) -> None:
    """Writes no more than `count` values."""
    # AVX2's masked store is slow.
    with builder.if_else(builder.icmp_signed(">=", count, count.type(LANES))) as (whole, part):
        with whole:
            builder.store(vector, builder.bitcast(target, _FLOATS.as_pointer()), align=4)
        with part:
            arguments = vector, target, ir.IntType(32)(4), _lanes_below(builder, count)
            call_llvm(builder, "llvm.masked.store.v16f32.p0", ir.VoidType(), *arguments)


def emit_prefetch(builder: ir.IRBuilder, address: ir.Value) -> None:
    """Any address will do."""
    to_read, into_every_cache, as_data = map(ir.IntType(32), (0, 3, 1))
    arguments = builder.bitcast(address, cgutils.voidptr_t), to_read, into_every_cache, as_data
    call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), *arguments)


prefetch = instruction(types.void(_POINTER))(emit_prefetch)


@instruction(_VECTOR(_VECTOR, types.int64, types.int64, _VECTOR))
def keep_lanes(
    builder: ir.IRBuilder, vector: ir.Value, first: ir.Value, end: ir.Value, others: ir.Value
) -> ir.Value:
    is_kept = builder.and_(builder.not_(_lanes_below(builder, first)), _lanes_below(builder, end))
    return builder.select(is_kept, vector, others)


@instruction(_VECTOR(_VECTOR, _VECTOR, _VECTOR))
def multiply_add(builder: ir.IRBuilder, *vectors: ir.Value) -> ir.Value:
    """Rounded once."""
    return call_llvm(builder, "llvm.fma.v16f32", _FLOATS, *vectors)


@instruction(_VECTOR(_VECTOR, _VECTOR, _VECTOR, _VECTOR))
def if_less(
    builder: ir.IRBuilder, left: ir.Value, right: ir.Value, then: ir.Value, otherwise: ir.Value
) -> ir.Value:
    return builder.select(builder.fcmp_ordered("<", left, right), then, otherwise)


def _emit_larger(builder: ir.IRBuilder, left: ir.Value, right: ir.Value) -> ir.Value:
    return builder.select(builder.fcmp_ordered("<", left, right), right, left)


larger = instruction(_VECTOR(_VECTOR, _VECTOR))(_emit_larger)


def _fold(builder: ir.IRBuilder, vector: ir.Value, combine: Any) -> ir.Value:
    for distance in (8, 4, 2, 1):
        partners = shuffled(builder, vector, [lane ^ distance for lane in range(LANES)])
        vector = combine(builder, vector, partners)
    return builder.extract_element(vector, ir.IntType(32)(0))


@instruction(types.float32(_VECTOR))
def total(builder: ir.IRBuilder, vector: ir.Value) -> ir.Value:
    return _fold(builder, vector, ir.IRBuilder.fadd)


@instruction(types.float32(_VECTOR))
def largest(builder: ir.IRBuilder, vector: ir.Value) -> ir.Value:
    return _fold(builder, vector, _emit_larger)


@instruction(_VECTOR(_VECTOR))
def _low_bits_as_exponent(builder: ir.IRBuilder, vector: ir.Value) -> ir.Value:
    words = builder.bitcast(vector, _WORDS)
    return builder.bitcast(builder.shl(words, _WORDS([23] * LANES)), _FLOATS)


# Adding this rounds a float32 to a whole number, which then stands in its low bits as an exponent.
_ROUNDER = 1.5 * 2**23 + 127
_LN_2_HIGH = 0.693359375  # it has few bits, so its multiples are exact
_LN_2_LOW = math.log(2) - _LN_2_HIGH
# Far smaller results would be subnormal once multiplied, which is many times slower.
_LOWEST_POWER = -60
_HIGHEST_POWER = 88


@compiled
def exp(power: Vector) -> Vector:
    """Within 2 units in the last place. It is 0 below e⁻⁶⁰, stops at e⁸⁸, and passes a NaN on."""
    power = if_less(_HIGHEST_POWER, power, _HIGHEST_POWER, power)
    rounded = multiply_add(power, 1 / math.log(2), _ROUNDER)
    doublings = rounded - _ROUNDER
    rest = multiply_add(doublings, -_LN_2_LOW, multiply_add(doublings, -_LN_2_HIGH, power))
    series = vector_of(1 / 5040)
    for coefficient in (1 / 720, 1 / 120, 1 / 24, 1 / 6, 1 / 2, 1.0, 1.0):
        series = multiply_add(series, rest, coefficient)
    return if_less(power, _LOWEST_POWER, 0, series * _low_bits_as_exponent(rounded))


@compiled
def copy(target: Floats, source: Floats, count: int) -> None:
    for start in range(0, count, LANES):
        store_first(target + start, load_first(source + start, count - start), count - start)
