import numpy as np
import pytest

from npgpt import NpgptError
from npgpt.engine.request import Sampling
from npgpt.engine.sampling import Sampler, Scratch, token_logprob, top_k_ids
from tests.engine.toy import GOLDEN

DRAWS = 3000


def shares(logits, seen=(), choices=None, draws=DRAWS, **settings):
    """How often each token is the first one, over many seeds."""
    sampling, scratch, logits = Sampling(**settings), Scratch(len(logits)), np.asarray(logits, np.float32)
    tokens = [Sampler(sampling, seed, seen, scratch, choices).choose(logits) for seed in range(draws)]
    return np.bincount(tokens, minlength=len(logits)) / draws


def by_sorting(logits, temperature, top_p, top_k=0, min_p=0):
    order = np.argsort(-logits)[: top_k or None]
    p = np.exp((logits[order] - logits.max()).astype(np.float64) / temperature)
    p /= p.sum()
    p[(p.cumsum() - p >= top_p) | (p < min_p * p[0])] = 0
    result = np.zeros(len(logits))
    result[order] = p / p.sum()
    return result


def assert_drawn_from(seen, expected):
    assert not seen[expected == 0].any()
    assert seen[expected > 10 / DRAWS].all()
    order = np.argsort(-expected)
    assert np.abs((seen - expected)[order].cumsum()).max() < 2 / DRAWS**0.5  # Kolmogorov and Smirnov, at 0.1%
    assert np.abs((seen - expected).cumsum()).max() < 2 / DRAWS**0.5


@pytest.mark.parametrize("case", GOLDEN["cases"], ids=lambda case: str(case["sampling"]))
def test_keywords_mean_what_they_mean_in_transformers(case):
    assert_drawn_from(shares(GOLDEN["logits"], GOLDEN["seen"], **case["sampling"]), np.array(case["probabilities"]))


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 1, "top_p": 1},
        {"temperature": 0.8, "top_p": 0.95},
        {"temperature": 50, "top_p": 0.01},
        {"temperature": 2, "top_p": 0.9, "top_k": 40},
        {"temperature": 2, "top_p": 0.6, "top_k": 700},
        {"temperature": 3, "top_p": 0.5, "min_p": 0.3},
    ],
    ids=str,
)
def test_many_blocks_against_a_plain_sort(settings):
    logits = np.random.default_rng(1).normal(0, 2.5, 2001).astype(np.float32)
    logits[-1] = logits.max() - 0.1  # in the last, partial block
    assert_drawn_from(shares(logits, **settings), by_sorting(logits, **settings))


def test_one_seed_gives_a_stream_of_independent_draws():
    sampler, tokens = Sampler(Sampling(temperature=1, top_p=1), 7, (), Scratch(4)), []
    for _ in range(2 * DRAWS):
        tokens.append(sampler.choose(np.zeros(4, np.float32)))
        sampler.accept(tokens[-1])
    pairs = np.reshape(tokens, (-1, 2)) @ (4, 1)
    assert_drawn_from(np.bincount(pairs) / DRAWS, np.full(16, 1 / 16))


@pytest.mark.parametrize("settings", [{"top_p": 0}, {"top_k": 1}, {"min_p": 1}, {"temperature": 1e-320}])
def test_extremes_are_greedy(settings):
    with np.errstate(all="raise"):
        assert shares([0, 3, -np.inf, 2.9, -1e38], draws=50, **settings)[1] == 1


def test_spare_rows_of_the_head_are_never_chosen():
    assert shares([0, 1, 9], choices=2, draws=1, temperature=0)[1] == 1
    assert shares([0, 1, 9], choices=2, draws=200, temperature=100, top_p=1)[2] == 0


def test_frequency_and_presence_count_generated_tokens_only():
    def sequence(**settings):
        sampler, tokens = Sampler(Sampling(temperature=0, **settings), 0, [0, 0, 0], Scratch(3)), []
        for _ in range(5):
            tokens.append(sampler.choose(np.array([2.5, 1, 0], np.float32)))
            sampler.accept(tokens[-1])
        return tokens

    assert sequence(frequency_penalty=1) == [0, 0, 1, 0, 1]
    assert sequence(presence_penalty=2) == [0, 1, 0, 0, 0]
    assert sequence(logit_bias={2: 3}) == [2] * 5


@pytest.mark.parametrize("bad", [[0, np.nan, 1], [0, np.inf, 1], [-np.inf] * 3])
@pytest.mark.parametrize("settings", [{"temperature": 0}, {}, {"top_k": 2}, {"repetition_penalty": 2}])
def test_non_finite_logits_are_an_error(bad, settings):
    with pytest.raises(NpgptError, match="NaN or infinity"):
        shares(bad, **settings)


@pytest.mark.parametrize("count", [1, 5, 256, 257, 3000, 9999])
def test_largest_keeps_ties(count):
    logits = np.random.default_rng(count).normal(size=3001).round(2).astype(np.float32)
    assert top_k_ids(logits, count).tolist() == np.flatnonzero(logits >= np.sort(logits)[::-1][:count][-1]).tolist()


def test_logprobs():
    entry = token_logprob(np.log(np.array([1, 4, 2, 1], np.float32)) + 90, 3, 2, np.empty(4, np.float32))
    assert (entry.token, entry.logprob) == (3, pytest.approx(np.log(1 / 8), abs=1e-5))
    assert entry.top == [(1, pytest.approx(np.log(1 / 2), abs=1e-5)), (2, pytest.approx(np.log(1 / 4), abs=1e-5))]
