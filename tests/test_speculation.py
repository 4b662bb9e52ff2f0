"""Speculation as users meet it, on the native backend."""

import json

import numpy as np
import pytest
from click.testing import CliRunner

import npgpt
from npgpt.binding import memory
from npgpt.cli import main
from tests.support.drafts import draft_eagerly
from tests.support.tiny import TINY, backend_of, edit_config, edit_tensors, page_bytes, read_tensors

GPT2 = TINY / "gpt2"
PROMPTS = ["the cat sat on the mat, and the cat sat on the", "a", "one two three " * 6]
SCHEMA = {
    "type": "object",
    "properties": {"the first of the names": {"type": "boolean"}, "another one": {"enum": ["there and back", "none"]}},
    "required": ["the first of the names", "another one"],
    "additionalProperties": False,
}
CASES = {
    "greedy": {"temperature": 0},
    "sampled": {},
    "top-k": {"top_k": 3, "min_p": 0.05},
    "penalties": {"repetition_penalty": 1.3, "frequency_penalty": 0.2, "logit_bias": {5: 2}},
    "stop": {"temperature": 0.3, "stop": ["e", "the"]},
    "schema": {"json_schema": SCHEMA},
    "regex": {"regex": "(yes|no), and then [a-z]{3} again and again [0-9]+"},
}


@pytest.fixture(autouse=True)
def eager(monkeypatch):
    """Every guess is drafted, whatever this machine's timings say."""
    draft_eagerly(monkeypatch)


@pytest.fixture(scope="module", params=[{}, {"quant": "int4", "kv_cache": "int8"}], ids=["float16", "int4"])
def models(request):
    """Without speculation, with lookup, and with a draft model that is partly right or always right."""
    return [npgpt.load(GPT2, **request.param, **how) for how in ({"speculate": False}, {}, {"draft": GPT2})]


@pytest.mark.parametrize("case", CASES)
def test_tokens_text_and_logprobs_are_the_same_alone_and_in_a_batch(models, case):
    plain, *others = models
    options = {"max_tokens": 70, "seed": 4, "logprobs": 2, "ignore_eos": True, **CASES[case]}
    expected = [plain.generate(prompt, **options) for prompt in PROMPTS]
    assert not any(out.drafted_tokens for out in expected)
    for model in others:
        outs = model.generate_batch(PROMPTS, **options)
        assert outs == expected == [model.generate(prompt, **options) for prompt in PROMPTS]
        assert list(model.stream(PROMPTS[0], **options)) == list(plain.stream(PROMPTS[0], **options))
        assert sum(out.drafted_tokens for out in outs) > 0
    assert sum(out.accepted_tokens for out in outs) > 0


def test_forced_text_is_drafted(models):
    out = models[1].generate("a", regex="the quick brown fox jumps over lazy dogs", temperature=0)
    assert out.accepted_tokens > len(out.tokens) / 2


@pytest.mark.parametrize("spare", [-7, 13])
def test_heads_may_be_padded_to_different_sizes(tiny_copy, spare):
    padded, name = tiny_copy("gpt2"), "transformer.wte.weight"
    table = np.resize(read_tensors(padded)[name], (307 + spare, 64))
    edit_tensors(edit_config(padded, vocab_size=len(table)), {name: table})
    for model, draft in (GPT2, padded), (padded, GPT2):
        with npgpt.load(model, draft=draft) as drafted, npgpt.load(model, speculate=False) as plain:
            prompt = [1, 2, plain.info.vocab - 1]
            out = drafted.generate(prompt, seed=1, max_tokens=40, ignore_eos=True)
            assert out == plain.generate(prompt, seed=1, max_tokens=40, ignore_eos=True) and out.accepted_tokens


def test_another_vocabulary_is_refused(tiny_copy):
    other = tiny_copy("gpt2")
    definition = json.loads((other / "tokenizer.json").read_text())
    vocab = definition["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    (other / "tokenizer.json").write_text(json.dumps(definition))
    with pytest.raises(npgpt.InvalidRequest, match=r"needs the vocabulary of .* its token \d+ is b'b', and not b'a'"):
        npgpt.load(GPT2, draft=other)
    with pytest.raises(npgpt.InvalidRequest, match="it has 999 tokens, and not 307"):
        npgpt.load(GPT2, draft=edit_config(tiny_copy("gptj"), vocab_size=999))
    npgpt.load(GPT2, draft=other, speculate=False).close()


def test_only_models_that_predict_tokens_draft_or_are_drafted_for(tiny_copy):
    encoder, headless = TINY.parent / "encoders" / "bert", edit_config(tiny_copy("mistral"), architectures=["Model"])
    edit_tensors(headless, {"lm_head.weight": None})
    for model, draft in (encoder, encoder), (GPT2, encoder), (encoder, GPT2), (TINY / "mistral", headless):
        with pytest.raises(npgpt.InvalidRequest, match="predicts no tokens"):
            npgpt.load(model, draft=draft)


@pytest.mark.parametrize(
    ("keywords", "message"), [({"speculate": "no"}, "True or False"), ({"draft": 3}, "Hub id or a path")]
)
def test_bad_keywords(keywords, message):
    with pytest.raises(npgpt.InvalidRequest, match=message):
        npgpt.load(GPT2, **keywords)


def test_the_draft_model_counts_in_memory_and_shares_the_threads(monkeypatch):
    with npgpt.load(GPT2, kv_memory="1MB") as plain, npgpt.load(GPT2, kv_memory="1MB", draft=GPT2) as drafted:
        main, draft = drafted.runtime.engine._driver.scheduler._backends
        assert main.team is draft.team
        both = page_bytes(drafted) + draft.groups[0].page_bytes
        assert main.groups[0].pages * both <= 10**6 < backend_of(plain).groups[0].pages * both
        enough = memory.memory_needed(main.weight_bytes)
    monkeypatch.setattr(memory, "available_memory", lambda **_: enough)
    npgpt.load(GPT2).close()
    with pytest.raises(npgpt.Unavailable, match="of it for the draft model"):
        npgpt.load(GPT2, draft=GPT2)


def test_the_numpy_backend_says_that_it_does_not_speculate(caplog):
    with npgpt.load(GPT2, backend="numpy", draft=GPT2) as model:
        assert not model.generate(PROMPTS[2], max_tokens=9).drafted_tokens
    assert "does not speculate" in caplog.text


def test_the_commands_take_its_flags_and_only_generate_reports_its_counts(tmp_path):
    def run(*arguments):
        result = CliRunner().invoke(main, [*map(str, arguments), "-m", str(GPT2), "--seed", "1", "--max-tokens", "30"])
        assert result.exit_code == 0, result.output
        return result.stdout

    drafted, plain = (
        json.loads(run("generate", "hi", "--json", *flags)) for flags in (["--draft", GPT2], ["--no-speculate"])
    )
    assert drafted["drafted_tokens"] >= drafted["accepted_tokens"] > 0 == plain["drafted_tokens"]
    assert drafted["tokens"] == plain["tokens"]
    (tmp_path / "in.jsonl").write_text(json.dumps({"prompt": PROMPTS[2]}))
    run("batch", tmp_path / "in.jsonl", "-o", tmp_path / "drafted", "--draft", GPT2)
    run("batch", tmp_path / "in.jsonl", "-o", tmp_path / "plain", "--no-speculate")
    for suffix in "", ".state.json":
        assert (tmp_path / f"drafted{suffix}").read_text() == (tmp_path / f"plain{suffix}").read_text()
