"""AVX-VNNI: 16 registers, two a vector."""

from npgpt.kernels.dsl.jit import i32
from npgpt.kernels.simd.avx2 import look_up as look_up
from npgpt.kernels.simd.avx512 import BYTES
from npgpt.kernels.simd.products import ByteDots, dot_products, instruction

_dot = instruction("llvm.x86.avx512.vpdpbusd.256", 256, i32, i32, BYTES, BYTES)

FLOAT_HARDWARE = True
FLOAT_TILES = (6, 1), (3, 1), (2, 2), (1, 2)
INTEGER_TILES = (4, 1), (3, 1), (2, 1), (1, 1)
ATTENTION_TILES = (6, 1), (3, 1), (1, 2)
PRODUCTS = dot_products(_dot)
BYTE_DOTS = ByteDots.of(_dot)
