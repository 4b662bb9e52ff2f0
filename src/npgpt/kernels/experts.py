"""A mixture of experts, around its matmuls: routing tokens to experts, and summing what those give.

A token's experts are ranked by their logits, the lower number first in a tie, and summed in that order. So its output
does not depend on the other tokens.
"""

from typing import Any

from npgpt.kernels.calls import SEGMENT_EXPERT, SEGMENT_FIELDS, SEGMENT_FIRST, SEGMENT_LAST, Combine, Route
from npgpt.kernels.dsl.functions import LOG2_E, exp2
from npgpt.kernels.dsl.jit import Pointer, inline, kernel
from npgpt.kernels.dsl.memory import load, present, store, to_words
from npgpt.kernels.dsl.vector import floats, fma, lane, lane_numbers, reduce_sum, where_less
from npgpt.weights.format import PANEL


@inline
def _rank(logits: Pointer, experts: int, ranked: Pointer, chosen: int) -> None:
    """List the best experts, by insertion. Even logits that are NaN give `chosen` different ones."""
    for expert in range(experts):
        place = min(expert, chosen)
        while place and logits[expert] > logits[ranked[place - 1]]:
            if place < chosen:
                ranked[place] = ranked[place - 1]
            place -= 1
        if place < chosen:
            ranked[place] = expert


@inline
def _share(a: Any, logits: Pointer, ranked: Pointer, shares: Pointer, weights: Pointer) -> None:
    """The softmax of the chosen experts' logits, among themselves or among all."""
    everyone, chosen = floats(0), floats(0)
    for at in range(0, a.experts, PANEL):
        weight = where_less(lane_numbers(), a.experts - at, exp2((load(logits + at) - logits[ranked[0]]) * LOG2_E), 0.0)
        store(weights + at, weight)
        everyone = everyone + weight
    for choice in range(a.chosen):
        chosen = chosen + weights[ranked[choice]]
    total = chosen if a.renormalise else floats(reduce_sum(everyone))
    for choice in range(a.chosen):
        shares[choice] = lane(weights[ranked[choice]] / total * a.scales[ranked[choice]], 0)


@kernel(Route)
def route_kernel(a: Any, first: int, last: int, part: int, scratch: Pointer) -> None:
    """One chunk takes all the tokens. Until the choices are sorted, `expert_rows` holds their experts."""
    cursors, choices = to_words(scratch), a.tokens[0] * a.chosen
    for token in range(a.tokens[0]):
        logits, ranked = a.logits + token * a.logits_stride, a.expert_rows + token * a.chosen
        _rank(logits, a.experts, ranked, a.chosen)
        _share(a, logits, ranked, a.shares + token * a.chosen, scratch)
    for expert in range(a.experts):
        cursors[expert] = 0
    for choice in range(choices):
        cursors[a.expert_rows[choice]] += 1
    rows = segments = 0
    for expert in range(a.experts):
        end = rows + cursors[expert]
        cursors[expert] = rows
        while rows < end:
            segment, stop = a.segments + segments * SEGMENT_FIELDS, min(rows + a.longest_segment, end)
            segment[SEGMENT_EXPERT], segment[SEGMENT_FIRST], segment[SEGMENT_LAST] = expert, rows, stop
            rows, segments = stop, segments + 1
    for choice in range(choices):
        expert = a.expert_rows[choice]
        row = a.expert_rows[choice] = cursors[expert]
        cursors[expert] += 1
        a.sources[row], a.row_experts[row] = choice // a.chosen, expert
    a.counts[0], a.counts[1] = rows, segments


@kernel(Combine)
def combine_kernel(a: Any, first: int, last: int, part: int, scratch: Pointer) -> None:
    for token in range(first, last):
        for at in range(0, a.width, PANEL):
            y = floats(0)
            for choice in range(token * a.chosen, (token + 1) * a.chosen):
                y = fma(load(a.x + (a.expert_rows[choice] * a.x_stride + at)), a.shares[choice], y)
            here = token * a.x_stride + at
            store(a.out + here, y + load(a.add + here) if present(a.add) else y)
