import numpy as np
import pytest

from npgpt.backends.ops import AttentionSpec, Rotary
from npgpt.weights.projection import Weights
from tests.kernels.probe import assert_backends_agree, normal, run

pytestmark = pytest.mark.usefixtures("kernel_set")

HEADS = {
    "64": AttentionSpec(3, 3, 64, 0.25),
    "80, partly rotary": AttentionSpec(2, 2, 80, 0.2, Rotary(20)),
    "96, grouped": AttentionSpec(6, 2, 96, 0.2, Rotary(96, 1e5)),
    "256, adjacent pairs": AttentionSpec(2, 2, 256, 0.1, Rotary(64, adjacent=True)),
    "71 heads on one key": AttentionSpec(71, 1, 6, 1.0, Rotary(6)),
    "window": AttentionSpec(2, 2, 20, 0.5, window=37),
    "alibi": AttentionSpec(6, 6, 16, 0.25, alibi=True),
}


@pytest.mark.parametrize("heads", HEADS.values(), ids=HEADS)
@pytest.mark.parametrize("cache", ["float32", "float16"])
def test_awkward_heads(heads, cache):
    qkv = normal(np.random.default_rng(0), 131, (heads.count + 2 * heads.kv_count) * heads.size)
    assert_backends_agree(
        lambda ops, x: ops.attention(x, heads),
        Weights("float32"),
        qkv,
        chunks=[1, 30, 1, 1, 2, 63, 32, 1],
        cache=cache,
        tolerance=1e-3
        if cache == "float16" and heads.rotary
        else 2e-5,  # after RoPE, a key may round to either float16
    )


def test_a_float16_cache_rounds_to_nearest_and_saturates():
    values = np.array([1e9, -1e9, 65519, 1 + 2**-11, 1 + 3 * 2**-11, 3e-6, -1e-9, 0.1], np.float32)
    heads, qkv = AttentionSpec(1, 1, 8, 1.0), np.concatenate([np.zeros(16, np.float32), values])[None]
    out = run("native", lambda ops, x: ops.attention(x, heads), Weights("int4"), qkv, cache="float16")
    np.testing.assert_array_equal(out[0], values.clip(-65504, 65504).astype(np.float16))
