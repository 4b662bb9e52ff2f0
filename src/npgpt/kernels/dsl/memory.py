"""Pointers: `p + n` steps by elements, `p[n]` is a scalar, and `load(p)` is a vector, widened from whatever p holds."""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from npgpt.kernels.dsl.jit import (
    FLOATS,
    INTS,
    Pointer,
    PointerType,
    call,
    f32,
    i8,
    i16,
    i32,
    i64,
    inline,
    lanes_of,
    overload,
    primitive,
)
from npgpt.kernels.dsl.vector import Builder, Value, broadcast, floats
from npgpt.kernels.simd import isa
from npgpt.weights.format import PANEL

_HALVES = lanes_of(ir.HalfType())
_MOST_REGISTERS = 32
CACHE_LINE = 64  # bytes


def _for_pointers(result: Callable[[Any], Any]) -> Callable[..., Any]:
    return lambda kind, *_: result(kind) if isinstance(kind, PointerType) else None


def _get(b: Builder, kinds: Any, pointer: Value, index: Value) -> Value:
    value = b.load(b.gep(pointer, [index]))
    return b.sext(value, i64) if value.type in (i8, i32) else value


def _set(b: Builder, kinds: Any, pointer: Value, index: Value, value: Value) -> None:
    stored = kinds[0].stored
    b.store(b.trunc(value, stored) if stored in (i8, i16, i32) else value, b.gep(pointer, [index]))


_INDEXED = (PointerType, types.Integer)
overload(operator.add, _for_pointers(lambda kind: kind), lambda b, _, pointer, n: b.gep(pointer, [n]), _INDEXED)
overload(operator.getitem, _for_pointers(lambda kind: kind.value), _get, _INDEXED)
overload(operator.setitem, _for_pointers(lambda _: types.void), _set, (*_INDEXED, types.Any))


def _ints(value: int) -> Value:
    return INTS.llvm([value] * INTS.llvm.count)


def _widen_float16(b: Builder, halves: Value) -> Value:
    if isa().FLOAT_HARDWARE:
        return b.fpext(b.bitcast(halves, _HALVES), FLOATS.llvm)
    signed = b.shl(b.sext(halves, INTS.llvm), _ints(13))  # the exponent is then too small by 112
    return b.fmul(b.bitcast(b.and_(signed, _ints(-0x70002000)), FLOATS.llvm), broadcast(b, f32(2.0**112), FLOATS.llvm))


def _narrow_to_float16(b: Builder, vector: Value) -> Value:
    """The values must be in float16's range."""
    if isa().FLOAT_HARDWARE:
        return b.bitcast(b.fptrunc(vector, _HALVES), lanes_of(i16))
    bits = b.bitcast(b.fmul(vector, broadcast(b, f32(2.0**-112), FLOATS.llvm)), INTS.llvm)
    to_even = b.add(_ints(0xFFF), b.and_(b.lshr(bits, _ints(13)), _ints(1)))
    size = b.and_(b.lshr(b.add(bits, to_even), _ints(13)), _ints(0x7FFF))
    return b.trunc(b.or_(size, b.and_(b.lshr(bits, _ints(16)), _ints(0x8000))), lanes_of(i16))


def load(pointer: Any) -> Any:
    """Sixteen elements, as floats or as ints."""


def store(pointer: Any, vector: Any) -> None:
    """Sixteen elements, narrowed to what the pointer holds."""


def copy_element(target: Any, source: Any) -> None:
    """One element, as it is."""


def like(model: Any, pointer: Any) -> Any:
    """`pointer`, to the type of element that `model` points to."""


def _load(b: Builder, kinds: Any, pointer: Value) -> Value:
    vector = b.load(b.bitcast(pointer, lanes_of(kinds[0].stored).as_pointer()), align=1)
    if kinds[0].element == "int8":
        return b.sitofp(b.sext(vector, INTS.llvm), FLOATS.llvm)
    if kinds[0].element == "bfloat16":
        return b.bitcast(b.shl(b.zext(vector, INTS.llvm), _ints(16)), FLOATS.llvm)
    return _widen_float16(b, vector) if kinds[0].element == "float16" else vector


def _store(b: Builder, kinds: Any, pointer: Value, vector: Value) -> None:
    if kinds[0].element == "float16":
        vector = _narrow_to_float16(b, vector)
    elif kinds[0].element == "int8":
        vector = b.trunc(vector, lanes_of(i8))
    b.store(vector, b.bitcast(pointer, vector.type.as_pointer()), align=1)


overload(load, lambda kind: INTS if kind.element == "int32" else FLOATS, _load)
overload(store, lambda *_: types.void, _store)
overload(copy_element, lambda *_: types.void, lambda b, _, target, source: b.store(b.load(source), target))
overload(like, lambda model, _: model, lambda b, kinds, _, pointer: b.bitcast(pointer, kinds[0].llvm))


@primitive(types.void)
def store_shorts(b: Builder, pointer: Value, vector: Value) -> None:
    """The low halves of sixteen ints."""
    b.store(b.trunc(vector, lanes_of(i16)), b.bitcast(pointer, lanes_of(i16).as_pointer()), align=1)


def _view(element: str) -> Callable[..., Any]:
    kind = PointerType(element)
    return primitive(kind)(lambda b, p: (b.inttoptr if p.type == i64 else b.bitcast)(p, kind.llvm))


def _registers(element: str) -> Callable[..., Any]:
    kind = PointerType(element)
    room = ir.ArrayType(kind.stored, _MOST_REGISTERS)
    return primitive(kind)(lambda b: b.bitcast(cgutils.alloca_once(b, room), kind.llvm))


# Each takes a pointer or an address.
to_bytes, to_words, to_longs = _view("int8"), _view("int32"), _view("int64")
to_halves, to_bfloats, to_singles = _view("float16"), _view("bfloat16"), _view("float32")
address_of = primitive(types.int64)(lambda b, pointer: b.ptrtoint(pointer, i64))
present = primitive(types.boolean)(lambda b, pointer: cgutils.is_not_null(b, pointer))

# Small arrays of vectors. Indexed only by constants, they live in registers.
float_registers, int_registers = _registers("floats"), _registers("ints")


@primitive(types.void)
def prefetch(b: Builder, pointer: Value) -> None:
    call(b, "llvm.prefetch.p0", ir.VoidType(), b.bitcast(pointer, i8.as_pointer()), i32(0), i32(3), i32(1))


@primitive(types.int64)
def opaque(b: Builder, count: Value) -> Value:
    """The same number, hidden from the optimiser: a loop that runs this often is not unrolled."""
    return b.asm(ir.FunctionType(i64, [i64]), "", "=r,0", [count], False)


@inline
def prefetch_bytes(memory: Pointer, count: int) -> None:
    for at in range(0, count, CACHE_LINE):
        prefetch(to_bytes(memory) + at)


@inline
def clear(memory: Pointer, count: int) -> None:
    for at in range(0, count, PANEL):
        store(memory + at, floats(0))
