"""How a group of codes meets a group of int8 activations. The sums are exact, so every way gives the same bits."""

from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir

from npgpt.kernels.dsl.jit import INTS, Pointer, Vector, call, i32, inline, lanes_of, primitive
from npgpt.kernels.dsl.memory import load
from npgpt.kernels.dsl.vector import Builder, Value, ints, reduce_sum_ints, shuffle
from npgpt.weights.format import GROUP, PANEL

_LOW_NIBBLES = 0x0F0F0F0F


class Product(NamedTuple):
    """Each of `steps` steps multiplies two vectors of codes with two words of a token's activations."""

    steps: int
    fetch: Callable[..., Any]  # (codes, step) -> two vectors
    multiply: Callable[..., Any]  # (sums, first, second, x_first, x_second) -> sums
    finish: Callable[..., Any]  # (sums) -> one int32 a row
    prepare: Callable[..., Any]  # (x) -> the sums' starting word, which cancels the codes' offset; may widen x
    self_term: bool = False  # whether what `multiply` gives for activations of zero must be taken off
    x_step: int = 2  # words of activations from one step to the next
    x_second: int = 1  # and from a step's first word to its second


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


@inline
def fetch_nibbles(codes: Pointer, step: int) -> tuple[Vector, Vector]:
    word = load(codes + step * PANEL)
    return word & _LOW_NIBBLES, (word >> 4) & _LOW_NIBBLES


@inline
def unchanged(sums: Vector) -> Vector:
    return sums


def dot_products(dot: Callable[..., Any], signed: bool = False) -> dict[int, Product]:
    """For a `dot(sums, codes, x)` that adds four products of bytes to each lane. Codes are unsigned unless `signed`."""
    flip = -0x7F7F7F80 if signed else 0  # 0x80 in each byte

    @inline
    def fetch_bytes(codes: Pointer, step: int) -> tuple[Vector, Vector]:
        return load(codes + 2 * step * PANEL) ^ flip, load(codes + (2 * step + 1) * PANEL) ^ flip

    @inline
    def multiply(sums: Vector, first: Vector, second: Vector, x_first: Vector, x_second: Vector) -> Vector:
        return dot(dot(sums, first, x_first), second, x_second)

    def product(fetch: Callable[..., Any], offset: int) -> Product:
        @inline
        def prepare(x: Pointer) -> int:
            return -offset * reduce_sum_ints(dot(ints(0), ints(0x01010101), load(x)))

        return Product(GROUP // 8, fetch, multiply, unchanged, prepare)

    return {4: product(fetch_nibbles, 8), 8: product(fetch_bytes, 0 if signed else 128)}
