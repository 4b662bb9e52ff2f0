"""A sliding-window layer holds only its window."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import npgpt
from npgpt.backends.cache_layout import PAGE, CacheGroup, pages_for
from tests.engine.toy import alone, is_idle, toy_engine, toy_request
from tests.support.drafts import draft_eagerly
from tests.support.tiny import assert_close, backend_of, edit_config, page_bytes

IDS = np.random.default_rng(0).integers(300, size=1500).tolist()
SAMPLED = {"max_tokens": 40, "seed": 1, "logprobs": 1, "ignore_eos": True}


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.tuples(st.integers(1, 900), st.integers(0, 70), st.integers(0, 1)), min_size=2, max_size=6),
    st.sampled_from([1, 32, 33, 100]),
    st.integers(18, 30),
)
def test_any_mix_of_requests_keeps_its_windows_within_the_budget(shapes, window, pages):
    """The toy backend checks each window's contents, and the memory of both kinds of page."""
    engine, _ = toy_engine(pages, page_bytes=16 << 20, window=window)
    requests = [toy_request(*shape) for shape in shapes]
    expected = [alone(request).tokens for request in requests]
    for _ in range(2):
        assert [result.tokens for result in engine.run(requests)] == expected
    assert is_idle(engine)


def test_a_long_sequence_commits_two_windows_at_most():
    engine, backend = toy_engine(page_bytes=128 << 20, window=40)
    engine.run([toy_request(900, 100)])
    assert backend.committed_bytes <= (32 << 20) * pages_for(1000) + (96 << 20) * 2 * backend.groups[1].most_pages(1000)


def test_a_prefix_is_reused_as_far_as_its_window_is_cached():
    engine, _ = toy_engine(page_bytes=128 << 20, window=40)
    lengths = 990, 991, 800, 100
    assert [engine.run([toy_request(length, 20)])[0].cached_tokens for length in lengths] == [0, 990, 799, 32]


def with_context(folder, context=131072):
    return edit_config(folder, max_position_embeddings=context)


@pytest.mark.parametrize("name", ["mistral", "gemma3_text", "gpt_oss"])
def test_windows_change_no_result(tiny_copy, name, backend, monkeypatch):
    folder = with_context(tiny_copy(name))
    with npgpt.load(folder, backend=backend) as model:
        groups, size = backend_of(model).groups, page_bytes(model)
    with npgpt.load(folder, backend=backend, kv_memory=36 * size) as model:  # 1,152 tokens in every layer
        logits, outputs = model.logits(IDS), model.generate_batch([IDS[:1400], IDS[:700], IDS[:1400]], **SAMPLED)
    monkeypatch.setattr("npgpt.backends.cache_layout._group_for", lambda *_: CacheGroup("full"))
    with npgpt.load(folder, backend=backend) as whole:
        assert groups[-1].window and not backend_of(whole).groups[-1].window
        assert_close(logits, whole.logits(IDS))
        if backend == "native":
            assert logits.tobytes() == whole.logits(IDS).tobytes()
            assert outputs == whole.generate_batch([IDS[:1400], IDS[:700], IDS[:1400]], **SAMPLED)


def test_drafts_beside_windows(tiny_copy, monkeypatch):
    draft_eagerly(monkeypatch)
    folder, options = with_context(tiny_copy("gemma3_text")), SAMPLED | {"max_tokens": 150}
    with npgpt.load(folder, speculate=False) as plain, npgpt.load(folder, draft=folder) as model:
        assert model.generate(IDS[:600], **options) == plain.generate(IDS[:600], **options)
        assert model.runtime.engine.stats().accepted_tokens


def test_a_model_whose_layers_all_slide_needs_memory_only_for_its_window(tiny_copy):
    folder = with_context(tiny_copy("mistral"))
    with npgpt.load(folder) as model:
        budget = backend_of(model).groups[0].most_pages(10**6) * page_bytes(model)
    with npgpt.load(folder, kv_memory=budget) as model:
        assert len(model.generate(IDS * 8, max_tokens=PAGE, ignore_eos=True).tokens) == PAGE
