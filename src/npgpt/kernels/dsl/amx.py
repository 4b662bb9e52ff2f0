"""Intel's tile operations. A tile is a register of up to 16 rows of 64 bytes, and a thread has eight.

Each operation first takes `tiles`, from `tile_registers`. Tiles are named by numbers, best by ones that are constants
once loops are unrolled. Memory is given as words, with a stride in bytes; it is fastest if each row is a cache line.
"""

from collections.abc import Callable
from itertools import product
from typing import Any

from llvmlite import ir
from numba import types

from npgpt.kernels.dsl.jit import Pointer, PointerType, call, i8, i32, i64, inline, primitive
from npgpt.kernels.dsl.memory import CACHE_LINE, store, to_bytes
from npgpt.kernels.dsl.vector import Builder, Value, ints

ROWS, ROW_BYTES = 16, 64
WORDS = ROWS * ROW_BYTES // 4  # in a tile
SUMS, LEFT, RIGHT = 0, 4, 6  # the first of the four, two and two tiles that can have each place in a product
_ROW_BYTES_AT, _ROWS_AT = 16, 48  # in a configuration: 16 bits for each tile, and a byte for each


def stack_words(count: int) -> Callable[[], Pointer]:
    """An operation that gives unset words on cache lines, which last until the function that calls it returns."""
    kind = PointerType("int32")

    @primitive(kind)
    def reserve(b: Builder) -> Value:
        with b.goto_entry_block():  # Numba's own way would also zero them
            room = b.alloca(ir.ArrayType(i32, count))
        room.align = CACHE_LINE
        return b.bitcast(room, kind.llvm)

    return reserve


def _instruction(name: str, *choices: range) -> Callable[..., Any]:
    """Tile numbers are part of an instruction. So this switches among all `choices`, and LLVM keeps the one taken."""

    @primitive(types.void)
    def operation(b: Builder, tiles: Value, *values: Value) -> None:
        numbers, memory = values[: len(choices)], values[len(choices) :]
        memory = (b.bitcast(memory[0], i8.as_pointer()), *memory[1:]) if memory else ()
        key, wrong, end = i64(0), b.append_basic_block(), b.append_basic_block()
        for place, number in enumerate(numbers):
            key = b.add(key, b.shl(number, i64(3 * place)))
        switch = b.switch(key, wrong)
        for choice in product(*choices):
            switch.add_case(sum(tile << 3 * place for place, tile in enumerate(choice)), case := b.append_basic_block())
            b.position_at_end(case)
            call(b, f"llvm.x86.{name}", ir.VoidType(), *map(i8, choice), *memory)
            b.branch(end)
        b.position_at_end(wrong)
        call(b, "llvm.trap", ir.VoidType())
        b.unreachable()
        b.position_at_end(end)

    return operation


_load_configuration, _store_configuration = _instruction("ldtilecfg"), _instruction("sttilecfg")
zero_tile = _instruction("tilezero", range(8))  # (tiles, tile)
load_tile = _instruction("tileloadd64", range(8))  # (tiles, tile, words, stride)
store_tile = _instruction("tilestored64", range(8))

# (tiles, sums, left, right): sums[m][n] gains the dot products of the words left[m][k] and right[k][n], for all k.
multiply_signed, multiply_unsigned_signed, multiply_signed_unsigned, multiply_bfloats = (
    _instruction(name, range(SUMS, LEFT), range(LEFT, RIGHT), range(RIGHT, 8))
    for name in ("tdpbssd", "tdpbusd", "tdpbsud", "tdpbf16ps")
)

tile_registers = stack_words(2 * 16)  # the thread's earlier configuration, and the kernel's


@inline
def configure(tiles: Pointer, shapes: tuple[tuple[int, int], ...]) -> None:
    """Give the first tiles their (rows, bytes in a row), and zero them. A kernel must `release` before it returns."""
    _store_configuration(tiles, tiles)
    store(tiles + 16, ints(0))
    fields = to_bytes(tiles + 16)
    fields[0] = 1  # the palette
    for tile in range(len(shapes)):
        fields[_ROWS_AT + tile], fields[_ROW_BYTES_AT + 2 * tile] = shapes[tile]
    _load_configuration(tiles, tiles + 16)


@inline
def release(tiles: Pointer) -> None:
    """Put back the thread's configuration, which another library may rely on. If it had none, this frees the tiles."""
    _load_configuration(tiles, tiles)
