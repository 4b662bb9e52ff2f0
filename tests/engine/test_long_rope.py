"""LongRoPE changes every key of a sequence when that passes the original context, which is 150 tokens here."""

import pytest

import npgpt
from tests.support.drafts import draft_eagerly
from tests.support.tiny import TINY, golden, page_bytes

MODEL, EXPECTED = TINY / "phi3_long", golden("phi3_long")
GREEDY = {"temperature": 0, "logprobs": 1}


def test_short_and_long_sequences_share_no_page():
    with npgpt.load(MODEL) as model:
        for length, cached in (140, 0), (155, 0), (141, 140), (156, 155):
            out = model.generate(EXPECTED.ids[:length], max_tokens=3, **GREEDY)
            assert (out.tokens, out.cached_tokens) == (EXPECTED.ids[length : length + 3], cached)


@pytest.mark.parametrize("pages", [6, 11, 40])
def test_crossing_gives_the_same_bits_in_a_batch_and_with_drafts(pages, monkeypatch):
    draft_eagerly(monkeypatch)
    prompts = [EXPECTED.ids[start:stop] for start, stop in [(0, 137), (0, 150), (2, 151), (5, 30), (0, 151)]]
    with npgpt.load(MODEL, speculate=False) as plain:
        expected = [plain.generate(prompt, max_tokens=24, **GREEDY) for prompt in prompts]
        budget = pages * page_bytes(plain) * 3 // 2  # the draft model's pages are half as large
    with npgpt.load(MODEL, draft=MODEL, kv_memory=budget) as model:
        assert model.generate_batch(prompts, max_tokens=24, **GREEDY) == expected
        assert model.runtime.engine.stats().accepted_tokens
    assert expected[0].tokens == EXPECTED.greedy
