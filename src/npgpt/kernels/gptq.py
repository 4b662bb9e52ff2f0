"""Rounds weights to npgpt's own formats, by GPTQ with a search for each group's scale. A vector's lanes are 16 rows.

With errors e = weights - scale x values, the cost of a row is the sum over its inputs k of

    importance[k] x (e[k] + feedback[k] . e)^2

where feedback[k] reaches only earlier inputs. So a group, once the groups before it are rounded, has fixed targets,
which scale x (values[k] + feedback[k] . values) is to meet. Each trial scale chooses the values one by one.
"""

from typing import Any

from npgpt.kernels.calls import TRIALS_AT_ONCE, QuantiseWeights
from npgpt.kernels.dsl.functions import HADAMARD_GAIN, round_to_int
from npgpt.kernels.dsl.jit import Lanes, Pointer, inline, kernel
from npgpt.kernels.dsl.memory import float_registers, load, opaque, present, store, to_halves
from npgpt.kernels.dsl.vector import absolute, floats, fma, ints, maximum, minimum, to_floats, where_less
from npgpt.kernels.simd import isa
from npgpt.kernels.tiles import accumulator
from npgpt.kernels.weights import unpacker
from npgpt.weights.format import FLOAT32, GROUP, HALF_GROUP_BUDGET, INT4, INT8, PANEL, TILE, Format

_LARGEST_SCALE = 65504.0  # in float16
_MOST_ROUNDED_UP = 3  # by how much the size of an INT4 level can exceed that of a number which rounds to it
_FLATTEST = -INT4.table[0] * (GROUP // 2) / HALF_GROUP_BUDGET  # the least ratio of largest to mean size that fits
_LEVELS_ZERO, _INT8_ZERO = INT4.zero_point, INT8.zero_point
_TRIAL = (GROUP + 2) * PANEL  # floats of scratch memory: a group's values, then what each half has left of its budget

_look_up = isa().look_up


@inline
def _hadamard_columns(column: Pointer) -> None:
    """The Walsh-Hadamard transform of each lane of GROUP vectors."""
    for level in range(opaque(6)):
        distance = 1 << level
        for pair in range(opaque(GROUP // 2)):
            low = column + (pair + (pair & -distance)) * PANEL
            x, y = load(low), load(low + distance * PANEL)
            store(low, x + y)
            store(low + distance * PANEL, x - y)


@inline
def _smooth(a: Any, column: Pointer, group: int, bias_correction: Pointer) -> None:
    """Centre, scale and rotate a group of unpacked weights."""
    correction = load(bias_correction)
    for k in range(group * GROUP, group * GROUP + opaque(GROUP)):
        weight = floats(0)
        if k < a.columns:
            weight = load(column + k % GROUP * PANEL) * a.gain - a.mean_row[k]
            correction = fma(weight, a.shift[k], correction)
            weight = weight * a.inverse_scale[k] * (1 / HADAMARD_GAIN)
        store(column + k % GROUP * PANEL, weight)
    store(bias_correction, correction)
    _hadamard_columns(column)


@inline
def _reciprocal(x: Lanes) -> Lanes:
    return where_less(absolute(x), 1e-30, 0.0, 1.0 / x)


@inline
def _int4_code(x: Lanes) -> Lanes:
    """The code of the nearest level. Three lines map the midpoints between the levels to those between the codes."""
    low, middle, high = fma(x, 1 / 3, 19 / 3), fma(x, 1 / 2, 8.0), fma(x, 2 / 7, 143 / 14)
    return round_to_int(minimum(minimum(maximum(maximum(low, 0.0), middle), high), 15.0))


@inline
def _extreme(column: Pointer, flattest: float) -> Lanes:
    """A group's weight of largest size, made at least `flattest` times the mean size in either half."""
    extreme, first, second = floats(0), floats(0), floats(0)
    for quad in range(opaque(GROUP // 4)):
        for k in range(4):
            weight = load(column + (4 * quad + k) * PANEL)
            extreme = where_less(absolute(extreme), absolute(weight), weight, extreme)
            first, second = (first + absolute(weight), second) if k < 2 else (first, second + absolute(weight))
    size = maximum(absolute(extreme), maximum(first, second) * flattest * (2 / GROUP))
    return where_less(extreme, 0.0, 0.0 - size, size)


@inline
def _round_int8(column: Pointer, values: Pointer) -> Lanes:
    """Write a group's values, and return its scale."""
    scale = _extreme(column, 0.0) * (1 / 127)
    per_step = _reciprocal(scale)
    for k in range(opaque(GROUP)):
        store(values + k * PANEL, to_floats(round_to_int(load(column + k * PANEL) * per_step)))
    return scale


@inline
def _try_scales(a: Any, n: int, targets: Pointer, per_step: Pointer, trials: Pointer, sums: Pointer) -> None:
    """Choose the values of the `n`th group at several scales, and add up what least squares needs of each."""
    feedback, carried = a.feedback + (n * GROUP * a.span + n * GROUP % a.span), float_registers()
    for t in range(TRIALS_AT_ONCE):
        sums[2 * t], sums[2 * t + 1] = floats(0), floats(1e-30)
        for half in range(2):
            store(trials + (t * _TRIAL + (GROUP + half) * PANEL), floats(HALF_GROUP_BUDGET - _MOST_ROUNDED_UP))
    for k in range(opaque(GROUP)):
        for t in range(TRIALS_AT_ONCE):
            carried[t] = floats(0)
        for j in range(k if present(a.feedback) else 0):
            for t in range(TRIALS_AT_ONCE):
                carried[t] = fma(load(trials + (t * _TRIAL + j * PANEL)), feedback[k * a.span + j], carried[t])
        target, importance = load(targets + k * TILE), a.importance[n * GROUP + k]
        for t in range(TRIALS_AT_ONCE):
            budget = trials + (t * _TRIAL + (GROUP + k // 2 % 2) * PANEL)
            wanted = minimum(maximum(target * per_step[t] - carried[t], 0.0 - load(budget)), load(budget))
            value = to_floats((_look_up(load(a.levels), _int4_code(wanted)) & 255) - _LEVELS_ZERO)
            store(trials + (t * _TRIAL + k * PANEL), value)
            store(budget, maximum(load(budget) - absolute(value), 0.0))
            reached = value + carried[t]
            sums[2 * t] = fma(reached, target * importance, sums[2 * t])
            sums[2 * t + 1] = fma(reached, reached * importance, sums[2 * t + 1])


@inline
def _round_int4(a: Any, n: int, column: Pointer, targets: Pointer, values: Pointer) -> Lanes:
    """Write the `n`th group's values, and return its scale. The trials' memory follows the values."""
    per_step, sums, trials = float_registers(), float_registers(), values + _TRIAL
    per_extreme, best, best_gain = _reciprocal(_extreme(column, _FLATTEST)), floats(0), floats(0)
    for k in range(opaque(GROUP)):
        store(values + k * PANEL, floats(0))
    for first in range(0, a.trials, TRIALS_AT_ONCE):
        for t in range(TRIALS_AT_ONCE):
            per_step[t] = per_extreme * a.stretches[first + t]
        _try_scales(a, n, targets, per_step, trials, sums)
        for t in range(TRIALS_AT_ONCE):
            scale = sums[2 * t] / sums[2 * t + 1]
            gain = scale * sums[2 * t]  # the cost is a constant less this
            for at in range(0, opaque(GROUP) * PANEL, PANEL):
                store(values + at, where_less(best_gain, gain, load(trials + (t * _TRIAL + at)), load(values + at)))
            best, best_gain = where_less(best_gain, gain, scale, best), maximum(gain, best_gain)
    return best


@inline
def _pack(out: Pointer, bits: int, values: Pointer, scale: Lanes, column: Pointer) -> None:
    """Write a group's codes and scale, and leave its errors in place of its weights."""
    in_word, words = 32 // bits, 2 * bits
    store(to_halves(out + words * PANEL), minimum(maximum(scale, -_LARGEST_SCALE), _LARGEST_SCALE))
    scale = load(to_halves(out + words * PANEL))
    for word in range(words):
        packed = ints(0)
        for place in range(in_word):
            at = (word * in_word + place) * PANEL
            value = load(values + at)
            code = _int4_code(value) if bits == 4 else round_to_int(value) + _INT8_ZERO
            packed = packed + (code << (place % 4 * 8 + place // 4 * 4))
            store(column + at, load(column + at) - scale * value)
        store(out + word * PANEL, packed)


def quantise_weights_kernel(source: Format) -> Any:
    unpack, accumulate = unpacker(source), accumulator(FLOAT32)

    @kernel(QuantiseWeights, source.element)
    def quantise_weights(a: Any, first: int, last: int, tile: int, errors: Pointer) -> None:
        """`errors` is a tile of a float matrix: the span's errors so far, then the weights of the group in hand."""
        groups, panel_size = (a.columns + GROUP - 1) // GROUP, a.span * PANEL
        targets = errors + 2 * panel_size
        values = targets + GROUP * TILE
        for n in range(groups):
            group, before = a.order[n], n * GROUP % a.span
            for p in range(opaque(2)):
                panel, column = 2 * tile + p, errors + (p * panel_size + before * PANEL)
                unpack(column, a.weights + panel * a.panel_stride, a.traits, group, a.columns)
                _smooth(a, column, group, a.bias_correction + panel * PANEL)
                for k in range(opaque(GROUP)):
                    store(targets + (k * TILE + p * PANEL), load(column + k * PANEL))
            if present(a.feedback):
                shares = a.feedback + n * GROUP * a.span, a.span, GROUP
                accumulate((targets, TILE), (errors, panel_size), shares, GROUP, before + GROUP, (0, 0), 8)
            for p in range(opaque(2)):
                panel, column = 2 * tile + p, errors + (p * panel_size + before * PANEL)
                if a.bits == 4:
                    scale = _round_int4(a, n, column, targets + p * PANEL, values)
                else:
                    scale = _round_int8(column, values)
                out = a.out + (panel * groups + group) * (2 * a.bits * PANEL + PANEL // 2)
                _pack(out, a.bits, values, scale, column)

    return quantise_weights
