"""Two cores rarely expose a race. So plans for many threads also run one chunk at a time, in shuffled order."""

import random

import numpy as np
import pytest

import npgpt
from npgpt.architectures.base import linear
from npgpt.backends.native import attention_cuts
from npgpt.backends.native.team import KERNEL, Team
from npgpt.backends.ops import AttentionSpec, Norm, Rotary
from npgpt.kernels import calls
from npgpt.system.arrays import aligned_zeros
from npgpt.weights.projection import Affine, Projection, Weights
from scripts.benchmarks import scaling
from tests.kernels import probe
from tests.support.tiny import TINY

IDS = np.random.default_rng(0).integers(300, size=120).tolist()


def run_shuffled(team, plan, first, last, pause=None):
    """`Team.run`, with scratch memory that is full of NaN at the start of each chunk."""
    scratch, table, order = aligned_zeros((team.scratch_floats,)), plan._table.tolist(), random.Random(last)
    rows = {plan.address + index * 8 * calls.ROW_FIELDS: row for index, row in enumerate(table)}
    for call, head in zip(plan.calls[first:last], table[first:last], strict=True):
        items = int(call.items[0])
        chunks = [(start, part) for start in range(0, items, call.block) for part in range(call.parts)]
        for start, part in order.sample(chunks, len(chunks)):
            scratch[:], row = np.nan, head
            while row:
                stop = min(start + call.block, items)
                KERNEL(row[calls.ROW_KERNEL])(row[calls.ROW_ARGUMENTS], start, stop, part, scratch.ctypes.data)
                row = rows.get(row[calls.ROW_FUSED])


@pytest.fixture(params=[2, 7, 64, 256, -7, -64], ids=lambda n: f"{abs(n)}{'-shuffled' * (n < 0)}")
def threads(request, monkeypatch):
    if request.param < 0:
        run = Team.run
        monkeypatch.setattr(Team, "run", lambda team, *rest: (run_shuffled if team.threads > 1 else run)(team, *rest))
    return abs(request.param)


@pytest.mark.parametrize("cache", ["float16", "int8"])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "window"), [(4, 1, 256, 300), (15, 5, 64, None), (7, 1, 80, None)]
)
def test_a_wide_block_over_a_long_context(threads, cache, heads, kv_heads, size, window):
    rng, width, inner = np.random.default_rng(0), 256, 4096
    attention = AttentionSpec(heads, kv_heads, size, size**-0.5, Rotary(size), window=window)
    shapes = {"qkv": ((heads + 2 * kv_heads) * size, width), "out": (width, heads * size)}
    shapes |= {"up": (inner, width), "gate": (inner, width), "down": (width, inner)}
    weights, norm = Weights("int4", quantised=True), Norm("norm", width, 1e-5, rms=True)
    weights.norms["norm"] = Affine(np.full(width, 0.1, np.float32), None)
    for key, shape in shapes.items():
        weights.projections[key] = Projection((probe.random_matrix(rng, "int4", *shape),))
    qkv, out, up, gate, down = (linear(key, *shape) for key, shape in shapes.items())

    def block(ops, x):
        x = ops.linear(probe.attend(ops, ops.linear(ops.norm(x, norm), qkv), attention), out, add=x)
        y = ops.norm(x, norm)
        return ops.linear(ops.linear(y, gate, activation="silu", times=ops.linear(y, up)), down, add=x)

    options = {"chunks": [256, 253, 1, 2, 1, 5, 30, 1], "cache": cache, "wanted": 1}
    inputs = probe.normal(rng, sum(options["chunks"]), width)
    alone, together = (probe.run("native", block, weights, inputs, threads=n, **options) for n in (1, threads))
    assert np.isfinite(alone).all() and alone.tobytes() == together.tobytes()


@pytest.mark.parametrize(
    ("name", "quant", "kv_cache"),
    [
        ("gpt2", None, "float32"),
        ("falcon_rw", "int8", "int8"),  # ALiBi
        ("gemma3", "int4", "int8"),  # a sliding window, and normed heads
        ("gpt_oss_mxfp4", "int4", "float16"),  # experts, sinks, and another program's codes
    ],
)
def test_whole_models_with_attention_cut_as_finely_as_it_can_be(threads, name, quant, kv_cache, monkeypatch):
    def replies(threads):
        with npgpt.load(TINY / name, quant=quant, kv_cache=kv_cache, threads=threads) as model:
            return model.generate_batch([IDS, IDS[:61]], max_tokens=6, seed=1, logprobs=3, ignore_eos=True)

    monkeypatch.setattr(attention_cuts, "_LEAST_ENTRIES", 0)
    assert replies(threads) == replies(1)


@pytest.mark.parametrize("name", scaling.MODELS)
def test_long_decode_attention_has_at_least_16_chunks(name):
    ops, batch = scaling.record(name, 32)
    reach = batch.fill(scaling.spans_of([(8000, 1, 1)]), None)[1]
    for cuts in ops.attention_cuts.values():
        cuts.choose(reach)
    attention = [call for call in ops.calls if call.label == "attention"]
    assert min(sum(seconds > 0 for seconds, _ in scaling.chunks_of(call)) for call in attention) >= 16
