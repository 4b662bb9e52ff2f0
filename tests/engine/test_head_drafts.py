"""A multi-token head as the drafter."""

import itertools
import zlib
from dataclasses import replace

import numpy as np
import pytest

import npgpt
from npgpt.backends.cache_layout import PAGE
from npgpt.backends.step import MAX_PROVISIONAL, Output
from npgpt.engine.drafts.head import PAGES, HeadDrafter
from npgpt.engine.drafts.lookup import LookupDrafter
from npgpt.engine.drafts.speculator import Speculator
from npgpt.engine.request import Sampling
from tests.engine.toy import DIMS, LOGITS, alone, toy_engine, toy_request
from tests.support.drafts import draft_eagerly
from tests.support.tiny import TINY


class ToyHead:
    """Right only if it is given the hidden state that goes with each token, and its cache holds those before it.

    One that is not `right` is sure of token 0.
    """

    def __init__(self, requests, right):
        self.right, self.cache = right, {}
        self.before, self.after = {}, {}  # by the row of LOGITS that a token came from, and that token
        self.rows = {row[:4].tobytes(): number for number, row in enumerate(LOGITS)}
        for request in requests:
            text = np.array([*request.prompt, *alone(request).tokens])
            rows = [zlib.crc32(text[:end]) % len(LOGITS) for end in range(len(text) + 1)]
            for at in range(len(request.prompt), len(text)):
                self.after.setdefault((rows[at], text[at]), rows[at + 1])
                self.before.setdefault((rows[at], text[at]), set()).add((rows[at - 1], text[at - 1]))

    def step(self, spans, pause=None):
        rows = []
        for span in spans:
            for slot, (token, hidden) in enumerate(zip(span.inputs, span.given, strict=True), span.slot):
                place = span.tables[0][slot // PAGE] * PAGE + slot % PAGE
                assert place < PAGES * PAGE
                entry = self.cache[place] = self.rows[hidden.tobytes()], token
            follows = not slot or self.cache[place - 1] in self.before.get(entry, ())
            rows.append(self.after[entry] if follows and entry in self.after else 0)
        return Output(LOGITS[rows, :4], LOGITS[rows] + 999 * (not self.right) * (np.arange(DIMS.vocab) == 0))


def with_head(requests, right, cost):
    """An engine, its backend, and a clock whose unit is a plain step."""
    now, head = [0.0], ToyHead(requests, right)
    drafter = HeadDrafter(head, cost, lambda: now[0])
    engine, backend = toy_engine(speculator=Speculator([drafter], lambda: now[0]), hybrid=True)
    for each, first_row, other_rows in (head, cost, 0), (backend, 1, 0.07 * (not right)):

        def step(spans, pause=None, run=each.step, first_row=first_row, other_rows=other_rows):
            now[0] += first_row + other_rows * (sum(span.wanted for span in spans) - 1)
            return run(spans, pause)

        each.step = step
    return engine, backend, now


def sampled(tokens, seed, banned=()):
    return replace(toy_request(10, tokens, seed, stop_ids=banned), sampling=Sampling(5, seed=seed, min_tokens=tokens))


@pytest.mark.parametrize("count", [1, 3])
def test_a_head_that_is_right_fills_its_drafts_past_the_end_of_its_cache(count):
    requests = [sampled(300, seed) for seed in range(count)]
    engine, backend, _ = with_head(requests, True, 0.01)
    outs = engine.run(requests)
    assert outs == [alone(request) for request in requests]
    assert all(out.accepted_tokens > 0.9 * out.drafted_tokens > 200 for out in outs)
    assert max(tokens for step in backend.steps[1:] for _, _, tokens in step) == 1 + MAX_PROVISIONAL


def test_a_lane_is_free_when_its_request_has_ended():
    requests = [sampled(20, seed) for seed in range(12)]
    engine, _, _ = with_head(requests, True, 0.01)
    assert all(engine.run([request])[0].accepted_tokens for request in requests)


@pytest.mark.parametrize("cost", [0.15, 0.37])
def test_a_head_that_always_misses_costs_little_and_nothing_before_the_first_token(cost):
    engine, backend, now = with_head([], False, cost)
    for seed in range(4):
        start, stream = now[0], engine.stream(sampled(160, seed, banned=[0]))
        next(stream)
        assert now[0] == pytest.approx(start + 1)
        list(itertools.islice(stream, 160))
    assert engine.stats().drafted_tokens and now[0] < 1.03 * len(backend.steps)


@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_5_moe_text"])
def test_a_models_own_head_drafts_by_default_and_changes_no_output(name, monkeypatch):
    draft_eagerly(monkeypatch)
    monkeypatch.setattr(LookupDrafter, "chance", lambda *_: 0)
    prompts, options = [range(10, 50), range(20, 25)], {"max_tokens": 40, "seed": 1, "logprobs": 1, "ignore_eos": True}
    with npgpt.load(TINY / name, speculate=False, threads=1) as plain, npgpt.load(TINY / name, threads=1) as model:
        outs = model.generate_batch(list(map(list, prompts)), **options)
        assert outs == plain.generate_batch(list(map(list, prompts)), **options)
        assert all(out.drafted_tokens for out in outs)
