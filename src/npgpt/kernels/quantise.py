"""Rounds activations to int8, before each matmul of codes; or splits them, for bfloat16 weights on AMX."""

from collections.abc import Callable
from typing import Any

from npgpt.kernels import calls
from npgpt.kernels.calls import RUN_SCALE, RUN_START, RUN_SUM, RUN_WORDS, TERMS, X_CODES, X_SCALE, X_START
from npgpt.kernels.dsl.functions import HADAMARD_GAIN, hadamard, pair_bfloats, round_to_int
from npgpt.kernels.dsl.jit import Lanes, Pointer, inline, kernel
from npgpt.kernels.dsl.memory import (
    float_registers,
    load,
    prefetch_bytes,
    present,
    store,
    to_bytes,
    to_singles,
    to_words,
)
from npgpt.kernels.dsl.vector import (
    absolute,
    floats,
    fma,
    from_bits,
    int_lane,
    lane,
    lane_swap,
    maximum,
    reduce_max,
    reduce_sum,
    swap_neighbours,
    to_floats,
)
from npgpt.kernels.simd import isa
from npgpt.kernels.tiles import code_words, group_stride
from npgpt.weights.format import GROUP, PANEL, Format

_VECTORS = GROUP // PANEL


@inline
def rotate_group(group: Pointer, values: tuple[Lanes, Lanes, Lanes, Lanes], paired: bool) -> float:
    """Store the Hadamard transform of a group, and return its largest size, or that of two neighbours' sum."""
    a, b, c, d = rotated = hadamard(*values)
    for v, value in enumerate(rotated):
        store(group + v * PANEL, value)
    largest = maximum(maximum(absolute(a), absolute(b)), maximum(absolute(c), absolute(d)))
    if paired:
        for value in rotated:
            largest = maximum(absolute(value + swap_neighbours(value)), largest)
    return reduce_max(maximum(1e-30, largest))  # not finite if any value is not, which the codes would hide


@inline
def round_group(out: Pointer, group: Pointer, top: float, gain: float) -> None:
    """Write a rotated group's scale and int8 codes, given 127 / top. Its starting word is left to the caller."""
    for v in range(_VECTORS):
        store(to_bytes(out + X_CODES) + v * PANEL, round_to_int(load(group + v * PANEL) * gain))
    to_singles(out)[X_SCALE] = lane(floats(top) * (1 / (127 * HADAMARD_GAIN)), 0)


@inline
def quantise_group(out: Pointer, group: Pointer) -> None:
    """Both steps, on a group that may be overwritten."""
    values = load(group), load(group + PANEL), load(group + 2 * PANEL), load(group + 3 * PANEL)
    top = rotate_group(group, values, False)
    round_group(out, group, top, lane(127.0 / floats(top), 0))


def _starts(format: Format) -> Callable[[Pointer], Lanes]:
    """`starts(x)` readies a group's codes for the matmul. Each lane of its result is the starting word of its run."""
    product, midpoint, run = isa().PRODUCTS.of(format), format.midpoint, format.run
    prepare, add = product.prepare, product.add
    swap_1, swap_2, swap_4, swap_8 = map(lane_swap, (1, 2, 4, 8))

    @inline
    def starts(x: Pointer) -> Lanes:
        words = prepare(x, midpoint)
        words = add(words, swap_1(words))
        words = add(words, swap_2(words))
        words = add(words, swap_4(words)) if run > 16 else words
        return add(words, swap_8(words)) if run > 32 else words

    return starts


@kernel(calls.RoundActivations)
def _split_activations_kernel(a: Any, first: int, last: int, part: int, scratch: Pointer) -> None:
    for token in range(first, last):
        for half in range((a.width + GROUP - 1) // GROUP * 2):
            x = a.x + (token * a.x_stride + half * 2 * PANEL)
            out = a.out + ((half // 2 * a.tokens[0] + token) * 2 + half % 2) * TERMS * PANEL
            low, high = load(x), load(x + PANEL)
            for term in range(TERMS):
                pairs = pair_bfloats(low, high)
                store(out + term * PANEL, pairs)
                low, high = low - from_bits(pairs << 16), high - from_bits(pairs & -0x10000)


def round_activations_kernel(format: Format) -> Any:
    if not format.coded:
        return _split_activations_kernel
    starts, words, runs_start = _starts(format), group_stride(format), code_words(format)
    length, runs = format.run, GROUP // format.run

    @inline
    def round_term(out: Pointer, x: Pointer, remainder: Pointer, not_finite: Lanes) -> float:
        """Write one term of a group but for its starting words, and what it leaves. Returns its largest size."""
        about, largest = out + runs_start, floats(0)
        for run in range(runs):
            sizes, sums = floats(1e-30), floats(0)
            for at in range(run * length, (run + 1) * length, PANEL):
                sizes = maximum(sizes, absolute(load(x + at)))
            top = floats(reduce_max(sizes))
            largest, gain, scale = maximum(largest, top), 127.0 / top, fma(top, 1 / 127, not_finite)
            for at in range(run * length, (run + 1) * length, PANEL):
                codes = round_to_int(load(x + at) * gain)
                store(to_bytes(out) + at, codes)
                store(remainder + at, load(x + at) - to_floats(codes) * scale)
                sums = sums + to_floats(codes)
            to_singles(about)[run * RUN_WORDS + RUN_SCALE] = lane(scale, 0)
            to_singles(about)[run * RUN_WORDS + RUN_SUM] = lane(scale * reduce_sum(sums), 0)
        return lane(largest, 0)

    @kernel(calls.RoundActivations)
    def round_activations(a: Any, first: int, last: int, part: int, scratch: Pointer) -> None:
        groups, stride = (a.width + GROUP - 1) // GROUP, a.tokens[0] * words
        for token in range(first, last):
            x, sizes = a.x + token * a.x_stride, floats(0)
            for at in range(0, a.width, PANEL):
                sizes = sizes + absolute(load(x + at))
            outlier = floats(reduce_sum(sizes)) * calls.OUTLIER / a.width
            for g in range(groups):
                out = a.out + (2 * g * stride + token * words)
                if round_term(out, x + g * GROUP, scratch, outlier * 0.0) > lane(outlier, 0):
                    round_term(out + stride, scratch, scratch, floats(0))
                    out[words - 1] = 2
                else:
                    for word in range(runs_start, words):
                        out[stride + word] = 0
                    out[words - 1] = 1
            for g in range(groups):  # later, since a vector can't be loaded quickly from bytes that were just stored
                out = a.out + (2 * g * stride + token * words)
                for term in range(out[words - 1]):
                    starting, about = starts(out + term * stride), out + (term * stride + runs_start)
                    for run in range(runs):
                        about[run * RUN_WORDS + RUN_START] = int_lane(starting, run * length // 4)

    return round_activations


def quantise_activations_kernel(format: Format) -> Any:
    starts, words, paired = _starts(format), group_stride(format), format.paired

    @kernel(calls.QuantiseActivations)
    def quantise_activations(a: Any, first: int, last: int, part: int, scratch: Pointer) -> None:
        """It takes each step for a vector's worth of groups before the next step, so that their latencies overlap."""
        values, stride = float_registers(), a.tokens[0] * words
        tops, gains, places, rotated = scratch, scratch + PANEL, to_words(scratch + 2 * PANEL), scratch + GROUP
        g = part
        while first == 0 and g < a.groups:  # after a pass through all the weights, these are in no cache
            prefetch_bytes(a.shift + g * GROUP, 4 * GROUP)
            prefetch_bytes(a.scale + g * GROUP, 4 * GROUP)
            g += a.parts
        token, g = first, part
        while token < last:
            count = 0
            while count < PANEL and token < last:
                own = a.experts[token] * a.groups * GROUP if present(a.experts) else 0
                x, shift, scale = a.x + token * a.x_stride, a.shift + own, a.scale + own
                for v in range(_VECTORS):
                    at = g * GROUP + v * PANEL
                    values[v] = (load(x + at) - load(shift + at)) * load(scale + at)
                group = values[0], values[1], values[2], values[3]
                tops[count] = rotate_group(rotated + count * GROUP, group, paired)
                places[count] = g * stride + token * words
                count += 1
                token, g = (token, g + a.parts) if g + a.parts < a.groups else (token + 1, part)
            store(gains, 127.0 / load(tops))
            for n in range(count):
                round_group(a.out + places[n], rotated + n * GROUP, tops[n], gains[n])
            for n in range(count):
                a.out[places[n] + X_START] = int_lane(starts(a.out + (places[n] + X_CODES)), 0)
        for token in range(first, last if present(a.mean_row) else first):
            offset = floats(0)
            for at in range(0, a.groups * GROUP, PANEL):
                offset = fma(load(a.x + (token * a.x_stride + at)), load(a.mean_row + at), offset)
            to_singles(a.out)[a.groups * stride + token * words + X_SCALE] = reduce_sum(offset)

    return quantise_activations
