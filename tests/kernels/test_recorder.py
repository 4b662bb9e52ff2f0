"""Buffers are shared by liveness, whatever a block does with them; fusing and tuning change no result."""

import numpy as np
import pytest

from npgpt.architectures.base import linear
from npgpt.backends.native import backend
from npgpt.backends.native.plan import Plan
from npgpt.backends.ops import AttentionSpec, Norm, Rotary
from npgpt.kernels.registry import CACHE_FORMATS
from npgpt.kernels.sets import Tuning, runnable_sets
from npgpt.weights.projection import Affine, Projection, Weights
from tests.kernels.probe import assert_backends_agree, attend, normal, random_matrix, run

WIDTH = 48


def random_weights(rng, **shapes):
    projections = {key: Projection((random_matrix(rng, "float32", *shape),)) for key, shape in shapes.items()}
    return Weights("float32", projections=projections, norms={"n": Affine(normal(rng, WIDTH), None)})


@pytest.mark.parametrize("matmuls", [(1, 2), (2, 3), (3, 1), (1, 5, 2, 4)], ids=str)
def test_blocks_with_different_numbers_of_matmuls(matmuls):
    rng = np.random.default_rng(0)
    weights, square = random_weights(rng, w=(WIDTH, WIDTH)), linear("w", WIDTH, WIDTH)

    def block(ops, x, index):
        h = ops.norm(x, Norm("n", WIDTH, 1e-5, rms=True))
        for _ in range(matmuls[index] - 1):
            h = ops.linear(h, square)
        return ops.linear(h, square, add=x)

    assert_backends_agree(block, weights, normal(rng, 7, WIDTH), chunks=[3, 4], blocks=len(matmuls))


def test_layers_with_different_heads_share_a_page():
    rng = np.random.default_rng(1)
    heads = [AttentionSpec(3, 3, 16, 0.01), AttentionSpec(6, 1, 8, 0.01, window=9)]
    weights = random_weights(rng, qkv0=(144, WIDTH), qkv1=(64, WIDTH))

    def block(ops, x, index):
        return attend(ops, ops.linear(x, linear(f"qkv{index}", (144, 64)[index], WIDTH)), heads[index], index)

    assert_backends_agree(block, weights, normal(rng, 70, WIDTH), chunks=[33, 1, 36], blocks=2)


def test_parts_in_different_formats_may_end_within_a_tile():
    rng = np.random.default_rng(2)
    parts = tuple(random_matrix(rng, name, rows, WIDTH) for name, rows in [("q4_0", 20), ("float16", 7), ("q8_0", 21)])
    weights = Weights("int4", projections={"w": Projection(parts, normal(rng, WIDTH))})

    def block(ops, x):
        return ops.linear(x, linear("w", WIDTH, WIDTH), add=x)

    assert_backends_agree(block, weights, normal(rng, 5, WIDTH), chunks=[1, 4], tolerance=3e-3)


@pytest.fixture(scope="module")
def gated_mlp():
    """A block wide enough for every fusion: the norm's, the gate's, and that of its output's quantising."""
    rng, width, inner = np.random.default_rng(3), 200, 2048
    shapes = {"up": ("int4", inner, width), "gate": ("int8", inner, width), "down": ("int4", width, inner)}
    projections = {
        key: Projection((random_matrix(rng, name, rows, columns),), normal(rng, rows), *normal(rng, 2, columns))
        for key, (name, rows, columns) in shapes.items()
    }
    up, gate, down = (linear(key, rows, columns) for key, (_, rows, columns) in shapes.items())

    def block(ops, x):
        h = ops.norm(x, Norm("n", width, 1e-5, rms=True))
        return ops.linear(ops.linear(h, gate, activation="silu", times=ops.linear(h, up)), down, add=x)

    return (
        block,
        Weights("int4", projections=projections, norms={"n": Affine(normal(rng, width), None)}),
        normal(rng, 141, width),
    )


def test_fused_calls_agree_with_numpy(gated_mlp, kernel_set, monkeypatch):
    plans = []
    monkeypatch.setattr(backend, "Plan", lambda calls, *rest: plans.append(calls) or Plan(calls, *rest))
    assert_backends_agree(*gated_mlp, chunks=[1, 3, 7, 130], tolerance=3e-3, tuning=Tuning(streams=1))
    assert [len(call.fused) for call in plans[0]] == [2, 2, 0]


def test_no_tuning_changes_a_bit(gated_mlp, kernel_set):
    expected = run("native", *gated_mlp).tobytes()
    choices = {"prefetch": 4096, "streams": 1, "tile_tokens": 3, "pass_bytes": 6144, "block": 64, "chunks": 16}
    for field, value in choices.items():
        chosen = Tuning(**{field: value})
        assert run("native", *gated_mlp, chunks=[1, 2, 138], tuning=chosen).tobytes() == expected, chosen


def test_the_x86_sets_with_fma_agree(gated_mlp, monkeypatch):
    mlp, weights, x = gated_mlp
    sets = [name for name in runnable_sets() if name.startswith(("amx", "avx"))]
    if len(sets) < 2:
        pytest.skip("needs a CPU that runs two of them")

    def block(ops, x):
        return attend(ops, mlp(ops, x), AttentionSpec(3, 1, 40, 1e-6, Rotary(20)))

    for cache in CACHE_FORMATS:
        outputs = set()
        for name in sets:
            monkeypatch.setenv("NPGPT_ISA", name)
            outputs.add(run("native", block, weights, x, cache=cache).tobytes())
        assert len(outputs) == 1, cache


def test_a_matmul_before_the_last_attention_may_feed_one_after_it(gated_mlp):
    """The first runs on all tokens, and the second only on those whose outputs are wanted."""
    _, weights, x = gated_mlp

    def block(ops, x):
        hidden = ops.linear(x, linear("up", 2048, 200))
        attend(ops, x, AttentionSpec(3, 1, 40, 0.1))
        return ops.linear(hidden, linear("down", 200, 2048))

    options = {"tuning": Tuning(streams=1)}
    np.testing.assert_array_equal(
        run("native", block, weights, x, wanted=5, **options), run("native", block, weights, x, **options)[-5:]
    )
