"""What passes between blocks and spans: side streams, shared keys, steering, and an encoder's whole texts."""

from dataclasses import replace

import numpy as np
import pytest

from npgpt.backends.ops import AttentionSpec, Norm, Rotary, SideStream, Stage, Vector
from npgpt.backends.step import Need, Span
from npgpt.weights.projection import Affine, Weights
from tests.kernels.probe import PAGES, assert_backends_agree, attend, backend_of, normal

RNG = np.random.default_rng(0)
WEIGHTS = Weights(
    "float32", norms={key: Affine(normal(RNG, size), None) for key, size in [("n", 6), ("s", 1), ("b", 64)]}
)
HEADS, SIDE = AttentionSpec(2, 1, 12, 0.4, Rotary(12)), SideStream("side", 5)


def test_operations_on_columns():
    def block(ops, x):
        left, right = ops.columns(x, 3, 21), ops.columns(x, 21, 39)
        normed = ops.norm(left, Norm("n", 6, 1e-5, rms=True), add=right)
        gated = ops.gate(ops.gate(normed, right), ops.columns(x, 0, 3), add=left)
        scaled = ops.scale(ops.scale(right, 0.3), Vector("s", 1), add=left)
        return ops.norm(ops.join(gated, ops.columns(x, 7, 8), scaled), Norm("", 37, 1e-5))

    assert_backends_agree(block, WEIGHTS, normal(RNG, 20, 40), chunks=[1, 19])


def sharing(ops, x, index):
    """Block 0 stores keys, which blocks 2 and 3 read. Block 3 also reads a side stream of block 1's."""
    if index == 1:
        ops.streams[SIDE] = ops.columns(x, 2, 7)
        return ops.scale(x, 0.5, add=x)
    y = ops.attend(ops.columns(x, 0, 24), HEADS, 0) if index else attend(ops, x, HEADS)
    return ops.join(y, ops.columns(x, 24, 43), ops.streams[SIDE] if index == 3 else ops.columns(x, 0, 5))


def through(backend, cuts, x, **fields):
    for blocks in cuts:
        with backend_of(backend, sharing, WEIGHTS, 48, blocks=4, stage=Stage(blocks)) as runner:
            spans = (Span(x[at : at + 25], at, at, [PAGES], 25, **fields) for at in (0, 25))
            x = np.concatenate([runner.step([span]).hidden.copy() for span in spans])
    return x


def test_a_network_may_be_cut_anywhere(backend):
    x = normal(RNG, 50, 48)
    whole = through(backend, [range(4)], x)
    np.testing.assert_allclose(whole, through("numpy", [range(4)], x), atol=1e-5)
    for cuts in [range(n, n + 1) for n in range(4)], [range(2), range(2, 4)]:
        np.testing.assert_array_equal(through(backend, cuts, x), whole)


def test_steering_changes_only_its_own_span(backend):
    x, vector = normal(RNG, 9, 48), normal(RNG, 48)
    with backend_of(backend, sharing, WEIGHTS, 48, blocks=4) as runner:

        def step(*inputs, steer=None):
            spans = [Span(rows, 0, 0, [[n]], 2, Need.QKV, steer=steer if n else None) for n, rows in enumerate(inputs)]
            output = runner.step(spans)
            assert {block: rows.shape for block, rows in output.qkv.items()} == {0: (4, 48), 2: (4, 24), 3: (4, 24)}
            return output.hidden.copy()

        np.testing.assert_array_equal(step(x, x, steer={0: vector}), step(x, x + vector))


@pytest.mark.parametrize(
    "change", [{}, {"window": 40}, {"buckets": Vector("b", 64)}], ids=["whole", "window", "buckets"]
)
def test_an_encoder_reads_each_text_whole(change):
    texts = [normal(RNG, length, 48) for length in (1, 33, 300, 24, 5)]

    def outputs(backend, batches, threads=3):
        def block(ops, x, index):
            y = attend(ops, x, replace(HEADS, **change), index)
            return ops.join(y, ops.scale(y, 2.0))

        with backend_of(backend, block, WEIGHTS, 48, blocks=2, threads=threads, causal=False) as runner:
            assert not runner.groups
            steps = ([Span(text, 0, 0, (), len(text)) for text in batch] for batch in batches)
            return np.concatenate([runner.step(spans).hidden.copy() for spans in steps])

    together = outputs("native", [texts])
    np.testing.assert_allclose(together, outputs("numpy", [texts]), atol=2e-5)
    np.testing.assert_array_equal(together, outputs("native", [[text] for text in texts], threads=1))
    assert np.abs(together[1] - outputs("native", [[texts[1][:-1]]])[0]).max() > 1e-3  # the first token sees the last
