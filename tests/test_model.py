import json
import pickle
import re

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import npgpt
from npgpt import NpgptError
from npgpt.kernels.sets import chosen_set
from tests.engine.toy import GOLDEN
from tests.support.tiny import TINY, golden

MESSAGES = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def model():
    with npgpt.load(TINY / "gpt2", backend="numpy") as model:
        yield model


def speaking(model, text):
    """Keywords that leave the model no choice but `text`."""
    return {"regex": re.escape(text), "temperature": 0}


def test_info(model):
    info = model.info
    assert (info.family, info.layers, info.width, info.vocab, info.context_length) == ("gpt2", 3, 64, 307, 192)
    assert (info.precision, info.commit) == ("float16", None)
    assert (info.threads, info.kernel_set) == (None, None)
    with npgpt.load(TINY / "gpt2", threads=2, kv_memory="1MiB") as native:
        assert (native.info.threads, native.info.kernel_set, native.info.kv_memory) == (2, chosen_set().name, 1 << 20)


def test_greedy_tokens_and_their_text(model):
    expected = golden("gpt2")
    out = model.generate(np.array(expected.prompt), max_tokens=len(expected.greedy), temperature=0)
    assert (out.tokens, out.finish_reason, out.prompt_tokens) == (expected.greedy, "length", len(expected.prompt))
    assert out.text == model.tokenizer.decode(out.tokens) and out.logprobs is None


def test_repetition_penalty_as_in_transformers(model):
    case = GOLDEN["penalised"]
    out = model.generate(case["prompt"], max_tokens=30, temperature=0, repetition_penalty=case["repetition_penalty"])
    assert out.tokens == case["tokens"]


def test_a_seed_repeats_and_no_seed_does_not(model):
    def tokens(seed):
        return model.generate("a", max_tokens=12, temperature=5, seed=seed, ignore_eos=True).tokens

    assert tokens(1) == tokens(1) != tokens(2)
    assert tokens(None) != tokens(None)


def test_prompts_of_very_different_lengths_in_one_batch(model):
    prompts, options = [golden("gpt2").prompt[:length] for length in (1, 7, 137)], {"max_tokens": 8, "seed": 3}
    assert model.generate_batch(prompts, **options) == [model.generate(prompt, **options) for prompt in prompts]
    assert model.generate_batch([]) == []


def test_scores_and_prompt_logprobs(model):
    expected = golden("gpt2")
    ids, rows, logits = expected.ids, expected.rows[:-1], expected.logits[:-1].astype(np.float64)
    logprobs = logits - np.log(np.exp(logits).sum(-1, keepdims=True))
    scores = model.score(ids)
    assert scores.dtype == np.float32 and scores.shape == (len(ids) - 1,)
    np.testing.assert_allclose(scores[rows], logprobs[range(len(rows)), np.take(ids, np.add(rows, 1))], atol=1e-4)
    np.testing.assert_allclose(model.score(ids[70:], context=ids[:70]), scores[69:], atol=1e-4)

    out = model.generate(ids, max_tokens=0, prompt_logprobs=2)
    assert (out.tokens, out.finish_reason, out.prompt_logprobs[0]) == ([], "length", None)
    assert [entry.token for entry in out.prompt_logprobs[1:]] == ids[1:]
    np.testing.assert_allclose([entry.logprob for entry in out.prompt_logprobs[1:]], scores, atol=1e-4)
    assert [out.prompt_logprobs[row + 1].top[0][0] for row in rows] == logits.argmax(-1).tolist()


def test_hidden_states_and_logits_in_steps_shared_with_a_stream(model):
    expected = golden("gpt2")
    with model.stream("a", ignore_eos=True) as stream:
        next(stream)
        hidden, logits = model.hidden_states(expected.ids), model.logits(expected.ids)
    np.testing.assert_allclose(hidden[:, expected.rows], expected.hidden_states, rtol=1e-4, atol=1e-4)
    np.testing.assert_allclose(logits[expected.rows], expected.logits, atol=1e-4)


def test_scores_of_next_to_nothing(model):
    assert model.score([5]).shape == model.score("").shape == model.score("", context="a").shape == (0,)
    assert model.score([5], context="").tolist() == model.score([0, 5]).tolist()


def test_an_empty_prompt_is_the_start_token(model):
    outs = [model.generate(prompt, max_tokens=4, seed=0) for prompt in ("", [], [0])]
    assert outs[0] == outs[1] == outs[2]


def test_the_end_token(model):
    out = model.generate("a", logit_bias={0: 100})
    assert (out.text, out.tokens, out.finish_reason) == ("", [0], "stop")
    out = model.generate("a", logit_bias={0: 100}, ignore_eos=True, max_tokens=2)
    assert (out.text, out.finish_reason) == ("<|endoftext|>" * 2, "length")


def test_the_end_of_the_context(model):
    for length, new in [(188, 4), (192, 0)]:
        out = model.generate([1] * length, max_tokens=50, ignore_eos=True)
        assert (len(out.tokens), out.finish_reason) == (new, "length")
    for call in (model.generate, model.stream, model.logits, model.score, model.hidden_states):
        with pytest.raises(NpgptError, match=r"193 tokens.* 192"):
            call([1] * 193)


def test_streaming_splits_no_character(model):
    text = "日本語 🎉 é"
    chunks = list(model.stream("a", **speaking(model, text)))
    assert "".join(chunk.text for chunk in chunks) == text and len(chunks) > len(text)
    assert [chunk.finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["stop"]
    assert model.generate("a", max_tokens=4, **speaking(model, text)).text == "日\ufffd"


@pytest.mark.parametrize(
    ("stop", "text"),
    [("qz", "zq the "), ("q t", "z"), (" th", "zq"), (["no", "zq"], ""), ("qzx!", "zq the qzx")],
)
def test_stop_strings(model, stop, text):
    assert len(model.tokenizer.encode(" the")) == 1  # so " th" ends inside a token
    chunks = model.stream("the qz", stop=stop, **speaking(model, "zq the qzx"))
    assert "".join(chunk.text for chunk in chunks) == text


def test_every_id_decodes_though_the_head_has_spare_rows(model):
    out = model.generate("a", temperature=100, top_p=1, max_tokens=30, seed=0, logit_bias={303: 1e4})
    assert max(out.tokens) < model.tokenizer.vocab_size < 303


def test_a_schema_holds_even_when_requests_give_way_to_each_other():
    schema = {"type": "array", "items": {"enum": ["yes", "no"]}, "minItems": 12, "maxItems": 12}
    with npgpt.load(TINY / "gpt2", backend="numpy", kv_memory=4 * 73728) as model:
        outs = model.generate_batch(["a", "b", "c"], json_schema=schema, seed=1)
    assert min(len(out.tokens) for out in outs) > 32  # so the three needed more than four pages
    assert [(len(json.loads(out.text)), out.finish_reason) for out in outs] == [(12, "stop")] * 3


def test_chat(model):
    with npgpt.load(TINY / "llama", backend="numpy") as chatty:
        out = chatty.chat(MESSAGES, seed=0, max_tokens=5)
        text = "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n"
        assert out.tokens == chatty.generate(text, seed=0, max_tokens=5).tokens
        assert [chunk.tokens[0] for chunk in chatty.stream_chat(MESSAGES, seed=0, max_tokens=5)] == out.tokens
        long = chatty.chat([{"role": "user", "content": "\x07" * 160}], ignore_eos=True)
        assert long.prompt_tokens + len(long.tokens) == 192
    with pytest.raises(NpgptError, match="no chat template"):
        model.chat(MESSAGES)


def test_with_no_tokenizer():
    with npgpt.load(TINY / "gpt_neox", backend="numpy") as model:
        out = model.generate([1, 2], max_tokens=3, ignore_eos=True)
        assert (model.tokenizer, out.text, len(out.tokens)) == (None, "", 3)
        for prompt, options in [("a", {}), ([1], {"stop": "a"}), ([1], {"regex": "a"})]:
            with pytest.raises(NpgptError, match="tokenizer"):
                model.generate(prompt, **options)


@pytest.mark.parametrize(
    "options",
    [
        *({name: bad} for name in ("temperature", "top_p", "min_p") for bad in (-1, np.nan, np.inf, "1", 10**5000)),
        *({name: bad} for name in ("max_tokens", "top_k", "seed", "logprobs") for bad in (-1, 1.5, True, 10**5000)),
        *({"repetition_penalty": 0}, {"frequency_penalty": np.nan}, {"prompt_logprobs": 1001}, {"ignore_eos": "no"}),
        *({"logit_bias": bad} for bad in ({307: 1}, {-1: 1}, {"1": 1}, {1: np.nan}, [1])),
        *({"stop": bad} for bad in ("", [1], 5, "\ud800", ["a"] * 257, "a" * 1001)),
        *({"regex": "("}, {"temprature": 1}),
    ],
    ids=lambda options: next(iter(options)),
)
def test_a_bad_keyword_is_named_at_once(model, options):
    with pytest.raises(NpgptError, match=next(iter(options))):
        model.stream("a", **options)


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        *(([1, bad], "0 to 306") for bad in (307, -1, 2**70, 1.0, True, "a", None, [1])),
        (np.array([1.0]), "0 to 306"),
        (np.ones((1, 2), int), "shape"),
        *((bad, "text or a list") for bad in (None, 5, b"a", {1})),
        ("a\ud800", "surrogate"),
        (range(10**12), "context is 192"),
    ],
)
def test_a_bad_prompt(model, prompt, message):
    for call in (model.generate, model.logits, model.score, lambda bad: model.score(bad, context="a")):
        with pytest.raises(NpgptError, match=message):
            call(prompt)


def test_a_huge_prompt_is_refused_unread(model, monkeypatch):
    monkeypatch.setattr(model.tokenizer, "encode", None)
    with pytest.raises(NpgptError, match=r"100000000 characters.*192"):
        model.generate("a" * 100_000_000)


@pytest.mark.parametrize(
    "keywords", [{"quant": "int3"}, {"threads": 0}, {"threads": 10**6}, {"backend": "gpu"}, {"kv_memory": "lots"}]
)
def test_load_checks_its_keywords_before_it_looks_for_the_model(keywords, tmp_path):
    with pytest.raises(NpgptError, match=next(iter(keywords))):
        npgpt.load(tmp_path, **keywords)


def test_a_damaged_tokenizer_is_named(tiny_copy):
    folder = tiny_copy("gpt2")
    (folder / "tokenizer.json").write_text("{}")
    with pytest.raises(NpgptError, match=r"tokenizer\.json"):
        npgpt.load(folder, backend="numpy")


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_weights_that_give_nan_fail_only_the_requests_that_meet_them(tiny_copy, backend):
    path = tiny_copy("gpt2_scaled_by_depth") / "model.safetensors"
    tensors = load_file(path)
    tensors[next(name for name in tensors if "wpe" in name)][5] = 3e38  # its sum overflows
    save_file(tensors, path)
    with npgpt.load(path.parent, backend=backend) as model:
        before = model.generate([1], max_tokens=3, seed=0)
        for call in (model.generate, model.score):
            with pytest.raises(NpgptError, match="NaN"):
                call([1] * 9)
        assert model.generate([1], max_tokens=3, seed=0) == before  # on the page that holds the NaN


def test_a_closed_model_and_other_misuse(model):
    with npgpt.load(TINY / "gpt2", backend="numpy") as closed:
        stream = closed.stream("a")
    closed.close()
    for call in (lambda: next(stream), lambda: closed.generate("a"), lambda: closed.logits([1])):
        with pytest.raises(NpgptError, match="closed"):
            call()
    with pytest.raises(NpgptError, match="list of prompts"):
        model.generate_batch("abc")
    with pytest.raises(NpgptError, match="each process"):
        pickle.dumps(model)
