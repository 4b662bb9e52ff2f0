"""`python -m tests.kernels.tile_probe SET` prints, in hex, a kernel that runs each tile product on given memory."""

import sys
from typing import NamedTuple

from npgpt.kernels import compiler
from npgpt.kernels.calls import Words
from tests.support.emulated_amx import configure


class Operands(NamedTuple):
    out: Words  # [product][16 rows][16 words], which the sums start from
    left: Words
    right: Words
    rows: int
    depth: int  # words


def build():
    from npgpt.kernels.dsl import amx
    from npgpt.kernels.dsl.jit import kernel

    @kernel(Operands)
    def probe(a, first, last, part, scratch):
        tiles, sums, left = amx.tile_registers(), (a.rows, 64), (a.rows, 4 * a.depth)
        amx.configure(tiles, (sums, sums, sums, sums, left, left, (a.depth, 64)))
        for tile in range(4):
            amx.load_tile(tiles, tile, a.out + tile * 256, 64)
        amx.load_tile(tiles, 4, a.left, 64)
        amx.load_tile(tiles, 6, a.right, 64)
        amx.zero_tile(tiles, 1)
        amx.multiply_signed(tiles, 0, 4, 6)
        amx.multiply_unsigned_signed(tiles, 1, 4, 6)
        amx.multiply_signed_unsigned(tiles, 2, 4, 6)
        amx.multiply_bfloats(tiles, 3, 4, 6)
        for tile in range(4):
            amx.store_tile(tiles, tile, a.out + tile * 256, 64)
        amx.release(tiles)

    entry = probe()
    return entry.inspect_llvm().replace(entry.native_name, "npgpt_probe")


if __name__ == "__main__":
    kernel_set = configure(sys.argv[1])
    ir, machine = build(), compiler.target_machine(kernel_set)
    print(machine.emit_object(compiler.optimise(ir, machine)).hex())
