"""Reads packed weights, which weights/matrix.py lays out. A vector holds a panel's 16 rows.

A coded format's traits are data here, so that one compiled kernel serves many formats.
"""

from collections.abc import Callable

from npgpt.kernels import calls
from npgpt.kernels.dsl.functions import power_of_two
from npgpt.kernels.dsl.jit import Lanes, Pointer, inline
from npgpt.kernels.dsl.memory import load, opaque, store, to_bfloats, to_halves, to_singles, to_words
from npgpt.kernels.dsl.vector import floats, fma, to_floats
from npgpt.kernels.simd import isa
from npgpt.weights.format import GROUP, PANEL, TILE, Format

Blocks = tuple[Pointer, int, int]  # of one panel or two: the first, the stride to the second, and how many
Runs = tuple[int, int, int]  # within a block: the first input, how many runs, and their length

RUN_FACTORS = 2 * TILE  # floats that `read_factors` writes for a run

_look_up = isa().look_up


@inline
def locate_group(panel: Pointer, traits: Pointer, group: int) -> tuple[Pointer, int]:
    """The block that holds a group of inputs, and the group's first input within it."""
    within = group & (traits[calls.BLOCK_GROUPS] - 1)
    return panel + (group - within) * traits[calls.GROUP_BYTES], within * GROUP


@inline
def _read_plane(words: Pointer, width: int, quad: int) -> Lanes:
    return (load(words + (quad * width >> 3) * PANEL) >> (quad * width & 7)) & (0x01010101 * ((1 << width) - 1))


@inline
def read_codes(group: Pointer, planes: tuple[int, int], quad: int) -> Lanes:
    """The codes of a group's inputs 4 x quad and the next three, a byte each."""
    low, high = planes
    codes = _read_plane(to_words(group), low, quad)
    return codes | _read_plane(to_words(group) + 2 * low * PANEL, high, quad) << low if high else codes


@inline
def _read_floats(field: Pointer, kind: int, entry: int) -> Lanes:
    if kind == calls.FLOAT16_SCALES:
        return load(to_halves(field) + entry)
    if kind == calls.EXPONENT_SCALES:
        return power_of_two(load(field + entry))
    return load(to_singles(field) + entry) if kind == calls.FLOAT32_SCALES else load(to_bfloats(field) + entry)


@inline
def _read_products(out: Pointer, block: Blocks, traits: Pointer, field: int, runs: Runs) -> None:
    """Multiply a field of floats by the next field, of bytes, if the format has that."""
    (start, stride, panels), (first, count, length), kind = block, runs, traits[calls.SCALE_TYPE]
    floats_field, float_shift = start + traits[field], traits[calls.SCALE_SHIFT]
    bytes_field, byte_shift = start + traits[field + 1], traits[calls.GROUP_SHIFT]
    for n in range(count * panels):
        run, p = divmod(n, panels)
        entry = (first + run * length >> float_shift) * PANEL
        store(out + (run * RUN_FACTORS + p * PANEL), _read_floats(floats_field + p * stride, kind, entry))
    if traits[field + 1]:
        for n in range(count * panels):
            run, p = divmod(n, panels)
            own, entry = out + (run * RUN_FACTORS + p * PANEL), (first + run * length >> byte_shift) * PANEL
            store(own, load(own) * load(bytes_field + (p * stride + entry)))


@inline
def read_factors(out: Pointer, block: Blocks, traits: Pointer, runs: Runs, origin: int) -> None:
    """Write float32 [run][scales, offsets][2 panels][16 rows]: weight = scale x (unsigned value - origin) + offset.

    The offsets are written only if the format has mins.
    """
    _read_products(out, block, traits, calls.SCALES, runs)
    if traits[calls.MINS]:
        _read_products(out + TILE, block, traits, calls.MINS, runs)
        shift = floats(origin - traits[calls.ZERO_POINT])
        for n in range(runs[1] * block[2]):
            scales = out + (n // block[2] * RUN_FACTORS + n % block[2] * PANEL)
            store(scales + TILE, load(scales) * shift - load(scales + TILE))


@inline
def _unpack_codes(out: Pointer, panel: Pointer, traits: Pointer, group: int, inputs: int) -> None:
    block, first = locate_group(panel, traits, group)
    planes, zero_point = (traits[calls.LOW_BITS], traits[calls.HIGH_BITS]), traits[calls.ZERO_POINT]
    codes, has_table = block + first * (planes[0] + planes[1]) * PANEL // 8, traits[calls.HAS_TABLE]
    for start in range(0, opaque(GROUP), 16):
        factors = out + start * PANEL  # which these inputs then overwrite
        read_factors(factors, (block, 0, 1), traits, (first + start, 1, 16), zero_point)
        scales, offsets = load(factors), load(factors + TILE) if traits[calls.MINS] else floats(0)
        for at in range(start, start + 16, 4):
            values = read_codes(codes, planes, at // 4)
            values = _look_up(load(traits), values) if has_table else values
            for k in range(4):
                store(out + (at + k) * PANEL, fma(to_floats((values >> 8 * k & 255) - zero_point), scales, offsets))


@inline
def _unpack_floats(out: Pointer, panel: Pointer, traits: Pointer, group: int, inputs: int) -> None:
    for k in range(min(GROUP, inputs - group * GROUP)):
        store(out + k * PANEL, load(panel + (group * GROUP + k) * PANEL))


def unpacker(format: Format) -> Callable[[Pointer, Pointer, Pointer, int, int], None]:
    """`unpack(out, panel, traits, group, inputs)` writes a group of a panel of `inputs` as float32 [input][16 rows]."""
    return _unpack_codes if format.coded else _unpack_floats
