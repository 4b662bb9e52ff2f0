"""NEON with the dot product extension: 32 registers, four a vector."""

from npgpt.kernels.dsl.jit import i8, i32
from npgpt.kernels.simd.products import ByteDots, dot_products, instruction

_dot = instruction("llvm.aarch64.neon.sdot.v4i32.v16i8", 128, i32, i32, i8, i8)

FLOAT_HARDWARE = True
FLOAT_TILES = (4, 1), (3, 1), (2, 2), (1, 2)
INTEGER_TILES = (4, 1), (3, 1), (2, 1), (1, 1)
ATTENTION_TILES = (4, 1), (3, 1), (1, 2)
PRODUCTS = dot_products(_dot, signed=True)
BYTE_DOTS = ByteDots.of(_dot, signed=True)
look_up = instruction("llvm.aarch64.neon.tbl1.v16i8", 128, i8, i8, i8)
