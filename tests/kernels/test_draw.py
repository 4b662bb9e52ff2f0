import numpy as np
import pytest

from npgpt.backends.native.draw import NativeDraw
from npgpt.backends.native.team import Team
from npgpt.engine.sampling import draw_tokens
from npgpt.kernels.calls import Choice

pytestmark = pytest.mark.usefixtures("kernel_set")


def native(logits, choices):
    draw = NativeDraw(logits.shape[1], Team(3))
    return [token for at in range(0, len(choices), 64) for token in draw(logits, choices[at : at + 64])]


@pytest.mark.parametrize(("vocab", "draws"), [(1, 5), (15, 500), (257, 500), (50257, 2000), (262144, 200)])
def test_the_kernel_draws_what_numpy_does(vocab, draws):
    """Only rounding may change a draw, and less than once in a thousand."""
    rng = np.random.default_rng(vocab)
    memory = np.full((3, vocab + 32), np.nan, np.float32)  # a read beyond the logits would spoil the draw
    logits = memory[:, 3 : 3 + vocab]
    logits[:] = [-1.1 * np.log(rng.permutation(vocab) // ties + 1) for ties in (1, 1, 3)]
    logits[:, rng.integers(vocab, size=vocab // 10)] = -np.inf
    settings = [0, 1, 2], [vocab], [1.25, 1, 0.5, 0], [0, 0, 1, 7, 50, 3000], [0.95, 1, 0.3], [0, 0.02]
    keys = rng.integers(2**64, size=draws, dtype=np.uint64).tolist()
    choices = [Choice(*(each[rng.integers(len(each))] for each in settings), key) for key in keys]
    assert np.not_equal(native(logits, choices), draw_tokens(logits, choices)).sum() <= draws // 2000


@pytest.mark.parametrize("settings", [(1, 0, 0, 0), (1, 0, 1, 1), (1e30, 0, 1, 0), (1, 1, 1, 0)])
def test_extremes_are_greedy(settings):
    logits = np.array([[0, 3, -np.inf, 2.9, -1e38]], np.float32)
    assert set(native(logits, [Choice(0, 5, *settings, key) for key in range(100)])) == {1}


@pytest.mark.parametrize("flaw", [np.nan, np.inf])
def test_a_flaw_anywhere_gives_no_token(flaw):
    logits = np.random.default_rng(0).standard_normal((601, 600), np.float32)
    np.fill_diagonal(logits, flaw)
    logits[-1] = -np.inf
    assert set(native(logits, [Choice(row, 600, row % 2, 0, 1, 0, 0) for row in range(601)])) == {-1}
