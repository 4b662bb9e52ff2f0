"""Rounding, rotation, the exponential and the activations, on vectors."""

from npgpt.kernels.calls import CLAMPED_GATE, CLAMPED_UP, GELU_ERF, GELU_TANH, NO_ACTIVATION, SILU, SOFT_CAP
from npgpt.kernels.dsl.jit import Lanes, inline
from npgpt.kernels.dsl.vector import (
    absolute,
    bits_of,
    floats,
    fma,
    from_bits,
    hadamard_lanes,
    maximum,
    minimum,
    where_less,
)

HADAMARD_GAIN = 8
LOG2_E = 1.4426950408889634
_MAGIC = 1.5 * 2**23  # adding it leaves the nearest whole number in a float's low bits
_MAGIC_BITS = 0x4B400000
_SMALLEST_EXPONENT = -86.0  # below it exp2 gives 0, so that no later product is a slow subnormal
_SMALLEST_ROUGH_EXPONENT = -40.0  # the same for rough_exp2, whose results meet scales that may be small


@inline
def round_to_int(x: Lanes) -> Lanes:
    return bits_of(x + _MAGIC) - _MAGIC_BITS


@inline
def hadamard(a: Lanes, b: Lanes, c: Lanes, d: Lanes) -> tuple[Lanes, Lanes, Lanes, Lanes]:
    """The Walsh-Hadamard transform of a group of 64, which makes it HADAMARD_GAIN times as long."""
    a, b, c, d = hadamard_lanes(a), hadamard_lanes(b), hadamard_lanes(c), hadamard_lanes(d)
    return (a + b) + (c + d), (a - b) + (c - d), (a + b) - (c + d), (a - b) - (c - d)


@inline
def power_of_two(exponent: Lanes) -> Lanes:
    """For whole exponents from -126 to 127; it is 0 at -127."""
    return from_bits(bits_of(exponent + (_MAGIC + 127)) << 23)


@inline
def exp2(x: Lanes) -> Lanes:
    """2 to the power of x, for x up to 127, with a relative error under 2e-7. It is exactly 1 at 0."""
    bounded = maximum(_SMALLEST_EXPONENT, x)
    shifted = bounded + (_MAGIC + 127)
    r = bounded - (shifted - (_MAGIC + 127))
    series = fma(fma(fma(fma(r, 0.00132647261, 0.0096715128), r, 0.0555073368), r, 0.240222423), r, 0.693146973)
    return where_less(x, _SMALLEST_EXPONENT, 0.0, fma(series, r, 1.0)) * from_bits(bits_of(shifted) << 23)


@inline
def rough_exp2(x: Lanes) -> Lanes:
    """The same for x up to 0, with a relative error under 1.1e-4: for a result that is rounded to a byte."""
    shifted = x + (_MAGIC + 127)
    r = x - (shifted - (_MAGIC + 127))
    series = fma(fma(fma(r, 0.0550089, 0.2422111), r, 0.6932829), r, 1.0)
    return where_less(x, _SMALLEST_ROUGH_EXPONENT, 0.0, series * from_bits(bits_of(shifted) << 23))


@inline
def _gated(x: Lanes, exponent: Lanes) -> Lanes:
    """x * sigmoid(gate), given the gate times -LOG2_E."""
    return x / (exp2(minimum(72.0, exponent)) + 1.0)


@inline
def sigmoid(x: Lanes) -> Lanes:
    return _gated(floats(1), x * -LOG2_E)


@inline
def softplus(x: Lanes) -> Lanes:
    """ln(1 + e^x), by the series of ln(1 + u) = 2 atanh(u / (2 + u))."""
    u = exp2(absolute(x) * -LOG2_E)
    z, series = u / (u + 2.0), floats(0)
    for n in range(13, 0, -2):
        series = fma(series, z * z, floats(2) / n)
    return fma(series, z, maximum(0.0, x))


@inline
def _gelu_erf(x: Lanes) -> Lanes:
    """By Abramowitz and Stegun's 7.1.26, whose error in erf is under 1.5e-7."""
    size = absolute(x)
    t = 1.0 / fma(size, 0.3275911 * 0.5**0.5, 1.0)
    series = fma(fma(fma(fma(t, 0.5307027145, -0.7265760135), t, 0.7107068705), t, -0.142248368), t, 0.127414796)
    return maximum(0.0, x) - size * t * series * exp2(x * x * (-0.5 * LOG2_E))


@inline
def activate(x: Lanes, activation: int, limit: float) -> Lanes:
    if activation == NO_ACTIVATION:
        return x
    if activation == GELU_TANH:
        return _gated(x, x * fma(x * x, -0.07135481627260025 * LOG2_E, -1.5957691216057308 * LOG2_E))
    if activation == GELU_ERF:
        return _gelu_erf(x)
    if activation == SILU:
        return _gated(x, x * -LOG2_E)
    if activation == CLAMPED_GATE:
        return _gated(minimum(limit, x), minimum(limit, x) * (-1.702 * LOG2_E))
    if activation == CLAMPED_UP:
        return maximum(-limit, minimum(limit, x)) + 1.0
    if activation == SOFT_CAP:  # limit * tanh(x / limit)
        growth = exp2(minimum(72.0, x * (2 * LOG2_E) / limit))
        return (growth - 1.0) / (growth + 1.0) * limit
    return maximum(0.0, x)


@inline
def pair_bfloats(low: Lanes, high: Lanes) -> Lanes:
    """Words that hold two floats each, both cut off to bfloat16."""
    return (bits_of(low) >> 16 & 0xFFFF) | (bits_of(high) & -0x10000)
