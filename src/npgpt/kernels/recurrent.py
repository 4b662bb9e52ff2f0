"""The layers that have a recurrent state: a causal convolution, and the gated delta rule.

Both go token by token, so that the bits don't depend on how a sequence is cut. A run's tokens follow those that it
replays from its source. A value head's state holds, each part in whole vectors:

    S             [panels of value dimensions][key dimension][16]
    provisional   [token][its factors, its key, its value]
"""

from typing import Any

from npgpt.kernels.calls import CHANNELS, Convolve, Delta, Run
from npgpt.kernels.dsl.functions import LOG2_E, activate, exp2, sigmoid, softplus
from npgpt.kernels.dsl.jit import Lanes, Pointer, inline, kernel, struct_reader
from npgpt.kernels.dsl.memory import (
    address_of,
    clear,
    load,
    opaque,
    prefetch,
    prefetch_bytes,
    store,
    to_longs,
    to_singles,
)
from npgpt.kernels.dsl.vector import floats, fma, lane, lane_numbers, reduce_sum, sqrt, where_less
from npgpt.weights.format import PANEL

_read_run, _RUN_FIELDS = struct_reader(Run), len(Run._fields)
_DECAY, _BETA, _KEY_GAIN, _QUERY_GAIN, _KEY, _VALUE = range(6)  # a token's factors; then two addresses, as int64s
_UNROLL = 4


@inline
def _row(run: Any, token: int) -> int:
    return run.unwanted_row + token if token < run.unwanted else run.wanted_row + token - run.unwanted


@inline
def _copy(target: Pointer, source: Pointer, count: int) -> None:
    for at in range(0, count, PANEL):
        store(target + at, load(source + at))


@kernel(Convolve)
def convolve_kernel(a: Any, item: int, last: int, part: int, scratch: Pointer) -> None:
    run, rows, first = _read_run(a.runs + item * _RUN_FIELDS), to_longs(scratch), part * CHANNELS
    earlier, stop = a.taps - 1 + run.replayed, min(first + CHANNELS, a.channels)
    for n in range(earlier):
        rows[n] = address_of(a.zeros if run.source < 0 else a.states + (run.source * a.page_stride + n * a.channels))
    for token in range(run.tokens):
        rows[earlier + token] = address_of(a.x + _row(run, token) * a.x_stride)
    for token in range(run.tokens):
        out, later = a.out + _row(run, token) * a.x_stride, to_singles(rows[earlier + min(token + 2, run.tokens - 1)])
        for at in range(first, stop, PANEL):
            prefetch(later + at)
            y = load(a.bias + at)
            for tap in range(a.taps):
                x = load(to_singles(rows[run.replayed + token + tap]) + at)
                y = fma(x, load(a.weights + (tap * a.channels + at)), y)
            store(out + at, activate(y, a.activation, 0.0))
    kept = a.taps - 1 + run.provisional
    for n in range(kept):
        source = to_singles(rows[earlier + run.tokens - kept + n]) + first
        _copy(a.states + (run.target * a.page_stride + n * a.channels + first), source, stop - first)


@inline
def _inverse_length(head: Pointer, size: int) -> Lanes:
    squares = floats(0)
    for at in range(0, size, PANEL):
        x = where_less(lane_numbers(), size - at, load(head + at), 0.0)
        squares = fma(x, x, squares)
    return 1.0 / floats(sqrt(lane(floats(reduce_sum(squares)) + 1e-6, 0)))


@inline
def _describe_token(a: Any, head: int, row: int, token: Pointer) -> None:
    """Keys and queries stay as they are: the factors that normalise them go on what they are multiplied with."""
    qkv, gates, keys = a.qkv + row * a.qkv_stride, a.gates + (row * a.gates_stride + head), a.key_heads * a.key_size
    query = qkv + head * a.key_heads // a.value_heads * a.key_size
    step = softplus(floats(gates[a.value_heads]) + a.step_bias[head])
    token[_DECAY] = lane(exp2(step * a.decays[head] * -LOG2_E), 0)
    token[_BETA] = lane(sigmoid(floats(gates[0])), 0)
    token[_KEY_GAIN] = lane(_inverse_length(query + keys, a.key_size), 0)
    token[_QUERY_GAIN] = lane(_inverse_length(query, a.key_size) / sqrt(lane(floats(a.key_size), 0)), 0)
    to_longs(token)[_KEY] = address_of(query + keys)
    to_longs(token)[_VALUE] = address_of(qkv + (2 * keys + head * a.value_size))


@inline
def _advance(
    size: int, states: tuple[Pointer, Pointer, bool], vectors: tuple[Pointer, ...], decay: Lanes, change: Lanes
) -> tuple[Lanes, Lanes]:
    """Update a panel of S. Returns its products with the token's query and with the next token's key."""
    (old, new, prefetching), (key, query, next_key), out, recalled = states, vectors, floats(0), floats(0)

    def update(k: int, out: Lanes, recalled: Lanes) -> tuple[Lanes, Lanes]:
        s = fma(change, key[k], load(old + k * PANEL) * decay)
        store(new + k * PANEL, s)
        return fma(s, query[k], out), fma(s, next_key[k], recalled)

    for turn in range(size // _UNROLL):
        for n in range(_UNROLL):
            out, recalled = update(turn * _UNROLL + n, out, recalled)
        for n in range(_UNROLL if prefetching else 0):  # the next panel
            prefetch(old + (size + turn * _UNROLL + n) * PANEL)
            prefetch(new + (size + turn * _UNROLL + n) * PANEL)
    for k in range(size // _UNROLL * _UNROLL, size):
        out, recalled = update(k, out, recalled)
    return out, recalled


@inline
def _run_panel(a: Any, run: Any, head: int, d: int, states: tuple[Pointer, Pointer, Pointer], tokens: Pointer) -> None:
    """Take the 16 value dimensions from `d` on through all of a run's tokens."""
    (state, target, spare), size, count = states, a.key_size, run.replayed + run.tokens
    settled, recalled, key = count - run.provisional, floats(0), to_singles(to_longs(tokens)[_KEY])
    if run.source < 0:
        state = target
        clear(state, size * PANEL)
    elif not settled:
        _copy(target, state, size * PANEL)
    for k in range(size):
        recalled = fma(load(state + k * PANEL), key[k], recalled)
    for n in range(count):
        token, following = tokens + n * PANEL, to_longs(tokens + min(n + 1, count - 1) * PANEL)
        next_key, later = to_singles(following[_KEY]), to_longs(tokens + min(n + 2, count - 1) * PANEL)
        query, new = key + (0 if n < run.replayed else -a.key_heads * size), target if n < settled else spare
        prefetch_bytes(to_singles(later[_KEY]), 4 * size)
        prefetch_bytes(next_key + -a.key_heads * size, 4 * size)
        prefetch(to_singles(later[_VALUE]) + d)
        decay, value = floats(token[_DECAY]), load(to_singles(to_longs(token)[_VALUE]) + d)
        change = (value - recalled * (decay * token[_KEY_GAIN])) * (token[_BETA] * token[_KEY_GAIN])
        if n:  # two loops: with a branch inside one, the sums would wait for all of its updates
            out, recalled = _advance(size, (state, new, False), (key, query, next_key), decay, change)
        else:
            out, recalled = _advance(size, (state, new, True), (key, query, next_key), decay, change)
        state, key = new, next_key
        if n >= run.replayed:
            row = a.out + (_row(run, n - run.replayed) * a.out_stride + head * a.value_size + d)
            whole = a.value_size - d
            store(row if whole >= PANEL else spare + size * PANEL, out * token[_QUERY_GAIN])
            for at in range(opaque(whole if whole < PANEL else 0)):  # the next head may be another thread's
                row[at] = spare[size * PANEL + at]


@kernel(Delta)
def delta_kernel(a: Any, item: int, last: int, part: int, scratch: Pointer) -> None:
    run, head, split = _read_run(a.runs + item * _RUN_FIELDS), part // a.splits, part % a.splits
    source = a.states + (run.source * a.page_stride + head * a.head_stride)
    target = a.states + (run.target * a.page_stride + head * a.head_stride)
    panels, keys = (a.value_size + PANEL - 1) // PANEL, (a.key_size + PANEL - 1) // PANEL * PANEL
    matrix, record = panels * a.key_size * PANEL, PANEL + keys + panels * PANEL
    count, tokens = run.replayed + run.tokens, scratch + (a.key_size + 1) * PANEL
    for n in range(run.replayed):
        kept, token = source + (matrix + n * record), tokens + n * PANEL
        store(token, load(kept))
        to_longs(token)[_KEY], to_longs(token)[_VALUE] = address_of(kept + PANEL), address_of(kept + (PANEL + keys))
    for n in range(run.tokens):
        _describe_token(a, head, _row(run, n), tokens + (run.replayed + n) * PANEL)
    for panel in range(panels * split // a.splits, panels * (split + 1) // a.splits):
        at = panel * a.key_size * PANEL
        _run_panel(a, run, head, panel * PANEL, (source + at, target + at, scratch), tokens)
    for n in range(0 if split else run.provisional):
        kept, token = target + (matrix + n * record), tokens + (count - run.provisional + n) * PANEL
        store(kept, where_less(lane_numbers(), _KEY, load(token), 0.0))
        _copy(kept + PANEL, to_singles(to_longs(token)[_KEY]), keys)
        _copy(kept + (PANEL + keys), to_singles(to_longs(token)[_VALUE]), panels * PANEL)
