"""Any CPU: only what LLVM can lower by itself."""

from npgpt.kernels.dsl.jit import INTS, i16, lanes_of, primitive
from npgpt.kernels.dsl.vector import Builder, Value
from npgpt.kernels.simd.products import dot_products

_SHORTS = lanes_of(i16, 32)


@primitive(INTS)
def _dot(b: Builder, sums: Value, codes: Value, x: Value) -> Value:
    """A product of two bytes fits in 16 bits: multiply the even bytes, then the odd ones."""
    eight, sixteen = _SHORTS([8] * 32), INTS.llvm([16] * 16)
    codes, x = b.bitcast(codes, _SHORTS), b.bitcast(x, _SHORTS)
    for high_codes, high_x in (b.shl(codes, eight), b.shl(x, eight)), (codes, x):
        products = b.bitcast(b.mul(b.lshr(high_codes, eight), b.ashr(high_x, eight)), INTS.llvm)
        sums = b.add(sums, b.add(b.ashr(b.shl(products, sixteen), sixteen), b.ashr(products, sixteen)))
    return sums


FLOAT_HARDWARE = False
FLOAT_TILES = (3, 1), (2, 1), (1, 1)
INTEGER_TILES = (2, 1), (1, 1), (1, 1)
PRODUCTS = dot_products(_dot)
