"""Healing, filling in the middle, truncation, and the keywords that ban or stop at tokens."""

import json
import shutil

import numpy as np
import pytest

import npgpt
from npgpt.text.healing import Healer
from npgpt.text.tokenizer import load_tokenizer
from tests.support.tiny import TINY
from tests.text.cases import DEFINITIONS

GREEDY = {"temperature": 0}
HELLO = [{"role": "user", "content": "the"}]
PREFIX, SUFFIX, MIDDLE = 300, 301, 302


@pytest.fixture(scope="module")
def model():
    with npgpt.load(TINY / "llama") as model:
        yield model


def with_tokens(folder, names):
    added = {str(PREFIX + n): {"content": name, "special": True} for n, name in enumerate(names)}
    path = folder / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"added_tokens_decoder": added}))
    return npgpt.load(folder, backend="numpy")


@pytest.fixture(scope="module")
def coder(tmp_path_factory):
    folder = shutil.copytree(TINY / "llama", tmp_path_factory.mktemp("coder") / "model")
    with with_tokens(folder, ["<fim_prefix>", "<fim_suffix>", "<fim_middle>"]) as model:
        yield model


@pytest.fixture(scope="module")
def spaced(tmp_path_factory):
    """Its tokenizer adds a start token and a space, as Llama 2's does."""
    folder = shutil.copytree(TINY / "llama", tmp_path_factory.mktemp("spaced") / "model")
    (folder / "tokenizer.json").write_text(json.dumps(DEFINITIONS["llama"]))
    (folder / "tokenizer_config.json").write_text('{"chat_template": "<s>{{ messages[0].content }}"}')
    with npgpt.load(folder, backend="numpy") as model:
        yield model


def fed(call, prompt, **options):
    """The ids that the model is given."""
    seen = []
    call(prompt, **{"max_tokens": 1} | options, logits_processor=lambda ids, logits: seen.append(ids) or logits)
    return seen[0]


def test_healing_completes_a_token_and_gives_only_new_text(model):
    (the,) = model.tokenizer.encode(" the")
    out = model.generate("a th", heal=True, max_tokens=1, logit_bias={the: 100})
    assert (out.text, out.tokens, out.prompt_tokens) == ("e", [the], 1)
    assert model.generate("a th", max_tokens=1, logit_bias={the: 100}).text == " the"


@pytest.mark.parametrize("name", ["model", "spaced"])
@pytest.mark.parametrize("prompt", ["the c", "t", "the th", "the ", "a 日", "a<|im_end|>", "a</s>", ""])
def test_the_healed_tokens_spell_the_prompt_and_then_the_text(request, name, prompt):
    model = request.getfixturevalue(name)
    kept, whole = fed(model.generate, prompt, heal=True), model.tokenizer.encode(prompt)
    for seed in range(4):
        out = model.generate(prompt, heal=True, max_tokens=8, seed=seed, ignore_eos=True)
        before, after = (b"".join(map(model.tokenizer.token_bytes, ids)) for ids in (whole, kept + out.tokens))
        after = after.removeprefix(b"<|endoftext|>")  # stands in for a prompt of which nothing is kept
        assert after.startswith(before)
        assert after[len(before) :].decode(errors="replace") == out.text


def test_healing_spells_the_prompt_only_as_the_tokenizer_might(model):
    space, the = model.tokenizer.encode(" "), model.tokenizer.encode(" the")
    out = model.generate("a th", heal=True, max_tokens=1, logit_bias={space[0]: 100, the[0]: 50})
    assert out.tokens == the


def test_healing_may_leave_an_indent_its_last_space_for_the_next_word():
    vocab = {token: n for n, token in enumerate(["Ġ", "a", "ĠĠ", "ĠĠĠ", "Ġa"])}
    files = {"vocab.json": json.dumps(vocab).encode(), "merges.txt": "Ġ Ġ\nĠĠ Ġ\nĠ a".encode()}
    assert set(Healer(load_tokenizer(files), 5).allowed(b"  ")) == {vocab["Ġ"], vocab["ĠĠ"], vocab["ĠĠĠ"]}


def test_a_stop_token_that_ends_a_healed_prompt_stops_nothing(model):
    (space,) = model.tokenizer.encode(" ")
    out = model.generate("a ", heal=True, stop_token_ids=[space], logit_bias={space: 100})
    assert (out.tokens, out.finish_reason) == ([space, space], "stop")


def test_a_suffix_goes_between_the_markers(coder):
    before, after = map(coder.tokenizer.encode, ("a th", " cat"))
    assert fed(coder.generate, "a th", suffix=" cat") == [PREFIX, *before, SUFFIX, *after, MIDDLE]
    assert fed(coder.generate, "", suffix="") == [PREFIX, SUFFIX, MIDDLE]
    assert fed(coder.generate, "a th", suffix=" cat", heal=True) == [PREFIX, before[0], SUFFIX, *after, MIDDLE]
    out = coder.generate("a", suffix="b", logit_bias={SUFFIX: 100})
    assert (out.text, out.finish_reason) == ("", "stop")


def test_a_layout_with_the_suffix_first(tiny_copy):
    with with_tokens(tiny_copy("llama"), ["[PREFIX]", "[SUFFIX]", "<|repo_name|>"]) as model:
        assert model.generate("a", suffix="b", logit_bias={302: 100}).tokens == [302]
        a, b = model.tokenizer.encode("ab")
        assert fed(model.generate, "a", suffix="b") == [SUFFIX, b, PREFIX, a]


def test_a_suffix_gains_no_space():
    tokenizer = load_tokenizer({"tokenizer.json": json.dumps(DEFINITIONS["llama"]).encode()})
    for text in ("the cat", " cat", "\n"):
        assert b"".join(map(tokenizer.token_bytes, tokenizer.encode_continuation(text))) == text.encode()


def test_truncation_keeps_the_end_and_leaves_room(model):
    context, text = model.info.context_length, "a cat, the hat. " * 20_000
    ids = model.tokenizer.encode(text)
    with pytest.raises(npgpt.ContextTooLong):
        model.generate(text)
    for prompt in (text, ids, np.array(ids)):
        assert fed(model.generate, prompt, truncate=True, max_tokens=5) == ids[5 - context :]
    assert len(model.generate(text, truncate=True, max_tokens=5, ignore_eos=True).tokens) == 5
    assert model.generate(text, truncate=True, max_tokens=context).prompt_tokens == context // 2
    assert fed(model.generate, "a cat", truncate=True) == model.tokenizer.encode("a cat")


def test_truncation_fits_a_cache_that_is_smaller_than_the_context():
    with npgpt.load(TINY / "llama", backend="numpy", kv_memory=100_000) as model:
        slots = model.runtime.engine.limits.longest
        out = model.generate("a " * 500, truncate=True, max_tokens=5, ignore_eos=True)
        assert out.prompt_tokens + len(out.tokens) == slots < model.info.context_length


def test_truncation_keeps_the_start_token(spaced):
    text, cat = "the " * 5000 + "cat", spaced.tokenizer.token_id("▁cat")
    for call, prompt in ((spaced.generate, text), (spaced.chat, [{"role": "user", "content": text}])):
        ids = fed(call, prompt, truncate=True)
        assert (ids[0], ids[-1], len(ids)) == (1, cat, spaced.info.context_length - 1)


def test_truncation_keeps_what_is_nearest_to_the_gap(coder):
    room = coder.info.context_length - 4
    a, b = coder.tokenizer.encode("ab")
    ids = fed(coder.generate, "x" * 9 + "a" * 9000, suffix="b" * 9000 + "x", truncate=True)
    assert ids == [PREFIX, *[a] * (room - room // 4), SUFFIX, *[b] * (room // 4), MIDDLE]
    assert fed(coder.generate, "a", suffix="b" * 9000, truncate=True) == [PREFIX, a, SUFFIX, *[b] * (room - 1), MIDDLE]
    with pytest.raises(npgpt.ContextTooLong):
        coder.generate("a", suffix="b" * 900_000)


def test_min_tokens_holds_back_the_end_token_stop_ids_and_stop_strings(model):
    assert len(model.generate("a", min_tokens=3, logit_bias={2: 100}).tokens) == 4
    out = model.generate("a", min_tokens=2, stop_token_ids=[5], logit_bias={5: 100, 6: 50}, ignore_eos=True, **GREEDY)
    assert (out.tokens, out.text, out.finish_reason) == ([6, 6, 5], "$$", "stop")
    assert model.generate("a", min_tokens=2, stop="#", logit_bias={5: 100}).text == "##"


@pytest.mark.parametrize("size", [1, 2, 4])
def test_no_ngram_is_repeated_and_nothing_else_is_banned(model, size):
    def by_definition(ids, logits):
        for start in range(len(ids) - size + 1):
            if ids[start : start + size - 1] == ids[len(ids) - size + 1 :]:
                logits[ids[start + size - 1]] = -np.inf
        return logits

    options = {"max_tokens": 30, "logit_bias": {5: 100, 6: 90}, "ignore_eos": True, **GREEDY}
    out = model.generate([5, 6], no_repeat_ngram_size=size, **options)
    assert out == model.generate([5, 6], logits_processor=by_definition, **options) != model.generate([5, 6], **options)


def test_a_processor_that_raises_fails_only_its_own_request(model):
    with model.stream("a", max_tokens=9, seed=1) as other:
        next(other)
        with pytest.raises(ZeroDivisionError):
            model.generate("b", logits_processor=lambda ids, logits: 1 / 0)
        list(other)
    assert other.result() == model.generate("a", max_tokens=9, seed=1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"suffix": "x"}, "fill-in-the-middle tokens"),
        ({"suffix": 1}, "suffix must be a string"),
        ({"heal": 1}, "heal must be True or False"),
        ({"heal": True, "regex": "a"}, "can't be combined"),
        ({"truncate": True, "max_tokens": "x"}, "max_tokens must be"),
        ({"min_tokens": 5, "max_tokens": 4}, "min_tokens must be a whole number from 0 to 4"),
        ({"stop_token_ids": 3}, "list of token ids"),
        ({"stop_token_ids": [10**6]}, "token id in stop_token_ids"),
        ({"no_repeat_ngram_size": -1}, "no_repeat_ngram_size"),
        ({"logits_processor": "os.system"}, "Python function"),
        ({"logits_processor": lambda ids, logits: None}, "must return a NumPy array"),
        ({"logits_processor": lambda ids, logits: logits * np.nan}, "NaN"),
        ({"logits_processor": lambda ids, logits: logits - np.inf}, "no token .* under logits_processor"),
    ],
)
def test_refusals(model, options, message):
    with pytest.raises(npgpt.InvalidRequest, match=message):
        model.generate("a", **options)


def test_a_processor_that_calls_its_model_is_named(model):
    with pytest.raises(npgpt.NpgptError, match="logits_processor"):
        model.generate("a", logits_processor=lambda ids, logits: model.logits(ids)[-1])


def test_chat_takes_no_suffix_and_an_empty_one_needs_no_markers(model):
    with pytest.raises(npgpt.InvalidRequest, match="not with messages"):
        model.chat(HELLO, suffix="x")
    assert fed(model.generate, "a", suffix="") == model.tokenizer.encode("a")
