import numpy as np
import pytest

from npgpt.backends.ops import Convolution, DeltaRule, Vector
from npgpt.backends.step import MAX_PROVISIONAL, Span, State
from npgpt.weights.projection import Affine, Weights
from tests.kernels.probe import assert_backends_agree, backend_of, normal, run

pytestmark = pytest.mark.usefixtures("kernel_set")


def convolution(channels, taps, activation=None, bias=False):
    rng, layer = np.random.default_rng(0), Convolution(Vector("conv", channels * taps), channels, activation)
    weights = Weights(
        "float32", norms={"conv": Affine(normal(rng, channels * taps), normal(rng, channels) if bias else None)}
    )
    return lambda ops, x, *_: ops.causal_conv(x, layer), weights, channels


def delta(key_heads, heads, key_size, size):
    rng, width = np.random.default_rng(0), 2 * key_heads * key_size + heads * size
    rule = DeltaRule(key_heads, heads, key_size, size, Vector("A", heads), Vector("dt", heads))
    weights = Weights("float32", norms={key: Affine(normal(rng, heads) - 1, None) for key in ("A", "dt")})

    def block(ops, x, *_):
        return ops.gated_delta(ops.columns(x, 0, width), ops.columns(x, width, width + 2 * heads), rule)

    return block, weights, width + 2 * heads


LAYERS = {
    "three taps": convolution(40, 3, bias=True),
    "wide, with SiLU": convolution(600, 4, "silu"),
    "one tap": convolution(16, 1),
    "delta": delta(2, 4, 128, 128),
    "odd sizes": delta(2, 6, 10, 21),
}
each_layer = pytest.mark.parametrize(("block", "weights", "width"), LAYERS.values(), ids=LAYERS)


@each_layer
def test_any_chunking_gives_the_same_bits(block, weights, width):
    x = 3 * normal(np.random.default_rng(1), 70, width)
    assert_backends_agree(block, weights, x, chunks=[1, 1, 2, 30, 1, 35], threads=7)


@each_layer
def test_wrong_guesses_and_abandoned_steps_leave_no_trace(block, weights, width, backend):
    """Two sequences share each step. Each span ends in guesses, of which some are right, and may have unwanted rows."""
    rng = np.random.default_rng(2)
    texts = normal(rng, 2, 200, width)
    expected = [run(backend, block, weights, text) for text in texts]
    slots, kept = [0, 0], [0, 0]  # of the provisional tokens, those that were right
    with backend_of(backend, block, weights, width) as runner:
        for step in range(14):
            spans, checks = [], []
            for n, text in enumerate(texts):
                known, right, wrong = rng.integers(1, 6), rng.integers(3), rng.integers(3)
                provisional = min(right + wrong + rng.integers(known + kept[n] + 1), MAX_PROVISIONAL)
                rows = np.concatenate([text[slots[n] :][: known + right], normal(rng, wrong, width)])
                state = State(2 * n + step % 2, 2 * n + 1 - step % 2, kept[n], provisional)
                spans.append(Span(rows, slots[n], slots[n], [], 1 + right + wrong, state=state))
                slots[n], kept[n] = slots[n] + known + right, provisional - wrong
                checks.append(expected[n][slots[n] - right - 1 : slots[n]])
            runner.step(spans)
            outputs = np.split(runner.step(spans).hidden, [spans[0].wanted])
            for output, check in zip(outputs, checks, strict=True):
                np.testing.assert_array_equal(output[: len(check)], check)


@each_layer
def test_a_state_can_be_updated_in_place_and_copied(block, weights, width, backend):
    x = normal(np.random.default_rng(3), 12, width)
    with backend_of(backend, block, weights, width) as runner:
        for slot, stop in (0, 5), (5, 6), (6, 9):
            runner.step([Span(x[slot:stop], slot, slot, [], 0, state=State(1, 1))])
        runner.write_pages([4], runner.read_pages([1]))
        out = runner.step([Span(x[9:], 9, 9, [], 3, state=State(4, 5))]).hidden
        np.testing.assert_array_equal(out, run(backend, block, weights, x)[9:])
