"""Runs a few operations on either backend, on random weights."""

from contextlib import closing
from typing import Any, NamedTuple

import numpy as np

from npgpt.backends.cache_layout import PAGE, CacheLayout
from npgpt.backends.native.backend import NativeBackend
from npgpt.backends.native.team import Team
from npgpt.backends.numpy.backend import NumpyBackend
from npgpt.backends.ops import ModelDims, Stage
from npgpt.backends.step import MAX_ROWS, Span, State
from npgpt.system.arrays import ceil_div, round_up
from npgpt.weights.format import FORMATS, HALF_GROUP_BUDGET, INT4, to_bfloat16
from npgpt.weights.matrix import Codes, Matrix

# Every format but the many grouped ones, of which these have each trait.
TRIED_FORMATS = [name for name in FORMATS if "_g" not in name]
TRIED_FORMATS += ["q4_g128_float16_zeros", "q4_g64_bfloat16", "q8_g32_float32_zeros", "q3_g128_float16_zeros"]
PAGES = [7 * n % 25 for n in range(1, 25)]  # out of order, as in a cache that has been in use


class Network(NamedTuple):
    dims: ModelDims
    embed: Any
    block: Any
    head: Any = lambda ops, x: (x, None)


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def random_codes(rng, format, rows, columns):
    """Weights of about size 1, with every field that the format has."""
    fields, size = {}, 2.0 ** (1 - format.value_bits - 5 * format.multipliers)
    for name, field in format.fields.items():
        shape = rows, ceil_div(columns, field.span)
        if name in ("multipliers", "zeros"):
            half = 32 if format.multipliers else format.midpoint
            fields[name] = rng.integers(-half, half, shape, np.int8)
        elif format.scale_type == "exponent":
            fields[name] = rng.integers(-6, -2, shape, np.int8)
        else:
            values = normal(rng, *shape) * size
            fields[name] = to_bfloat16(values) if format.scale_type == "bfloat16" else values.astype(field.dtype)
    codes = rng.integers(0, 2**format.bits, (rows, columns), np.uint8)
    if format == INT4:  # where a half of a group would exceed its budget, its last values are zero
        halves = codes.reshape(rows, -1, 16, 2, 2)
        halves[np.abs(format.table)[halves].sum(4).cumsum(2) > HALF_GROUP_BUDGET] = format.table.index(0)
    return Codes(codes, **fields)


def random_matrix(rng, name, rows, columns):
    format = FORMATS[name]
    matrix = Matrix.empty(format, rows, columns, gain=0.5 if name == "q4_0" else 1.0)
    if format.coded:
        matrix.write(0, random_codes(rng, format, rows, round_up(columns, format.group) if format.rotated else columns))
    else:
        values = normal(rng, rows, columns)
        matrix.write(0, to_bfloat16(values) if name == "bfloat16" else values.astype(name))
    return matrix


def backend_of(kind, block, weights, width, blocks=1, threads=3, stage=None, **dims):
    """`block` takes the operations, the rows and its number."""
    dims = ModelDims(blocks, width, 1, 1, 2, vocab=1, context=PAGE * len(PAGES), **dims)
    network, stage = Network(dims, lambda ops: None, block), stage or Stage(range(blocks))
    arguments = network, weights, stage, CacheLayout.of(network, FORMATS["float32"], stage).with_pages(max(PAGES) + 1)
    return closing(NativeBackend(*arguments, Team(threads)) if kind == "native" else NumpyBackend(*arguments))


def attend(ops, qkv, attention, entry=0):
    ops.store_kv(qkv, attention, entry)
    return ops.attend(qkv, attention, entry)


def run(
    kind,
    block,
    weights,
    inputs,
    *,
    chunks=None,
    threads=3,
    embed=None,
    blocks=1,
    cache="float32",
    tuning=None,
    wanted=None,
):
    """The output of `block(ops, x)` for rows, or for ids if `embed(ops)` is given, fed in chunks of these sizes.

    With several `blocks`, the function also gets each one's number.
    """
    dims = ModelDims(blocks, 0 if embed else inputs.shape[1], 1, 1, 2, vocab=1, context=PAGE * len(PAGES))
    numbered = block if blocks > 1 else lambda ops, x, _: block(ops, x)
    network, stage = Network(dims, embed or (lambda ops: None), numbered), Stage(range(blocks), embed=bool(embed))
    arguments = network, weights, stage, CacheLayout.of(network, FORMATS[cache], stage).with_pages(max(PAGES) + 1)
    team = Team(threads)
    if tuning:
        team.kernel_set = team.kernel_set._replace(tuning=tuning)
    outputs, start = [], 0
    with closing(NativeBackend(*arguments, team) if kind == "native" else NumpyBackend(*arguments)) as backend:
        for size in chunks or [min(MAX_ROWS, len(inputs) - at) for at in range(0, len(inputs), MAX_ROWS)]:
            state = State(len(outputs) % 2, 1 - len(outputs) % 2)
            span = Span(inputs[start : start + size], start, start, [PAGES] * 3, wanted or size, state=state)
            outputs.append(backend.step([span]).hidden.copy())
            start += size
    return np.concatenate(outputs)


def assert_backends_agree(block, weights, inputs, *, chunks, tolerance=2e-5, **options):
    """Native matches NumPy, and gives the same bits however the tokens are chunked and on any number of threads."""
    expected, native = (run(kind, block, weights, inputs, **options) for kind in ("numpy", "native"))
    np.testing.assert_allclose(native, expected, rtol=0, atol=tolerance * np.abs(expected).max(), equal_nan=False)
    np.testing.assert_array_equal(
        run("native", block, weights, inputs, chunks=chunks, **options | {"threads": 1}), native
    )
