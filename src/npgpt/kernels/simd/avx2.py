"""AVX2: 16 registers, two a vector, and no dot product of four bytes."""

from typing import Any

from npgpt.kernels.dsl.jit import INTS, Lanes, Pointer, i8, i16, i32, inline, lanes_of, primitive
from npgpt.kernels.dsl.memory import load, store
from npgpt.kernels.dsl.vector import Builder, Value, broadcast, ints
from npgpt.kernels.simd.products import ByteDots, Product, Products, add_words, dot_products, instruction, unchanged
from npgpt.weights.format import GROUP, PANEL

_SHORTS = lanes_of(i16, 32)
_pairs_of_bytes = instruction("llvm.x86.avx2.pmadd.ub.sw", 256, i16, i8, i8)
_pairs_of_shorts = instruction("llvm.x86.avx2.pmadd.wd", 256, i32, i16, i16)


def _on_shorts(name: str) -> Any:
    @primitive(INTS)
    def operation(b: Builder, *values: Value) -> Value:
        return b.bitcast(getattr(b, name)(*(b.bitcast(broadcast(b, v, _SHORTS), _SHORTS) for v in values)), INTS.llvm)

    return operation


_add, _subtract, _up, _down, _down_signed = map(_on_shorts, ("add", "sub", "shl", "lshr", "ashr"))


# Narrow codes: each row keeps two 16-bit sums. They may wrap on the way, but end within range.
@inline
def _multiply_narrow(sums: Lanes, first: Lanes, second: Lanes, x_first: Lanes, x_second: Lanes) -> Lanes:
    return _add(_add(sums, _pairs_of_bytes(first, x_first)), _pairs_of_bytes(second, x_second))


@inline
def _join_sums(sums: Lanes) -> Lanes:
    return _pairs_of_shorts(sums, ints(0x00010001))


@inline
def _prepare_narrow(x: Pointer, midpoint: int) -> Lanes:
    return _subtract(ints(0), _pairs_of_bytes(ints(0x01010101 * midpoint), load(x)))


# Another program's 8 bits: products need 16-bit operands. Winograd's identity halves the multiplier's work:
#     a x + b y = (a + y)(b + x) - a b - x y
# where a b is shared by a tile's tokens, and x y by all rows.
@inline
def _widen(word: Lanes) -> tuple[Lanes, Lanes]:
    return word & 0x00FF00FF, _down(word, 8)


@inline
def _multiply_shorts(sums: Lanes, even: Lanes, odd: Lanes, x_even: Lanes, x_odd: Lanes) -> Lanes:
    return sums + _pairs_of_shorts(_add(even, x_odd), _add(odd, x_even))


@inline
def _prepare_shorts(x: Pointer, midpoint: int) -> Lanes:
    codes = load(x)
    even, odd = _down_signed(_up(codes, 8), 8), _down_signed(codes, 8)
    store(x, even)
    store(x + PANEL, odd)
    return _join_sums(_add(even, odd)) * -midpoint - _pairs_of_shorts(even, odd)


@inline
def _dot(sums: Lanes, unsigned: Lanes, signed: Lanes) -> Lanes:
    return sums + _join_sums(_pairs_of_bytes(unsigned, signed))


@inline
def _dot_twice(sums: Lanes, first: Lanes, x_first: Lanes, second: Lanes, x_second: Lanes) -> Lanes:
    return sums + _join_sums(_add(_pairs_of_bytes(first, x_first), _pairs_of_bytes(second, x_second)))


FLOAT_HARDWARE = True
FLOAT_TILES = (6, 1), (3, 1), (2, 2), (1, 2)
INTEGER_TILES = (4, 1), (3, 1), (2, 1), (1, 1)
PRODUCTS = Products(
    Product(GROUP // 8, _multiply_narrow, _join_sums, _prepare_narrow, _add),
    Product(
        GROUP // 4,
        _multiply_shorts,
        unchanged,
        _prepare_shorts,
        add_words,
        widen=_widen,
        self_term=True,
        x_step=1,
        x_second=PANEL,
    ),
    dot_products(_dot).paired,
)
ATTENTION_TILES = (3, 1), (1, 2)
BYTE_DOTS = ByteDots(_dot, _dot_twice)
look_up = instruction("llvm.x86.avx2.pshuf.b", 256, i8, i8, i8)
