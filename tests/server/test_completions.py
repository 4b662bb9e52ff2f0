import json
import re
from itertools import pairwise

import numpy as np
import pytest

import npgpt
from tests.server.raw import begin, post
from tests.support.tiny import golden
from tests.text.cases import DEFINITIONS

GOLDEN = golden("llama")
LONG = {"ignore_eos": True}


@pytest.fixture
def complete(server):
    return lambda prompt, **keywords: server.client.completions.create(model="tiny", prompt=prompt, **keywords)


def test_greedy_text_equals_transformers(complete, model):
    reply = complete(GOLDEN.prompt, max_tokens=len(GOLDEN.greedy), temperature=0)
    (choice,) = reply.choices
    assert (choice.text, choice.finish_reason, choice.logprobs) == (
        model.tokenizer.decode(GOLDEN.greedy),
        "length",
        None,
    )
    assert (reply.usage.prompt_tokens, reply.usage.total_tokens) == (len(GOLDEN.prompt), len(GOLDEN.ids))
    assert (reply.object, reply.model) == ("text_completion", "tiny")


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_gives_the_prompts_logprobs_as_transformers_does(complete, model, max_tokens):
    (choice,) = complete(GOLDEN.ids, max_tokens=max_tokens, echo=True, logprobs=2).choices
    found = choice.logprobs
    assert choice.text.startswith(model.tokenizer.decode(GOLDEN.ids))
    assert {len(part) for part in found.model_dump().values()} == {len(GOLDEN.ids) + max_tokens}
    assert found.token_logprobs[0] is found.top_logprobs[0] is None
    expected = GOLDEN.logits - np.logaddexp.reduce(GOLDEN.logits, axis=-1, keepdims=True)
    for row, logprobs in zip(GOLDEN.rows, expected, strict=True):
        if row + 1 < len(GOLDEN.ids):
            assert found.token_logprobs[row + 1] == pytest.approx(logprobs[GOLDEN.ids[row + 1]], abs=1e-3)
            assert list(found.top_logprobs[row + 1].values())[:2] == pytest.approx(np.sort(logprobs)[:-3:-1], abs=1e-3)


def test_offsets_and_tokens_of_split_characters(complete):
    (choice,) = complete("x日 y", max_tokens=0, echo=True, logprobs=0).choices
    assert choice.logprobs.tokens[:4] == ["x", "bytes:\\xe6", "bytes:\\x97", "bytes:\\xa5"]
    assert choice.logprobs.text_offset[:5] == [0, 1, 1, 1, 2]


@pytest.mark.parametrize(
    ("prompt", "pieces"),
    [
        ("the cat", ["", "the", " cat"]),
        ("", [""]),
        ("<s>the</s>the cat", ["<s>", "the", "</s>", "the", " cat"]),  # each "the" is encoded with a space
        ("a\u0301 cat the", ["", "", "", "a\u0301", " cat", " the"]),  # the accent is joined to its letter
    ],
)
def test_offsets_index_the_text_when_the_tokenizer_changes_it(tiny_copy, prompt, pieces):
    definition, folder = DEFINITIONS["llama"], tiny_copy("llama")
    normaliser = {"type": "Sequence", "normalizers": [{"type": "NFC"}, definition["normalizer"]]}
    (folder / "tokenizer.json").write_text(json.dumps(definition | {"normalizer": normaliser}))
    (folder / "tokenizer_config.json").write_text("{}")
    with npgpt.load(folder, backend="numpy") as model:
        bias = {model.tokenizer.token_id("at"): 100}
        body = {"prompt": prompt, "echo": True, "logprobs": 0, "max_tokens": 2, "logit_bias": bias}
        (choice,) = post(model, "/v1/completions", body)[1]["choices"]
    offsets = [*choice["logprobs"]["text_offset"], None]
    assert [choice["text"][start:end] for start, end in pairwise(offsets)] == [*pieces, "at", "at"]


def test_offsets_skip_bytes_that_make_no_character_and_end_with_the_text(complete, model):
    lead, letter = model.tokenizer.encode("日")[0], model.tokenizer.encode("x")[0]
    (choice,) = complete([lead, letter], echo=True, logprobs=0, logit_bias={letter: 100}, stop="xxx").choices
    assert (choice.text, choice.logprobs.text_offset) == ("\ufffdx", [0, 1, 2, 2, 2])


def test_the_defaults_are_openais(complete, model):
    expected = model.generate("The river", max_tokens=16, temperature=1, top_p=1, seed=5)
    assert complete("The river", seed=5).choices[0].text == expected.text


def test_each_sampling_parameter_reaches_the_engine(complete, model):
    common = {"max_tokens": 40, "seed": 3, "temperature": 1, "top_p": 1} | LONG
    plain = model.generate("The river", **common).text
    for change in (
        {"temperature": 0.3},
        {"top_p": 0.3},
        {"top_k": 2},
        {"min_p": 0.5},
        {"frequency_penalty": -2},
        {"presence_penalty": -2},
        {"repetition_penalty": 0.3},
        {"logit_bias": {70: 100}},
    ):
        text = complete("The river", extra_body=common | change).choices[0].text
        assert plain != text == model.generate("The river", **common | change).text, change


def test_many_prompts_and_choices(complete, model):
    prompts = ["one", [5, 6, 7]]
    reply = complete(prompts, n=3, seed=-2, max_tokens=5, extra_body=LONG)
    alone = [
        model.generate(prompt, max_tokens=5, temperature=1, top_p=1, seed=seed, **LONG).text
        for prompt in prompts
        for seed in (2**64 - 2, 2**64 - 1, 0)
    ]
    assert [(choice.index, choice.text) for choice in reply.choices] == list(enumerate(alone))
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(model.tokenizer.encode("one")) + 3, 30)


@pytest.mark.parametrize(
    "options", [{}, {"logprobs": 1}, {"logprobs": 1, "echo": True}, {"echo": True, "max_tokens": 0}]
)
def test_a_stream_adds_up_to_the_whole_reply(complete, options):
    options = {"n": 2, "seed": 1, "max_tokens": 30} | options
    whole = complete(["日本", "a b"], **options)
    *chunks, total = complete(["日本", "a b"], stream=True, stream_options={"include_usage": True}, **options)
    assert (total.choices, total.usage) == ([], whole.usage)
    assert {(chunk.id, chunk.usage) for chunk in chunks} == {(total.id, None)}
    for choice in whole.choices:
        pieces = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(piece.text for piece in pieces) == choice.text
        assert [piece.finish_reason for piece in pieces] == [None] * (len(pieces) - 1) + [choice.finish_reason]
        for name, values in choice.logprobs or ():
            if name != "top_logprobs":
                assert [value for piece in pieces for value in getattr(piece.logprobs, name)] == pytest.approx(
                    values, abs=1e-4
                )


def test_events_on_the_wire(server):
    response = begin(server, {"prompt": "a", "stream": True, "max_tokens": 3}).getresponse()
    *events, done, rest = response.read().decode().replace(": keep-alive\n\n", "").split("\n\n")
    assert response.headers.get_content_type() == "text/event-stream"
    assert (done, rest) == ("data: [DONE]", "")
    assert {json.loads(event.removeprefix("data: "))["object"] for event in events} == {"text_completion"}


def test_a_stop_string_across_tokens_is_never_streamed(complete):
    options = {"stop": ["xyz", "7 8"], "max_tokens": 30}
    forced = {"response_format": {"type": "regex", "regex": "ab7 7 8cd"}}
    pieces = [chunk.choices[0] for chunk in complete("a", stream=True, extra_body=forced, **options)]
    assert ("".join(piece.text for piece in pieces), pieces[-1].finish_reason) == ("ab7 ", "stop")


def test_a_regex_holds(complete):
    held = {"response_format": {"type": "regex", "regex": "[0-9]{3}-(é|ß)"}}
    choices = complete("a", n=8, extra_body=held).choices
    assert all(re.fullmatch("[0-9]{3}-(é|ß)", choice.text) and choice.finish_reason == "stop" for choice in choices)


def test_the_context_ends_a_reply(complete, model):
    reply = complete([9] * (model.info.context_length - 4), max_tokens=50, extra_body=LONG)
    assert (reply.choices[0].finish_reason, reply.usage.completion_tokens) == ("length", 4)


def test_a_repeated_prefix_comes_from_the_cache(complete):
    usages = [complete([11] * 150 + [ending], max_tokens=1).usage for ending in (20, 21)]
    assert usages[0].prompt_tokens_details.cached_tokens == 0
    assert 128 <= usages[1].prompt_tokens_details.cached_tokens <= 150
