import numpy as np
import pytest

from npgpt.backends.native.draw import NativeDraw
from npgpt.engine.sampling import draw

pytestmark = pytest.mark.usefixtures("kernel_set")


@pytest.mark.parametrize(("vocab", "draws"), [(1, 5), (15, 500), (257, 500), (50257, 2000), (262144, 200)])
def test_the_kernel_draws_what_numpy_does(vocab, draws):
    """Only rounding may change a draw, and less than once in a thousand."""
    rng, native, differing = np.random.default_rng(vocab), NativeDraw(vocab), 0
    memory = np.full(vocab + 32, np.nan, np.float32)  # a read beyond the logits would spoil the draw
    logits = memory[3 : 3 + vocab]
    logits[:] = -1.1 * np.log(rng.permutation(vocab) + 1)
    logits[rng.integers(vocab, size=vocab // 10)] = -np.inf
    for key in rng.integers(2**64, size=draws, dtype=np.uint64).tolist():
        settings = (
            float(logits.max()),
            rng.choice([1.25, 1, 0.5]),
            rng.choice([0.95, 1, 0.3]),
            rng.choice([0, 0.02]),
            key,
        )
        differing += native(logits, *settings) != draw(logits, *settings)
    assert differing <= draws // 2000


@pytest.mark.parametrize("settings", [(1.0, 0, 0), (1.0, 1, 1), (1e30, 1, 0)], ids=["top-p", "min-p", "temperature"])
def test_extremes_are_greedy(settings):
    logits, native = np.array([0, 3, -np.inf, 2.9, -1e38], np.float32), NativeDraw(5)
    assert {native(logits, 3.0, *settings, key) for key in range(100)} == {1}
