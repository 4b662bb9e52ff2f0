"""Rounds packed weights to an integer format. A vector's lanes are 16 rows, each looking for its own best scale."""

from typing import Any

from npgpt.kernels.calls import GROUP, PANEL, Quantise
from npgpt.kernels.functions import SPREAD, nearest
from npgpt.kernels.jit import Pointer, Vector, inline, kernel
from npgpt.kernels.memory import load, opaque, store, to_halves
from npgpt.kernels.vector import absolute, floats, fma, ints, maximum, minimum, to_floats, where_less
from npgpt.kernels.weights import RUN, reader

# A group's largest weight is tried at these multiples of the most negative code: first, step, count.
_STRETCHES_4 = 0.86, 0.045, 10
_STRETCHES_8 = 127 / 128, 0.0, 1


@inline
def _rotate(column: Pointer) -> None:
    """The Walsh-Hadamard transform of each lane of GROUP vectors."""
    for level in range(opaque(6)):
        distance = 1 << level
        for pair in range(opaque(GROUP // 2)):
            low = column + (pair + (pair & -distance)) * PANEL
            x, y = load(low), load(low + distance * PANEL)
            store(low, x + y)
            store(low + distance * PANEL, x - y)


@inline
def _code(weight: Vector, per_step: Vector, half: int) -> Vector:
    return nearest(minimum(maximum(weight * per_step, -half), half - 1))


@inline
def _reciprocal(x: Vector) -> Vector:
    return where_less(absolute(x), 1e-30, 0.0, 1.0 / x)


@inline
def _best_scale(column: Pointer, half: int) -> Vector:
    extreme = floats(0)
    for k in range(opaque(GROUP)):
        weight = load(column + k * PANEL)
        extreme = where_less(absolute(extreme), absolute(weight), weight, extreme)
    first, step, count = _STRETCHES_4 if half == 8 else _STRETCHES_8
    best, best_gain = floats(0), floats(0)
    for trial in range(opaque(count)):
        per_step = _reciprocal(extreme) * -half * fma(trial, step, first)
        agreement, squares = floats(0), floats(1e-30)
        for k in range(opaque(GROUP)):
            weight = load(column + k * PANEL)
            code = to_floats(_code(weight, per_step, half))
            agreement, squares = fma(code, weight, agreement), fma(code, code, squares)
        scale = agreement / squares  # by least squares; the squared error is a constant less scale x agreement
        best, best_gain = where_less(best_gain, scale * agreement, scale, best), maximum(best_gain, scale * agreement)
    return minimum(maximum(best, -65504.0), 65504.0)


def quantise_kernel(format: str) -> Any:
    element, *_, read = reader(format)

    @kernel(Quantise, element)
    def quantise(a: Any, first: int, last: int, panel: int, column: Pointer) -> None:
        half, in_word, groups = 1 << a.bits - 1, 32 // a.bits, (a.columns + GROUP - 1) // GROUP
        words = GROUP // in_word
        weights, moved = a.weights + panel * a.panel_stride, floats(0)
        for g in range(groups):
            for k in range(g * GROUP, g * GROUP + opaque(GROUP)):
                weight = floats(0)
                if k < a.columns:
                    weight = read(weights, k // RUN, k % RUN) * a.gain - a.common[k]
                    moved = fma(weight, a.shift[k], moved)
                    weight = weight * a.per_scale[k] / SPREAD
                store(column + k % GROUP * PANEL, weight)
            _rotate(column)
            out = a.out + (panel * groups + g) * (words * PANEL + PANEL // 2)
            store(to_halves(out + words * PANEL), _best_scale(column, half))
            per_step = _reciprocal(load(to_halves(out + words * PANEL)))
            for word in range(words):
                packed = ints(0)
                for place in range(in_word):
                    code = _code(load(column + (word * in_word + place) * PANEL), per_step, half)
                    packed = packed + ((code + half) << (place % 4 * 8 + place // 4 * 4))
                store(out + word * PANEL, packed)
        store(a.moved + panel * PANEL, moved)

    return quantise
