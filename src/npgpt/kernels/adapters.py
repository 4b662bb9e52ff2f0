"""The products of adapters that are not merged: A in a kernel of its own, and B within the base's matmul.

Both multiply one panel by a bundle of rows that share an adapter. Each output is one running sum, as in a matmul.
"""

from typing import Any

from npgpt.kernels import calls
from npgpt.kernels.calls import BUNDLE, BUNDLE_ADAPTER, BUNDLE_FIELDS, FACTOR_COUNT, FACTOR_FIELDS
from npgpt.kernels.dsl.jit import Pointer, inline, kernel
from npgpt.kernels.dsl.memory import float_registers, load, prefetch, store, to_bfloats, to_halves, to_singles
from npgpt.kernels.dsl.vector import floats, fma
from npgpt.weights.format import PANEL, TILE

_AHEAD = 48  # inputs, for prefetching. In B that is a later panel, which then arrives during the base's products


@inline
def _add_products(totals: Pointer, weights: Pointer, count: int, x: Pointer, stride: int, bundle: Pointer) -> None:
    for k in range(count):
        prefetch(weights + (k + _AHEAD) * PANEL)
        column = load(weights + k * PANEL)
        for t in range(BUNDLE):
            totals[t] = fma(column, (x + bundle[t] * stride)[k], totals[t])


@inline
def _multiply(totals: Pointer, factor: Pointer, x: Pointer, stride: int, bundle: Pointer) -> None:
    weights, count, x = factor[calls.FACTOR_WEIGHTS], factor[FACTOR_COUNT], x + factor[calls.FACTOR_FIRST]
    for t in range(BUNDLE):
        totals[t] = floats(0)
    if factor[calls.FACTOR_TYPE] == calls.BFLOAT16_SCALES:
        _add_products(totals, to_bfloats(weights), count, x, stride, bundle)
    elif factor[calls.FACTOR_TYPE] == calls.FLOAT16_SCALES:
        _add_products(totals, to_halves(weights), count, x, stride, bundle)
    else:
        _add_products(totals, to_singles(weights), count, x, stride, bundle)


@kernel(calls.Reduce)
def reduce_kernel(a: Any, first: int, last: int, panel: int, scratch: Pointer) -> None:
    bundle, totals = a.bundles + first * BUNDLE_FIELDS, float_registers()
    entry = bundle[BUNDLE_ADAPTER] * a.panels + panel
    if bundle[0] < a.tokens[0]:
        _multiply(totals, a.factors + entry * FACTOR_FIELDS, a.x, a.x_stride, bundle)
        for t in range(BUNDLE):
            store(a.out + (bundle[t] * a.out_stride + panel * PANEL), totals[t] * load(a.scales + entry * PANEL))


@inline
def start_sums(a: Any, sums: Pointer, panel: int, first: int, last: int) -> None:
    """Start a matmul's sums for one panel, of the tokens from `first` to `last` that have an adapter, with B's."""
    totals = float_registers()
    for index in range(a.bundle_count[0]):
        bundle = a.bundles + index * BUNDLE_FIELDS
        factor = a.factors + (bundle[BUNDLE_ADAPTER] * 2 * a.tiles + panel) * FACTOR_FIELDS
        prefetch(factor + 4 * FACTOR_FIELDS)
        if factor[FACTOR_COUNT] and bundle[0] < last and bundle[BUNDLE - 1] >= first:
            _multiply(totals, factor, a.reduced, a.reduced_stride, bundle)
            for t in range(BUNDLE):
                if first <= bundle[t] < last:
                    store(sums + (bundle[t] - first) * TILE, totals[t] * (1 / a.gain))
