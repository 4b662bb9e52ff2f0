"""OpenAI's hints, and the parameters and routes of vLLM and llama.cpp."""

import json

import pytest

from npgpt.api.editors import InfillBody
from npgpt.api.openai.bodies import CompletionBody, SpeechBody
from npgpt.api.openai.responses import ResponsesBody
from tests.server.raw import call, post

HELLO = [{"role": "user", "content": "Hello"}]
GREEDY = {"temperature": 0, "max_tokens": 12}
PROMPT = "The river"


def complete(server, **fields):
    status, reply = call(server, {"prompt": PROMPT, **GREEDY, **fields})
    assert status == 200, reply
    return reply["choices"][0]


def test_hints_change_nothing(server, model):
    hints = {"metadata": {"a": "b"}, "store": True, "service_tier": "flex", "prompt_cache_retention": "24h"}
    hints |= {"reasoning_effort": "low", "cache_prompt": True, "top_k": -1, "stop": "", "n": 2, "best_of": 2}
    _, reply = call(server, {"messages": HELLO, **GREEDY, **hints}, "/v1/chat/completions")
    assert [choice["message"]["content"] for choice in reply["choices"]] == [model.chat(HELLO, **GREEDY).text] * 2


@pytest.mark.parametrize(
    ("fields", "keywords"),
    [
        ({"repeat_penalty": 5}, {"repetition_penalty": 5}),
        ({"n_predict": 3, "max_tokens": None}, {"max_tokens": 3}),
        ({"max_tokens": -1, "ignore_eos": True}, {"max_tokens": None, "ignore_eos": True}),
        ({"no_repeat_ngram_size": 1}, {"no_repeat_ngram_size": 1}),
        ({"stop_token_ids": list(range(300))}, {"stop_token_ids": list(range(300))}),
        ({"min_tokens": 4, "logit_bias": {"2": 99}}, {"min_tokens": 4, "logit_bias": {2: 99}}),
        ({"heal": True}, {"heal": True}),
        ({"response_format": {"type": "json_object", "schema": {"const": 7}}}, {"json_schema": {"const": 7}}),
    ],
    ids=lambda value: next(iter(value)),
)
def test_a_parameter_does_what_the_librarys_keyword_does(server, model, fields, keywords):
    assert complete(server, **fields)["text"] == model.generate(PROMPT, **GREEDY | keywords).text


def test_a_seed_of_minus_one_is_random(server):
    assert len({complete(server, seed=-1, temperature=2, ignore_eos=True)["text"] for _ in range(3)}) > 1


def test_minus_one_is_off_on_every_route_whatever_the_models_defaults():
    for kind, fields in (CompletionBody, {}), (InfillBody, {}), (ResponsesBody, {"input": "a"}):
        body = kind.parse(json.dumps(fields | {"top_k": -1, "seed": -1}).encode())
        options = body.call().with_defaults({"top_k": 20, "seed": 1}).options
        assert (options["top_k"], options["seed"]) == (0, None)
    assert SpeechBody.parse(b'{"input": "a", "seed": -1}').seed is None


def test_truncate_prompt_tokens_keeps_the_last_ones(server, model):
    ids = list(range(10, 290))
    for kept, count in ((5, 5), (-1, 180)):
        expected = model.tokenizer.decode(ids[-count:]) + model.generate(ids[-count:], **GREEDY).text
        assert complete(server, prompt=ids, truncate_prompt_tokens=kept, echo=True)["text"] == expected


def test_a_healed_tokens_offset_is_inside_the_prompt(server):
    logprobs = complete(server, heal=True, logprobs=0)["logprobs"]
    start = logprobs["text_offset"][0]
    assert start < len(PROMPT) and "".join(logprobs["tokens"]).startswith(PROMPT[start:])


def test_the_final_message_is_continued(server, model):
    body = {"messages": [*HELLO, {"role": "assistant", "content": "Hi"}], "continue_final_message": True, **GREEDY}
    expected = model.generate("<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\nHi", **GREEDY).text
    assert call(server, body, "/v1/chat/completions")[1]["choices"][0]["message"]["content"] == expected


def test_a_models_defaults_replace_openais_but_not_the_clients(model, monkeypatch):
    monkeypatch.setattr(model.runtime.prompter, "defaults", {"temperature": 0.3, "top_p": 0.9})
    _, reply = post(model, "/v1/responses", {"input": "a", "top_p": 0.5, "max_tokens": 1})
    assert (reply["temperature"], reply["top_p"]) == (0.3, 0.5)


def test_tokenize_and_detokenize(server, model):
    tokens = model.tokenizer.encode("Héllo")
    assert call(server, {"prompt": "Héllo"}, "/tokenize")[1] == {
        "count": len(tokens),
        "max_model_len": 192,
        "tokens": tokens,
    }
    assert call(server, {"tokens": tokens}, "/detokenize")[1] == {"prompt": "Héllo"}
    assert call(server, {"messages": HELLO}, "/tokenize")[1]["count"] == model.chat(HELLO, max_tokens=0).prompt_tokens
    assert (call(server, {}, "/tokenize")[0], call(server, {"tokens": [-1]}, "/detokenize")[0]) == (400, 400)


def test_a_models_card_has_its_context(server):
    assert server.client.models.retrieve("tiny").max_model_len == 192
