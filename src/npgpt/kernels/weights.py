"""Reads packed weights, which weights/matrix.py lays out. A vector holds a panel's 16 rows.

A coded format's traits are data here, so that one compiled kernel serves many formats.
"""

from collections.abc import Callable

from npgpt.kernels import calls
from npgpt.kernels.dsl.functions import power_of_two
from npgpt.kernels.dsl.jit import Pointer, Vector, inline
from npgpt.kernels.dsl.memory import load, opaque, store, to_bfloats, to_halves, to_singles, to_words
from npgpt.kernels.dsl.vector import floats, fma, to_floats
from npgpt.kernels.simd import isa
from npgpt.weights.format import GROUP, PANEL, Format

_look_up = isa().look_up


@inline
def locate_group(panel: Pointer, traits: Pointer, group: int) -> tuple[Pointer, int]:
    """The block that holds a group of inputs, and the group's first input within it."""
    within = group & (traits[calls.BLOCK_INPUTS] // GROUP - 1)
    return panel + (group - within) * traits[calls.GROUP_BYTES], within * GROUP


@inline
def _read_plane(words: Pointer, width: int, quad: int) -> Vector:
    return (load(words + (quad * width >> 3) * PANEL) >> (quad * width & 7)) & (0x01010101 * ((1 << width) - 1))


@inline
def read_codes(group: Pointer, planes: tuple[int, int], quad: int) -> Vector:
    """The codes of a group's inputs 4 x quad and the next three, a byte each."""
    low, high = planes
    codes = _read_plane(to_words(group), low, quad)
    return codes | _read_plane(to_words(group) + 2 * low * PANEL, high, quad) << low if high else codes


@inline
def _read_floats(field: Pointer, traits: Pointer, at: int) -> Vector:
    entry, kind = (at >> traits[calls.SCALE_SHIFT]) * PANEL, traits[calls.SCALE_TYPE]
    if kind == calls.FLOAT16_SCALES:
        return load(to_halves(field) + entry)
    if kind == calls.EXPONENT_SCALES:
        return power_of_two(load(field + entry))
    return load(to_singles(field) + entry) if kind == calls.FLOAT32_SCALES else load(to_bfloats(field) + entry)


@inline
def _read_product(block: Pointer, traits: Pointer, at: int, floats_field: int, bytes_field: int) -> Vector:
    values = _read_floats(block + traits[floats_field], traits, at)
    if traits[bytes_field]:
        return values * load(block + (traits[bytes_field] + (at >> traits[calls.GROUP_SHIFT]) * PANEL))
    return values


@inline
def read_scales(block: Pointer, traits: Pointer, at: int) -> Vector:
    """What the values of a block's input `at` are multiplied by."""
    return _read_product(block, traits, at, calls.SCALES, calls.MULTIPLIERS)


@inline
def read_offsets(block: Pointer, traits: Pointer, at: int) -> Vector:
    """What is then taken off them, if the format has mins."""
    return _read_product(block, traits, at, calls.MINS, calls.ZEROS)


@inline
def _unpack_codes(out: Pointer, panel: Pointer, traits: Pointer, group: int, inputs: int) -> None:
    block, first = locate_group(panel, traits, group)
    planes, zero_point = (traits[calls.LOW_BITS], traits[calls.HIGH_BITS]), traits[calls.ZERO_POINT]
    codes, has_table = block + first * (planes[0] + planes[1]) * PANEL // 8, traits[calls.HAS_TABLE]
    for start in range(0, opaque(GROUP), 16):
        scales = read_scales(block, traits, first + start)
        offsets = read_offsets(block, traits, first + start) * -1.0 if traits[calls.MINS] else floats(0)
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
