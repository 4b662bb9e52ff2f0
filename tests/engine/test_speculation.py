"""Speculation on the toy backend, whose logits are a hash of all that it reads back from the cache."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from npgpt.engine.drafts.lookup import Lookup, LookupDrafter
from npgpt.engine.drafts.model import ModelDrafter
from npgpt.engine.drafts.speculator import MAX_DRAFT, Speculator
from npgpt.engine.request import Sampling
from tests.engine.toy import DIMS, LOGITS, ToyBackend, alone, check_ctrl_c, is_idle, toy_engine, toy_request
from tests.support.drafts import draft_eagerly

GREEDY = Sampling(temperature=0)


def speculating(right=None, pages=256, row_cost=0.01, draft_cost=0.01, hybrid=False, **dims):
    """An engine whose steps take made-up times. Its draft model, if it has one, is `right` that often."""
    now, model, drafters = [0.0], None, [LookupDrafter()]

    def timed(backend, cost):
        step = backend.step

        def run(spans, pause=None):
            now[0] += cost(sum(len(span.inputs) for span in spans))
            return step(spans, pause)

        backend.step = run

    if right is not None:
        rng = np.random.default_rng(1)
        logits = np.where(rng.random((len(LOGITS), 1)) < right, LOGITS, rng.permutation(LOGITS))
        model = ToyBackend(pages, 1, logits, kind="draft", hybrid=hybrid)
        drafters.append(ModelDrafter(model, replace(DIMS, **dims), draft_cost, lambda: now[0]))
        model.budget = float("inf")  # its pages come from the main model's budget
        timed(model, lambda rows: draft_cost)
    engine, backend = toy_engine(pages, 16 << 20, Speculator(drafters, lambda: now[0]), draft=model, hybrid=hybrid)
    timed(backend, lambda rows: 1 + row_cost * (rows - 1))
    return engine, backend, model


@pytest.fixture
def eager(monkeypatch):
    """Every guess is drafted, however unlikely."""
    draft_eagerly(monkeypatch)


def varied(length, max_tokens, seed, greedy, stop_ids, prompt_logprobs):
    request = toy_request(length, max_tokens, seed, stop_ids=stop_ids, prompt_logprobs=prompt_logprobs)
    return replace(request, sampling=GREEDY) if greedy else request


requests = st.builds(
    varied,
    length=st.integers(1, 100),
    max_tokens=st.integers(0, 80),
    seed=st.integers(0, 2),
    greedy=st.booleans(),
    stop_ids=st.sampled_from([(), (), (7,)]),
    prompt_logprobs=st.sampled_from([None, None, 1]),
)


@pytest.mark.usefixtures("eager")
@pytest.mark.parametrize(("right", "hybrid"), [(None, False), (0, False), (0.7, False), (1, False), (0.7, True)])
def test_any_drafts_under_any_load_give_each_request_its_plain_answer(right, hybrid):
    totals = np.zeros(2)

    @settings(max_examples=15, derandomize=True, deadline=None, database=None)
    @given(st.lists(st.tuples(requests, st.integers(0, 9), st.booleans()), min_size=1, max_size=6), st.integers(6, 14))
    def check(plan, pages):
        engine, _, _ = speculating(right, pages, hybrid=hybrid)
        kept = []
        for request, head_start, cancel in plan:
            stream = engine.stream(request)
            list(itertools.islice(stream, head_start))
            stream.close() if cancel and head_start else kept.append((stream, request))
        for stream, request in reversed(kept):
            list(stream)
            expected = alone(request)
            assert stream.result() == expected
            follower = replace(request, prompt=[*request.prompt, *expected.tokens, 1], max_tokens=2)
            assert engine.run([follower]) == [alone(follower)]  # from the prefix cache, which no guess may have spoilt
        assert is_idle(engine)
        totals[:] += engine.stats().drafted_tokens, engine.stats().accepted_tokens

    check()
    drafted, accepted = totals
    assert drafted > accepted > 0 and (accepted > drafted / 4 if right == 1 else accepted < drafted / 2)


def test_a_model_that_is_always_right_gives_whole_drafts_and_counts_them():
    engine, backend, _ = speculating(right=1)
    (out,) = engine.run([replace(toy_request(10, 300), sampling=Sampling(seed=3))])
    assert len(backend.steps) < 60 and backend.steps[-2][0][2] == 1 + MAX_DRAFT
    assert out.accepted_tokens == out.drafted_tokens == 300 - len(backend.steps) == engine.stats().accepted_tokens


def drafted_rows(engine, backend, requests):
    engine.run(requests)
    late = backend.steps[len(backend.steps) // 2 : -1]
    return np.mean([tokens - 1 for step in late for _, _, tokens in step])


def test_drafts_follow_acceptance_and_cost():
    request = replace(toy_request(10, 600), sampling=GREEDY)

    def rows(right, **costs):
        return drafted_rows(*speculating(right, **costs)[:2], [request])

    cheap, dear = rows(0.85, row_cost=0.01), rows(0.85, row_cost=0.3)
    assert cheap > 2 * dear > 0
    assert rows(0.6, row_cost=1) < 0.3
    assert rows(0, row_cost=0.1, draft_cost=0.1) < 0.3
    assert rows(0.85, row_cost=0.1, draft_cost=1) < 0.3


def test_a_draft_model_that_was_given_up_is_tried_again():
    engine, backend, model = speculating(right=0, row_cost=0.05, draft_cost=0.45)
    stream = engine.stream(replace(toy_request(10, 900), sampling=Sampling(seed=3)))
    list(itertools.islice(stream, 300))
    assert len(model.steps) * 0.45 < 0.08 * 300  # trying costs little
    model._logits = LOGITS
    list(stream)
    assert np.mean([tokens - 1 for step in backend.steps[-30:] for _, _, tokens in step]) > 1


def test_a_full_batch_gets_no_drafts_and_the_draft_model_rests():
    engine, _, model = speculating(right=1)
    outs = engine.run([toy_request(1, 10, seed) for seed in range(64)])
    assert not any(out.drafted_tokens for out in outs) and not model.steps


@pytest.mark.parametrize("hybrid", [False, True])
def test_the_draft_model_reuses_a_prefix_and_keeps_within_its_context(hybrid):
    engine, _, model = speculating(right=1, hybrid=hybrid, context=700)
    engine.run([toy_request(600, 10)])
    model.steps.clear()
    assert engine.run([toy_request(640, 200)]) == [alone(toy_request(640, 200))]
    assert model.steps[0][0][0] == 576
    assert max(slot + tokens for step in model.steps for slot, _, tokens in step) == 700


def test_a_draft_model_whose_logits_are_not_finite_only_fails_to_help():
    engine, _, model = speculating(right=1)
    model._logits = np.full_like(LOGITS, np.nan)
    assert engine.run([toy_request(5, 20)]) == [alone(toy_request(5, 20))]


def test_lookup_follows_the_latest_of_the_longest_matches():
    def guessed(tokens, lookup=None):
        return [guess.token for guess in itertools.islice((lookup or Lookup()).guesses(tokens), 3)]

    assert guessed([1, 2, 3]) == []
    assert guessed([1, 2, 3, 4, 9, 2, 5, 6, 1, 2]) == [3, 4, 9]
    assert guessed([2, 3, 4, 2, 5, 6, 2]) == [5, 6, 2]
    assert guessed([7, 8, 7]) == [8, 7, 8]  # a match may run into the text that it predicts
    assert guessed([0xD800, 2_000_000, 5, 0xD800]) == [2_000_000, 5, 0xD800]
    tokens, lookup = np.random.default_rng(0).integers(4, size=300).tolist(), Lookup()
    assert all(guessed(tokens[:end], lookup) == guessed(tokens[:end]) for end in range(1, 300, 3))


@pytest.mark.usefixtures("eager")
def test_no_request_drafts_from_anothers_text():
    engine, _, _ = speculating()
    request = replace(toy_request(1, 4), prompt=[3], sampling=GREEDY)
    text = [3, *alone(request).tokens]
    assert len(set(text)) == 5
    engine.run([replace(request, prompt=text * 3)])
    assert engine.run([replace(request, prompt=text * 3), request])[1].drafted_tokens == 0


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # it may land in a finaliser
@pytest.mark.usefixtures("eager")
@pytest.mark.parametrize(("hybrid", "stride"), [(False, 5), (True, 23)])
def test_ctrl_c_anywhere_in_a_speculating_step_leaves_other_requests_right(hybrid, stride):
    other, interrupted = toy_request(29, 7, seed=1), toy_request(30, 4)
    assert (
        check_ctrl_c(lambda: speculating(0.7, pages=12 if hybrid else 6, hybrid=hybrid)[0], other, interrupted, stride)
        > 400
    )
