"""The instructions of kernels/dsl/amx.py as Intel's manual defines them. Where the CPU would fault, they do too."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types

from npgpt.kernels.dsl.jit import INT, Lanes, Pointer, PointerType, call, inline, primitive
from npgpt.kernels.dsl.memory import load, opaque, store, to_bytes, to_singles, to_words
from npgpt.kernels.dsl.vector import absolute, bits_of, fma, from_bits, ints, where_less

_CONFIGURATION, _TILES = 32, 48  # words into `tiles`, after the kernel's own
ROOM = _TILES + 8 * 256
_WORDS = PointerType("int32")
_fault = primitive(types.void)(lambda b: call(b, "llvm.trap", ir.VoidType()))
_never_inline = primitive(types.void)(lambda b: b.function.attributes.add("noinline"))


def _once(*arguments: Any) -> Callable[[Any], Any]:
    """Compile a function for these types alone, and not again for each constant that it is given."""

    def declare(function: Any) -> Any:
        compiled = inline(function)
        compiled.compile((_WORDS, *arguments))
        compiled.disable_compile()
        return compiled

    return declare


@_once(INT)
def _find(tiles: Pointer, tile: int) -> tuple[Pointer, int, int]:
    """A tile's words, its rows, and the words in a row."""
    fields = to_bytes(tiles + _CONFIGURATION)
    rows, size = fields[48 + tile], fields[16 + 2 * tile]
    if fields[0] != 1 or not (0 <= tile < 8 and 0 < rows <= 16 and 0 < size <= 64) or size % 4:
        _fault()
    return tiles + (_TILES + tile * 256), rows, size // 4


@_once(_WORDS)
def sttilecfg(tiles: Pointer, out: Pointer) -> None:
    store(out, ints(0))  # these tiles are new


@_once(_WORDS)
def ldtilecfg(tiles: Pointer, configuration: Pointer) -> None:
    store(tiles + _CONFIGURATION, load(configuration))
    for row in range(opaque(8 * 16)):
        store(tiles + (_TILES + row * 16), ints(0))


@_once(INT)
def tilezero(tiles: Pointer, tile: int) -> None:
    for row in range(opaque(16)):
        store(_find(tiles, tile)[0] + row * 16, ints(0))


@_once(_WORDS, INT)
def _copy_row(target: Pointer, source: Pointer, words: int) -> None:
    if words == 16:
        store(target, load(source))
    else:
        for word in range(words):
            target[word] = source[word]


@_once(INT, _WORDS, INT)
def tileloadd(tiles: Pointer, tile: int, memory: Pointer, stride: int) -> None:
    _never_inline()
    own, rows, words = _find(tiles, tile)
    for row in range(rows):
        _copy_row(own + row * 16, to_words(to_bytes(memory) + row * stride), words)


@_once(INT, _WORDS, INT)
def tilestored(tiles: Pointer, tile: int, memory: Pointer, stride: int) -> None:
    _never_inline()
    own, rows, words = _find(tiles, tile)
    for row in range(rows):
        _copy_row(to_words(to_bytes(memory) + row * stride), own + row * 16, words)


@_once(INT, INT, INT)
def _operands(tiles: Pointer, sums: int, left: int, right: int) -> tuple[Pointer, Pointer, Pointer, int, int]:
    c, a, b = _find(tiles, sums), _find(tiles, left), _find(tiles, right)
    if not sums < 4 <= left < 6 <= right or c[1] != a[1] or a[2] != b[1] or b[2] != c[2]:
        _fault()
    return c[0], a[0], b[0], c[1], b[1]


@_once(INT, INT, INT, INT, INT)
def _multiply_bytes(tiles: Pointer, sums: int, left: int, right: int, left_mask: int, right_mask: int) -> None:
    """A mask is 255 for unsigned bytes, and -1 for signed ones."""
    _never_inline()
    c, a, b, rows, depth = _operands(tiles, sums, left, right)
    for m in range(rows):
        total = load(c + m * 16)
        for k in range(depth):
            for byte in range(4):
                column = (load(b + k * 16) << 24 - 8 * byte >> 24) & right_mask
                total = total + column * (to_bytes(a)[m * 64 + k * 4 + byte] & left_mask)
        store(c + m * 16, total)


tdpbssd = inline(lambda tiles, sums, left, right: _multiply_bytes(tiles, sums, left, right, -1, -1))
tdpbusd = inline(lambda tiles, sums, left, right: _multiply_bytes(tiles, sums, left, right, 255, -1))
tdpbsud = inline(lambda tiles, sums, left, right: _multiply_bytes(tiles, sums, left, right, -1, 255))


@inline
def _flush(values: Lanes) -> Lanes:
    return where_less(absolute(values), 2.0**-126, from_bits(bits_of(values) & -(2**31)), values)


@inline
def _add_product(total: Lanes, x: Lanes, y: Lanes) -> Lanes:
    return _flush(fma(_flush(from_bits(x)), _flush(from_bits(y)), total))


@_once(INT, INT, INT)
def tdpbf16ps(tiles: Pointer, sums: int, left: int, right: int) -> None:
    """The even and the odd elements of a row have a sum each. Denormals count as zero, going in and coming out."""
    _never_inline()
    c, a, b, rows, depth = _operands(tiles, sums, left, right)
    for m in range(rows):
        even = odd = from_bits(ints(0))
        for k in range(depth):
            x, y = ints(a[m * 16 + k]), load(b + k * 16)
            even, odd = _add_product(even, x << 16, y << 16), _add_product(odd, x & -65536, y & -65536)
        total = to_singles(c + m * 16)
        store(total, _flush(_flush(load(total)) + _flush(even + odd)))
