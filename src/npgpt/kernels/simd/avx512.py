"""AVX-512 with VNNI: 32 registers, one a vector."""

from llvmlite import binding

from npgpt.kernels.dsl.jit import i8, i32
from npgpt.kernels.simd.products import ByteDots, dot_products, instruction

BYTES = i8 if binding.llvm_version_info[0] >= 22 else i32  # how LLVM types the operands of vpdpbusd

_dot = instruction("llvm.x86.avx512.vpdpbusd.512", 512, i32, i32, BYTES, BYTES)

FLOAT_HARDWARE = True
FLOAT_TILES = (12, 2), (8, 2), (4, 2), (3, 2), (2, 2), (1, 2)
INTEGER_TILES = (8, 2), (6, 2), (4, 2), (3, 2), (2, 2), (1, 2)
ATTENTION_TILES = (8, 2), (6, 2), (3, 2), (1, 2)
PRODUCTS = dot_products(_dot)
BYTE_DOTS = ByteDots.of(_dot)
look_up = instruction("llvm.x86.avx512.pshuf.b.512", 512, i8, i8, i8)
