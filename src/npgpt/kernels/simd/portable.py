"""Any CPU: only what LLVM can lower by itself."""

from npgpt.kernels.dsl.jit import INTS, i8, i16, lanes_of, primitive
from npgpt.kernels.dsl.vector import Builder, Value, shuffle
from npgpt.kernels.simd.products import ByteDots, dot_products

_BYTES, _SHORTS = lanes_of(i8, 64), lanes_of(i16, 32)


@primitive(INTS)
def _dot(b: Builder, sums: Value, codes: Value, x: Value) -> Value:
    """A product of two bytes fits in 16 bits: multiply the even bytes, then the odd ones."""
    eight, sixteen = _SHORTS([8] * 32), INTS.llvm([16] * 16)
    codes, x = b.bitcast(codes, _SHORTS), b.bitcast(x, _SHORTS)
    for high_codes, high_x in (b.shl(codes, eight), b.shl(x, eight)), (codes, x):
        products = b.bitcast(b.mul(b.lshr(high_codes, eight), b.ashr(high_x, eight)), INTS.llvm)
        sums = b.add(sums, b.add(b.ashr(b.shl(products, sixteen), sixteen), b.ashr(products, sixteen)))
    return sums


@primitive(INTS)
def look_up(b: Builder, table: Value, indices: Value) -> Value:
    """Each bit of an index halves the entries that are left."""
    table, indices = b.bitcast(table, _BYTES), b.bitcast(indices, _BYTES)
    entries = [shuffle(b, table, [index] * 64) for index in range(16)]
    for bit in (1, 2, 4, 8):
        is_set = b.icmp_unsigned("!=", b.and_(indices, _BYTES([bit] * 64)), _BYTES([0] * 64))
        entries = [b.select(is_set, odd, even) for even, odd in zip(entries[::2], entries[1::2], strict=True)]
    return b.bitcast(entries[0], INTS.llvm)


FLOAT_HARDWARE = False
FLOAT_TILES = (3, 1), (2, 1), (1, 1)
INTEGER_TILES = (2, 1), (1, 1), (1, 1)
ATTENTION_TILES = (2, 1), (1, 1)
PRODUCTS = dot_products(_dot)
BYTE_DOTS = ByteDots.of(_dot)
