"""How a group of codes meets a group of int8 activations. The sums are exact, so every way gives the same bits."""

from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir

from npgpt.kernels.dsl.jit import INTS, Lanes, Pointer, call, i32, inline, lanes_of, primitive
from npgpt.kernels.dsl.memory import load
from npgpt.kernels.dsl.vector import Builder, Value, ints, shuffle
from npgpt.weights.format import GROUP, PANEL, Format


class Product(NamedTuple):
    """Each of `steps` steps multiplies two vectors of codes with two words of a token's activations."""

    steps: int
    multiply: Callable[..., Any]  # (sums, first, second, x_first, x_second) -> sums
    finish: Callable[..., Any]  # (sums) -> one int32 a row
    prepare: Callable[..., Any]  # (x, the codes' midpoint) -> what cancels that, for each word of x; may widen x
    add: Callable[..., Any]  # (sums, sums) -> sums
    flip: int = 0  # bits of the codes to invert first
    widen: Callable[..., Any] | None = None  # (codes) -> two vectors, if a step takes only one word of codes
    self_term: bool = False  # whether what `multiply` gives for activations of zero must be taken off
    x_step: int = 2  # words of activations from one step to the next
    x_second: int = 1  # and from a step's first word to its second


class Products(NamedTuple):
    narrow: Product  # for values whose sizes, over half of a run, add up to at most HALF_GROUP_BUDGET
    wide: Product
    paired: Product  # for npgpt's int8, where no two neighbouring activations add up to more than 128 in size

    def of(self, format: Format) -> Product:
        return self.narrow if format.value_bits < 8 else self.paired if format.paired else self.wide


class ByteDots(NamedTuple):
    """How attention multiplies unsigned bytes with signed ones. Whatever is added in one call fits in 16 bits."""

    dot: Callable[..., Any]  # (sums, unsigned, signed) -> sums, with four more products in each lane
    dot_twice: Callable[..., Any]  # (sums, unsigned, signed, unsigned, signed) -> sums
    signed: bool = False  # whether the unsigned bytes must be given less 128

    @classmethod
    def of(cls, dot: Callable[..., Any], signed: bool = False) -> "ByteDots":
        return cls(dot, inline(lambda sums, a, x, b, y: dot(dot(sums, a, x), b, y)), signed)


def instruction(name: str, width: int, result: ir.Type, *operands: ir.Type) -> Callable[..., Any]:
    """An LLVM intrinsic on registers of `width` bits, given its lane types, over all the registers of a vector."""

    def register(lane: ir.Type) -> ir.VectorType:
        return lanes_of(lane, width // lane.width)

    @primitive(INTS)
    def operation(b: Builder, *vectors: Value) -> Value:
        words, parts = width // 32, []
        for start in range(0, PANEL, words):
            values = [shuffle(b, vector, range(start, start + words)) for vector in vectors]
            values = [b.bitcast(value, register(lane)) for value, lane in zip(values, operands, strict=True)]
            parts.append(b.bitcast(call(b, name, register(result), *values), register(i32)))
        while len(parts) > 1:
            parts = [shuffle(b, x, range(2 * x.type.count), y) for x, y in zip(parts[::2], parts[1::2], strict=True)]
        return parts[0]

    return operation


unchanged = inline(lambda sums: sums)
add_words = inline(lambda first, second: first + second)


def dot_products(dot: Callable[..., Any], signed: bool = False) -> Products:
    """For a `dot(sums, codes, x)` that adds four products of bytes to each lane. Codes are unsigned unless `signed`."""

    @inline
    def multiply(sums: Lanes, first: Lanes, second: Lanes, x_first: Lanes, x_second: Lanes) -> Lanes:
        return dot(dot(sums, first, x_first), second, x_second)

    def product(flipped: bool) -> Product:
        taken_off = 128 if flipped else 0

        @inline
        def prepare(x: Pointer, midpoint: int) -> Lanes:
            return dot(ints(0), ints(0x01010101), load(x)) * (taken_off - midpoint)

        return Product(GROUP // 8, multiply, unchanged, prepare, add_words, flip=0x01010101 * taken_off)

    return Products(product(False), product(signed), product(signed))
