import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import npgpt
from npgpt.bulk.answers import answer_rows
from npgpt.bulk.rows import FIELDS, parse_row
from tests.bulk.jobs import SEEDED, prompts, results_of, write_rows
from tests.support.encoders import ENCODERS, SETTINGS, embedder
from tests.support.tiny import TINY


@pytest.fixture(scope="module")
def model():
    with npgpt.load(TINY / "llama", threads=1) as model:
        yield model


def answer(model, rows, defaults=SEEDED):
    parsed = (parse_row(line, json.dumps(row)) for line, row in enumerate(rows, 1))
    return sorted(answer_rows(model, parsed, defaults), key=lambda result: result["line"])


def test_each_row_is_as_if_it_ran_alone(model):
    own = [{}, {"seed": 1}, {"temperature": 0, "max_tokens": 20}, {"stop": "e", "top_k": 3}]
    rows = [row | own[n % 4] for n, row in enumerate(prompts(100))]
    for row, result in zip(rows, answer(model, rows), strict=True):
        assert result["id"] == row.pop("id")
        alone = model.generate(row.pop("prompt"), **SEEDED | row)
        assert (result["text"], result["tokens"]) == (alone.text, alone.tokens)


def test_chat_bias_and_logprobs(model):
    messages = [{"role": "user", "content": "Hi"}]
    chat, biased = answer(model, [{"messages": messages}, {"prompt": [5], "logit_bias": {"70": 99}, "logprobs": 2}])
    assert chat["text"] == model.chat(messages, **SEEDED).text
    assert biased["tokens"] == [entry["token"] for entry in biased["logprobs"]] == [70] * 6


def test_scores_are_the_bits_of_model_score(model):
    rows = [{"prompt": "some text " * 9}, {"prompt": " end", "context": "the start " * 9}, {"prompt": [4]}]
    for row, result in zip(rows, answer(model, rows, {"score": True}), strict=True):
        assert result["scores"] == model.score(row["prompt"], row.get("context")).tolist()
        assert len(result["tokens"]) == len(result["scores"])
        assert result["score"] == pytest.approx(sum(result["scores"]))


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"text": "a"}, 'either "prompt" or "messages"'),
        ({"prompt": 5}, "text or a list of token ids"),
        ({"prompt": [999]}, "token id"),
        ({"prompt": [1] * 500}, "context is 192"),
        ({"prompt": "a", "temperature": "hot"}, "temperature must be"),
        ({"prompt": "a", "score": 1}, "score must be"),
        ({"prompt": "a", "context": "b"}, "for scoring"),
        ({"prompt": "\ud800"}, "surrogate"),
        ({"prompt": "a", "regex": "x{50}"}, "cut off after 6 tokens"),
        ({"messages": [{"role": "user", "content": "a"}], "json_schema": {"const": "x" * 50}}, "cut off after 6"),
        ({"prompt": "a", "json_schema": {"const": "axb"}, "stop": "x"}, "cut off by a stop"),
        ({"prompt": "a", "score": True, "cache_salt": 5}, "cache_salt must be"),
        ({"prompt": "a", "embed": True, "pooling": "last", "cache_salt": 5}, "cache_salt must be"),
        ({"prompt": "a", "embed": True, "pooling": "last", "truncate": "no"}, "truncate must be"),
    ],
)
def test_a_bad_row_gets_an_error_and_the_rest_go_on(model, row, message):
    bad, good = answer(model, [{"id": "x", **row}, {"prompt": "a"}])
    assert bad.keys() == {"id", "line", "error"} and bad["id"] == "x" and message in bad["error"]
    assert good["text"] == model.generate("a", **SEEDED).text


def test_a_long_text_is_embedded_only_if_it_may_be_cut(model):
    rows = [{"prompt": [5] * 200}, {"prompt": [5] * 200, "truncate": True}, {"prompt": [5] * 192, "truncate": True}]
    refused, cut, whole = answer(model, rows, {"embed": True, "pooling": "mean"})
    assert "192" in refused["error"]
    assert cut["embedding"] == whole["embedding"]
    assert (cut["truncated_tokens"], whole.get("truncated_tokens")) == (8, None)


def test_an_embedding_that_a_small_kv_cache_cut_says_so():
    with npgpt.load(TINY / "gpt2", backend="numpy", kv_memory="150KB") as small:
        (result,) = answer(small, [{"prompt": [5] * 190}], {"embed": True, "pooling": "mean", "truncate": True})
    assert f"holds only {190 - result['truncated_tokens']} tokens" in result["cut_short"]


@pytest.mark.parametrize("row", [{"prompt": [7] * 70}, {"score": True, "context": [8] * 70, "prompt": [8]}])
def test_only_rows_with_the_same_salt_share_a_prefix(model, row):
    def reused(salt):
        before = model.runtime.engine.stats().cached_tokens
        answer(model, [row | {"cache_salt": salt}])
        return model.runtime.engine.stats().cached_tokens > before

    assert [reused(salt) for salt in "aab"] == [False, True, False]


@pytest.mark.parametrize("row", [{"prompt": "a"}, {"prompt": 5}])
def test_rows_are_read_only_a_little_ahead(model, row):
    lines = iter(range(1, 10**6))
    results = answer_rows(model, (parse_row(line, json.dumps(row)) for line in lines), SEEDED)
    for _ in range(200):
        next(results)
    results.close()
    assert next(lines) < 300


@pytest.mark.parametrize("failures", [2, 1000])
def test_a_transient_error_is_never_a_result(model, monkeypatch, failures):
    expected, step, left = answer(model, prompts(5)), model.runtime.engine.backend.step, iter(range(failures))

    def failing(*spans, **keywords):
        if next(left, None) is not None:
            raise npgpt.Unavailable("lost")
        return step(*spans, **keywords)

    monkeypatch.setattr(model.runtime.engine.backend, "step", failing)
    if failures == 2:
        assert answer(model, prompts(5)) == expected
    else:
        with pytest.raises(npgpt.Unavailable):
            answer(model, prompts(5))


SCALARS = st.none() | st.booleans() | st.integers() | st.integers(0, 9) | st.floats() | st.text(max_size=4)
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner) | st.dictionaries(st.text(max_size=3), inner), max_leaves=4
)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.dictionaries(st.sampled_from(sorted(FIELDS)), VALUES, max_size=2), st.booleans())
def test_any_values_give_one_result(model, fields, score):
    (result,) = answer(model, [{"prompt": "ab", "score": score, **fields}])
    assert ("error" in result) != ("tokens" in result)
    json.dumps(result, allow_nan=False)


def test_rows_rerank_in_each_shape_and_a_bad_one_fails_alone(tmp_path):
    documents = ["one", "a cat sat", "", *(f"text {n}" for n in range(70))]  # more than run at once
    asked = {"query": "cats", "documents": documents}
    rows = [asked, {"url": "/v2/rerank", "body": asked}, {"prompt": "cats", "documents": documents, "rerank": True}]
    rows += [asked | {"documents": bad} for bad in ([], "text", ["a", 5])]
    results = results_of(write_rows(tmp_path / "in.jsonl", rows), {}, ENCODERS / "bert", backend="numpy")
    with npgpt.load(ENCODERS / "bert", backend="numpy") as model:
        expected = model.rerank("cats", documents)
    np.testing.assert_allclose([result["scores"] for result in results[:3]], [expected] * 3, atol=1e-5)
    assert ["error" in result for result in results[3:]] == [True] * 3


def test_rows_embed_with_dimensions_and_a_prompt(tmp_path):
    folder, asked = embedder(tmp_path / "model", **SETTINGS["prompts"]), {"dimensions": 8, "prompt_name": "passage"}
    rows = [{"prompt": "a cat", "embed": True, **asked}, {"url": "/v1/embeddings", "body": {"input": "a cat", **asked}}]
    results = results_of(write_rows(tmp_path / "in.jsonl", rows), {}, folder, backend="numpy")
    with npgpt.load(folder, backend="numpy") as model:
        expected = model.embed(["a cat"] * 2, **asked)
    np.testing.assert_allclose([result["embedding"] for result in results], expected, atol=1e-6)


def test_rows_choose_their_adapter_and_a_job_resumes_only_with_the_same(tmp_path):
    folders = TINY.parent / "adapters"
    keywords = {"backend": "numpy", "adapters": {"tuned": folders / "lora"}}
    greedy = {"prompt": "Hello", "temperature": 0, "max_tokens": 8}
    rows = [greedy, greedy | {"adapter": "tuned"}, {"body": greedy | {"model": "tuned"}}]
    input = write_rows(tmp_path / "in.jsonl", [*rows, {"prompt": "Hello", "score": True, "adapter": "tuned"}])
    *generated, scored = results_of(input, {}, TINY / "llama", **keywords)
    with npgpt.load(TINY / "llama", **keywords) as model:
        base, tuned = (model.generate(**greedy, adapter=name).tokens for name in (None, "tuned"))
        np.testing.assert_allclose(scored["scores"], model.score("Hello", adapter="tuned"), atol=1e-5)
    assert [result["tokens"] for result in generated] == [base, tuned, tuned] and base != tuned
    with pytest.raises(npgpt.InvalidRequest, match="--lora tuned"):
        results_of(input, {}, TINY / "llama", backend="numpy", adapters={"tuned": folders / "patterns"})
