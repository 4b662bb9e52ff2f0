from typing import Literal

import openai
import pydantic
import pytest

MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}]


@pytest.fixture
def chat(server):
    return lambda messages=MESSAGES, **keywords: server.client.chat.completions.create(
        model="tiny", messages=messages, **keywords
    )


def test_a_reply_continues_the_templates_text(chat, model):
    prompt = "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n"
    expected = model.generate(prompt, max_tokens=20, temperature=0, logprobs=3)
    reply = chat(temperature=0, max_completion_tokens=20, logprobs=True, top_logprobs=3)
    (choice,) = reply.choices
    assert (choice.message.role, choice.message.content) == ("assistant", expected.text)
    assert (reply.object, reply.usage.prompt_tokens) == ("chat.completion", expected.prompt_tokens)
    for entry, wanted in zip(choice.logprobs.content, expected.logprobs, strict=True):
        assert bytes(entry.bytes) == model.tokenizer.token_bytes(wanted.token)
        assert entry.logprob == pytest.approx(wanted.logprob, abs=1e-4)
        assert [other.logprob for other in entry.top_logprobs] == pytest.approx([p for _, p in wanted.top], abs=1e-4)


@pytest.mark.parametrize("logprobs", [False, True])
def test_the_clients_stream_helper_rebuilds_the_whole_reply(server, chat, logprobs):
    options = {"n": 2, "seed": 4, "max_tokens": 25, "logprobs": logprobs}
    with server.client.chat.completions.stream(model="tiny", messages=MESSAGES, **options) as stream:
        streamed = stream.until_done().current_completion_snapshot
    for got, wanted in zip(streamed.choices, chat(**options).choices, strict=True):
        assert (got.message.role, got.message.content) == ("assistant", wanted.message.content)
        assert got.finish_reason == wanted.finish_reason
        if logprobs:
            assert [entry.token for entry in got.logprobs.content] == [entry.token for entry in wanted.logprobs.content]


def test_without_a_limit_a_reply_may_fill_the_context(chat, model):
    assert chat(extra_body={"ignore_eos": True}).usage.total_tokens == model.info.context_length


def test_messages_in_other_forms(chat):
    parts = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "Hello"}]},
    ]
    first = chat(temperature=0, max_tokens=8).choices[0].message
    assert chat(parts, temperature=0, max_tokens=8, tools=[], store=False, user="u").choices[0].message == first
    assert chat([*MESSAGES, first.model_dump(), MESSAGES[1]], max_tokens=1).usage.completion_tokens == 1


class Pet(pydantic.BaseModel):
    kind: Literal["cat", "dog"]
    legs: int = pydantic.Field(ge=0, le=4)
    tame: bool


def test_structured_output(server, chat):
    reply = server.client.chat.completions.parse(model="tiny", messages=MESSAGES, response_format=Pet, n=4, seed=0)
    assert [type(choice.message.parsed) for choice in reply.choices] == [Pet] * 4
    assert chat(response_format={"type": "json_object"}, max_tokens=3).choices[0].message.content.startswith("{")


def test_a_model_with_no_template_or_tokenizer(start_server, tiny_copy):
    folder = tiny_copy("gpt2")
    (folder / "tokenizer.json").unlink()
    with start_server(model=folder) as server:
        with pytest.raises(openai.BadRequestError, match=r"no chat template|tokenizer"):
            server.client.chat.completions.create(model="gpt2", messages=MESSAGES)
        (choice,) = server.client.completions.create(model="gpt2", prompt=[5, 6], echo=True, logprobs=0).choices
        assert (choice.text, choice.logprobs.tokens[:2]) == ("", ["token_id:5", "token_id:6"])
