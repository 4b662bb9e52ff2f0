import numpy as np
import pytest

from npgpt.architectures.base import linear
from npgpt.backends.ops import AttentionSpec, Rotary
from npgpt.kernels.calls import KEY_BLOCK
from npgpt.weights.format import FLOAT32
from npgpt.weights.matrix import Matrix
from npgpt.weights.projection import Projection, Weights
from tests.kernels.probe import assert_backends_agree, attend, normal, run

pytestmark = pytest.mark.usefixtures("kernel_set")

HEADS = {
    "64": AttentionSpec(3, 3, 64, 0.25),
    "80, partly rotary": AttentionSpec(2, 2, 80, 0.2, Rotary(20)),
    "96, grouped": AttentionSpec(6, 2, 96, 0.2, Rotary(96, 1e5)),
    "256, adjacent pairs": AttentionSpec(2, 2, 256, 0.1, Rotary(64, adjacent=True)),
    "71 heads on one key": AttentionSpec(71, 1, 6, 1.0, Rotary(6)),
    "window": AttentionSpec(2, 2, 20, 0.5, window=37),
    "one pair": AttentionSpec(2, 1, 10, 0.5, Rotary(2)),
    "alibi": AttentionSpec(6, 6, 16, 0.25, alibi="falcon"),
    "capped, growing queries": AttentionSpec(2, 1, 32, 0.5, Rotary(32), soft_cap=3, query_growth=(0.3, 20)),
}


@pytest.mark.parametrize("heads", HEADS.values(), ids=HEADS)
@pytest.mark.parametrize("cache", ["float32", "float16", "int8"])
def test_awkward_heads(heads, cache):
    qkv = normal(np.random.default_rng(0), 131, (heads.heads + 2 * heads.kv_heads) * heads.head_size)
    assert_backends_agree(
        lambda ops, x: attend(ops, x, heads),
        Weights("float32"),
        qkv,
        chunks=[1, 30, 1, 1, 2, 63, 32, 1],
        cache=cache,
        tolerance={"int8": 1e-2, "float16": 1e-3 if heads.rotary else 2e-5}.get(cache, 2e-5),  # ties round either way
    )


@pytest.mark.parametrize("cache", ["float32", "int8"])
@pytest.mark.parametrize("window", [None, 300, 5])
def test_several_blocks_of_keys_whose_peak_keeps_rising(cache, window):
    heads, rng = AttentionSpec(3, 1, 32, 0.3, window=window), np.random.default_rng(1)
    qkv = normal(rng, 3 * KEY_BLOCK - 7, 5 * 32)
    qkv[:, 3 * 32 : 4 * 32] *= np.linspace(0.2, 2, len(qkv))[:, None]
    chunks = [KEY_BLOCK - 3, 1, 1, 1, 1, 100, 200, len(qkv) - KEY_BLOCK - 301]
    tolerance = 2e-2 if cache == "int8" else 2e-5
    assert_backends_agree(attending(heads), Weights("float32"), qkv, chunks=chunks, cache=cache, tolerance=tolerance)


def attending(heads):
    return lambda ops, x: attend(ops, x, heads)


def test_an_int8_cache_stays_close_where_queries_are_huge_along_their_bias(backend):
    """As in Pythia's late layers: plain int8 keys would turn this attention into noise."""
    rng, heads = np.random.default_rng(2), AttentionSpec(1, 1, 64, 0.125, Rotary(16))
    axis = np.append(np.zeros(16), normal(rng, 48)).astype(np.float32)
    axis /= np.linalg.norm(axis)
    x = normal(rng, 100, 192)
    x[:, 64:128] -= 0.995 * np.outer(x[:, 64:128] @ axis, axis)  # keys hardly vary along the axis
    identity = Matrix.empty(FLOAT32, 192, 192)
    identity.write(0, np.eye(192, dtype=np.float32))
    bias = np.concatenate([600 * axis, np.zeros(16), 15 * normal(rng, 48), np.zeros(64)], dtype=np.float32)
    weights = Weights("float32", projections={"qkv": Projection((identity,), bias)})

    def block(ops, x):
        return attend(ops, ops.linear(x, linear("qkv", 192, 192)), heads)

    exact, rounded = (run(backend, block, weights, x, cache=cache) for cache in ("float32", "int8"))
    assert np.abs(rounded - exact).max() < 0.03 * np.abs(exact).max()


@pytest.mark.parametrize("cache", ["float32", "float16", "int8"])
@pytest.mark.parametrize("column", [3, 16 + 3, 32 + 3], ids=["query", "key", "value"])
def test_no_cache_hides_a_nan(cache, column, kernel_set):
    if (kernel_set, cache) == ("portable", "float16"):
        pytest.skip("its float16 is done in software, which has no NaN")
    qkv = normal(np.random.default_rng(3), 5, 48)
    qkv[4, column] = np.nan
    out = run("native", attending(AttentionSpec(1, 1, 16, 0.25)), Weights("float32"), qkv, chunks=[4, 1], cache=cache)
    assert np.isfinite(out[:4]).all() and np.isnan(out[4]).any()


def test_a_float16_cache_rounds_to_nearest_and_saturates():
    values = np.array([1e9, -1e9, 65519, 1 + 2**-11, 1 + 3 * 2**-11, 3e-6, -1e-9, 0.1], np.float32)
    heads, qkv = AttentionSpec(1, 1, 8, 1.0), np.concatenate([np.zeros(16, np.float32), values])[None]
    out = run("native", lambda ops, x: attend(ops, x, heads), Weights("int4"), qkv, cache="float16")
    np.testing.assert_array_equal(out[0], values.clip(-65504, 65504).astype(np.float16))


@pytest.mark.parametrize("kernel_set", ["avx2"], indirect=True)
@pytest.mark.parametrize("window", [None, 70])
@pytest.mark.parametrize(("heads", "size"), [(3, 64), (1, 80), (4, 128), (2, 256), (13, 20)])
def test_amx_gives_the_other_sets_bits(emulated_amx, heads, size, window):
    block = attending(AttentionSpec(heads, 1, size, 0.3, Rotary(16), window=window))
    chunks = [7, 8, 9, 17, 1, 23, 24, 200, 230, 1, 2, 4, 9]  # the last steps are cut in two stages
    qkv = normal(np.random.default_rng(4), sum(chunks), (heads + 2) * size)
    expected = run("native", block, Weights("float32"), qkv, threads=1, cache="int8")
    with emulated_amx():
        out = run("native", block, Weights("float32"), qkv, chunks=chunks, threads=9, cache="int8")
    np.testing.assert_array_equal(out, expected)
