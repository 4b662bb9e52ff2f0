"""Arithmetic on vectors of 16 floats or 16 ints. A scalar beside a vector stands for 16 copies of itself."""

import operator
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types

from npgpt.kernels.dsl.jit import (
    FLOAT,
    FLOATS,
    INT,
    INTS,
    VectorType,
    call,
    f32,
    i32,
    i64,
    lanes_of,
    overload,
    primitive,
)
from npgpt.kernels.simd import isa
from npgpt.weights.format import PANEL

Builder: TypeAlias = ir.IRBuilder
Value: TypeAlias = ir.Value


def shuffle(b: Builder, vector: Value, indices: Iterable[int], second: Value | None = None) -> Value:
    indices = list(indices)
    return b.shuffle_vector(vector, second or vector, lanes_of(i32, len(indices))(indices))


def broadcast(b: Builder, value: Value, kind: ir.VectorType) -> Value:
    """A vector as it is, or a scalar in every lane."""
    if isinstance(value.type, ir.VectorType):
        return value
    if value.type == i64:
        value = b.sitofp(value, f32) if kind.element == f32 else b.trunc(value, kind.element)
    return shuffle(b, b.insert_element(kind(ir.Undefined), value, i32(0)), [0] * kind.count)


def as_floats(b: Builder, *values: Value) -> list[Value]:
    return [broadcast(b, value, FLOATS.llvm) for value in values]


def _operator(function: Any, on_floats: str | None, on_ints: str | None) -> None:
    def result(*kinds: Any) -> Any:
        return next((kind for kind in kinds if isinstance(kind, VectorType)), None)

    def emit(b: Builder, kinds: Any, *values: Value) -> Value:
        kind = result(*kinds)
        return getattr(b, str(on_floats if kind == FLOATS else on_ints))(*(broadcast(b, v, kind.llvm) for v in values))

    overload(function, result, emit, (VectorType, types.Any), (types.Number, VectorType))


_operator(operator.add, "fadd", "add")
_operator(operator.sub, "fsub", "sub")
_operator(operator.mul, "fmul", "mul")
_operator(operator.truediv, "fdiv", None)
_operator(operator.and_, None, "and_")
_operator(operator.or_, None, "or_")
_operator(operator.xor, None, "xor")
_operator(operator.lshift, None, "shl")
_operator(operator.rshift, None, "ashr")


def _first_if(b: Builder, comparison: str, x: Value, y: Value) -> Value:
    return b.select(b.fcmp_ordered(comparison, x, y), x, y)


def _fold(b: Builder, vector: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """Combine the lanes by halves: always in the same order."""
    while (count := vector.type.count) > 1:
        vector = combine(shuffle(b, vector, range(count // 2)), shuffle(b, vector, range(count // 2, count)))
    return b.extract_element(vector, i32(0))


floats = primitive(FLOATS)(lambda b, value: broadcast(b, value, FLOATS.llvm))
ints = primitive(INTS)(lambda b, value: broadcast(b, value, INTS.llvm))
to_floats = primitive(FLOATS)(lambda b, v: b.sitofp(v, FLOATS.llvm))
bits_of = primitive(INTS)(lambda b, v: b.bitcast(v, INTS.llvm))
from_bits = primitive(FLOATS)(lambda b, v: b.bitcast(v, FLOATS.llvm))
absolute = primitive(FLOATS)(lambda b, v: call(b, "llvm.fabs.v16f32", v.type, v))
sqrt = primitive(FLOAT)(lambda b, value: call(b, "llvm.sqrt.f32", f32, value))
lane = primitive(FLOAT)(lambda b, v, index: b.extract_element(v, index))
int_lane = primitive(INT)(lambda b, v, index: b.sext(b.extract_element(v, index), i64))
reduce_sum = primitive(FLOAT)(lambda b, v: _fold(b, v, b.fadd))
reduce_max = primitive(FLOAT)(lambda b, v: _fold(b, v, lambda x, y: _first_if(b, ">", x, y)))

# Where either value is NaN, these two give the second.
maximum = primitive(FLOATS)(lambda b, x, y: _first_if(b, ">", *as_floats(b, x, y)))
minimum = primitive(FLOATS)(lambda b, x, y: _first_if(b, "<", *as_floats(b, x, y)))


@primitive(FLOATS)
def where_less(b: Builder, *values: Value) -> Value:
    """`where_less(x, y, then, otherwise)`, lane by lane."""
    x, y, then, otherwise = as_floats(b, *values)
    return b.select(b.fcmp_ordered("<", x, y), then, otherwise)


def lane_swap(distance: int, kind: VectorType = INTS) -> Callable[..., Any]:
    """An operation that swaps the lanes whose numbers differ in this bit."""
    return primitive(kind)(lambda b, v: shuffle(b, v, (number ^ distance for number in range(PANEL))))


swap_neighbours = lane_swap(1, FLOATS)
lane_numbers = primitive(FLOATS)(lambda b: FLOATS.llvm([float(number) for number in range(PANEL)]))


def _fma(b: Builder, *values: Value) -> Value:
    """x * y + z, rounded once where the instruction set can."""
    x, y, z = as_floats(b, *values)
    return call(b, "llvm.fma.v16f32", x.type, x, y, z) if isa().FLOAT_HARDWARE else b.fadd(b.fmul(x, y), z)


fma = primitive(FLOATS)(_fma)


@primitive(FLOATS)
def hadamard_lanes(b: Builder, v: Value) -> Value:
    """The Walsh-Hadamard transform of the 16 lanes, unscaled."""
    for distance in (1, 2, 4, 8):
        signs = FLOATS.llvm([-1.0 if number & distance else 1.0 for number in range(PANEL)])
        v = _fma(b, v, signs, shuffle(b, v, (number ^ distance for number in range(PANEL))))
    return v
