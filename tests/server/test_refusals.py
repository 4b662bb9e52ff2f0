import json

import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from npgpt.api.openai.bodies import ChatBody, CompletionBody
from tests.server.raw import call
from tests.support.server_process import wait_until

CHAT = "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (b"", "not valid JSON"),
        (b"\xff\xff\xff", "not valid JSON"),
        (b"[" * 100_000, "not valid JSON"),
        (b"[1]", "must be an object"),
        (b'{"temperature": NaN}', "temperature"),
        (b'{"prompt": "\\ud800"}', "surrogate"),
        (b'{"\\ud800": 1}', "not supported"),
        ({"temperature": -1}, "temperature"),
        ({"max_tokens": "5"}, "max_tokens"),
        ({"n": 0}, "n: "),
        ({"n": 10**12}, "limit is 128"),
        ({"prompt": ["a"] * 129}, "limit is 128"),
        ({"prompt": []}, "prompt: must be"),
        ({"prompt": [1.5]}, "prompt: must be"),
        ({"prompt": [-1]}, "token id"),
        ({"prompt": ["fine", [307]], "stream": True}, "token id"),
        ({"logit_bias": {"307": 1}}, "logit_bias"),
        ({"logit_bias": {"a": 1}}, "logit_bias"),
        ({"stop": [1]}, "stop"),
        ({"messages": HELLO, "tools": [{"a": "b" * 10**6}]}, "tools: 1,000,010 characters of JSON, and the limit is"),
        ({"messages": HELLO, "chat_template_kwargs": {"a": "b" * 10**6}}, "the limit is 1,000,000"),
        ({"logprobs": 21}, "logprobs"),
        ({"best_of": 2}, "'best_of' is not supported"),
        ({"suffix": "end"}, "fill-in-the-middle"),
        ({"heal": True, "echo": True}, "echo can't be combined"),
        ({"max_token": 5}, "'max_token' is not supported"),
        ({"response_format": {"type": "json_schema"}}, "go together"),
        ({"response_format": {"type": "regex", "regex": "("}, "stream": True}, "regex can't be used"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "function", "content": "1"}]}, "messages.0.role"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "only parts of text"),
        ({"messages": HELLO, "tools": [{"type": "function"}]}, "tools[0] must be a function"),
        ({"messages": HELLO, "top_logprobs": 2}, "needs"),
    ],
    ids=lambda value: repr(value)[:40],
)
def test_a_bad_request_gets_400_and_the_cause(server, body, message):
    status, reply = call(server, body, CHAT if isinstance(body, dict) and "messages" in body else "/v1/completions")
    assert (status, reply["error"]["type"]) == (400, "invalid_request_error")
    assert message in reply["error"]["message"]
    assert list(reply["error"]) == ["message", "type", "param", "code"]


def test_tool_calls_are_limited_over_the_whole_conversation(server):
    called = {"name": "f", "arguments": "a" * 600_000}
    messages = {"messages": [{"role": "assistant", "tool_calls": [{"function": called}]}] * 2}
    items = {"input": [called | {"type": "function_call", "call_id": "1"}] * 2}
    for route, body in (CHAT, messages), ("/tokenize", messages), ("/v1/responses", items):
        assert (
            "characters of tool calls, and the limit is 1,000,000" in call(server, body, route)[1]["error"]["message"]
        )


def test_arrays_are_limited_but_not_the_brackets_in_a_string(server):
    status, reply = call(server, {"metadata": [[]] * 400_000})
    assert (status, reply["error"]["message"]) == (413, "the body is over the limit of 400,000 arrays and objects")
    assert call(server, {"metadata": [[]] * 399_998, "user": '\\"[{' * 100_000, "max_tokens": 1})[0] == 200


@pytest.mark.parametrize("name", ["stop", "stop_token_ids", "tools", "messages"])
def test_checking_a_list_stops_at_its_first_bad_item(name):
    with pytest.raises(ValidationError) as caught:  # an error for each item of a large body would take gigabytes
        ChatBody.model_validate({"messages": HELLO, name: [0.5] * 10})
    assert caught.value.error_count() == 1


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_defaults_and_nulls_are_accepted(server, encoding):
    body = {
        "prompt": "a",
        "best_of": 1,
        "suffix": None,
        "max_tokens": None,
        "stop": [],
        "user": "u",
        "ignore_eos": True,
    }
    assert call(server, json.dumps(body).encode(encoding))[1]["usage"]["completion_tokens"] == 16


@pytest.mark.parametrize("prompt", [[5] * 193, "long text " * 100_000], ids=["ids", "text"])
def test_a_prompt_beyond_the_context(server, prompt):
    with pytest.raises(openai.BadRequestError, match="192") as caught:
        server.client.completions.create(model="tiny", prompt=prompt)
    assert caught.value.code == "context_length_exceeded"


def test_a_request_cannot_name_another_model(server, tiny_copy):
    assert [card.id for card in server.client.models.list()] == [server.client.models.retrieve("llama").id] == ["tiny"]
    with pytest.raises(openai.NotFoundError) as caught:
        server.client.completions.create(model=str(tiny_copy("gpt2")), prompt="a")
    assert (caught.value.code, caught.value.param) == ("model_not_found", "model")
    with pytest.raises(openai.NotFoundError, match="no speech model"):
        server.client.audio.speech.create(model="tiny", voice="any", input="a")


def test_other_routes_and_methods(server):
    status, reply = call(server, {}, "/chat/completions")
    assert status == 404 and "/v1/chat/completions" in reply["error"]["message"]
    status, reply = call(server, None, method="GET")
    assert (status, reply["error"]["message"]) == (405, "Method Not Allowed")
    assert server.metrics()['npgpt_requests_total{route="other",status="404"}'] >= 1


@pytest.mark.parametrize(
    ("origin", "host", "status"),
    [
        ("http://127.0.0.1:80", "127.0.0.1:80", 200),
        ("http://localhost:8000", "localhost:8000", 200),
        ("http://[::1]:8000", "[::1]:8000", 200),
        ("http://192.0.2.7", "192.0.2.7", 200),
        ("null", "localhost:8000", 403),
        ("http://localhost:3000", "localhost:8000", 403),
        ("https://localhost:8000", "localhost:8000", 403),
        ("http://site.example", "localhost:8000", 403),
        ("http://site.example:8000", "site.example:8000", 403),
        ("http://localhost.site.example", "localhost.site.example", 403),
        ("http://[", "[", 403),
    ],
)
def test_without_a_key_only_the_servers_own_page_is_served(server, origin, host, status):
    assert call(server, {"prompt": "a", "max_tokens": 1}, headers={"Origin": origin, "Host": host})[0] == status


def test_a_refusal_is_one_line_in_the_log(server):
    call(server, {"prompt": "a", "bad\nkey": 1})
    call(server, {}, "/one%0Atwo")
    wait_until(lambda: "two" in server.log(), "the line")
    key, route = server.log().splitlines()[-2:]
    assert key.startswith("npgpt: warning: 400 for 'POST /v1/completions'") and "is not supported" in key
    assert route.startswith("npgpt: warning: 404 for 'POST /one\\ntwo'")


KEYS = sorted({*CompletionBody.model_fields, *ChatBody.model_fields, "prompt", "type", "role", "content"})
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 3) | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYS), inner, max_size=2),
    max_leaves=4,
)


@settings(derandomize=True, max_examples=80, deadline=None, database=None)
@given(st.booleans(), st.dictionaries(st.sampled_from(KEYS), VALUES, min_size=1, max_size=2))
def test_any_body_is_answered_or_refused(server, chat, body):
    base = {"max_tokens": 1} | ({"messages": HELLO} if chat else {"prompt": "a"})
    status, reply = call(server, base | body | {"stream": False}, CHAT if chat else "/v1/completions")
    assert (status, "error" in reply) in ((200, False), (400, True), (404, True))
