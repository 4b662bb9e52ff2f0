"""Paths that a tiny, healthy server doesn't reach."""

import asyncio
import json

import pytest
from starlette.requests import Request as HttpRequest

from npgpt.errors import NpgptError
from npgpt.server import Settings, text
from npgpt.server.admission import read_body
from npgpt.server.app import Served, create_app
from npgpt.server.errors import ApiError
from npgpt.server.replies import EVENTS, CancellableResponse

CHAT = "/v1/chat/completions"


async def silence():
    await asyncio.Event().wait()


def sent_by(error, after=None):
    """The status and the last bytes of a reply whose work fails."""
    messages = []

    async def send(message):
        messages.append(message)

    async def work(wire):
        if after:
            wire.media_type = EVENTS
            await wire.write(after)
        raise error

    asyncio.run(CancellableResponse(work)({"type": "http"}, silence, send))
    assert not messages[-1].get("more_body")
    return messages[0]["status"], messages[-1]["body"]


def post(model, path, body):
    """The status and the JSON of a reply from an application in this process, which a test can patch."""
    messages = []
    incoming = [{"type": "http.request", "body": json.dumps(body).encode()}]

    async def receive():
        return incoming.pop() if incoming else await silence()

    async def send(message):
        messages.append(message)

    scope = {"type": "http", "method": "POST", "path": path, "headers": [], "query_string": b""}
    asyncio.run(create_app(Served(model, ("tiny",)), None, Settings())(scope, receive, send))
    return messages[0]["status"], json.loads(messages[-1]["body"])


def test_our_own_fault_is_logged_and_not_shown(caplog):
    status, body = sent_by(KeyError("a secret"))
    assert (status, json.loads(body)["error"]["type"]) == (500, "server_error")
    assert b"secret" not in body
    assert "a secret" in caplog.text


def test_an_error_in_a_stream_is_its_last_event():
    status, body = sent_by(NpgptError("the model is closed"), after=b"data: {}\n\n")
    assert (status, json.loads(body.removeprefix(b"data: "))["error"]["message"]) == (200, "the model is closed")


def test_a_body_that_never_arrives():
    request = HttpRequest({"type": "http", "headers": [(b"content-length", b"5")]}, silence)
    with pytest.raises(ApiError) as caught:
        asyncio.run(read_body(request, Settings(body_seconds=0.01)))
    assert caught.value.status == 408


def test_too_many_logprobs(model, monkeypatch):
    monkeypatch.setattr(text, "MAX_LOGPROBS", 400)
    body = {"prompt": [1] * 9, "max_tokens": 1, "logprobs": 19, "echo": True}
    assert post(model, "/v1/completions", body | {"n": 2})[0] == 200
    status, reply = post(model, "/v1/completions", body | {"n": 3})
    assert status == 400
    assert "600 logprobs" in reply["error"]["message"]


def test_a_chat_with_no_max_tokens_ends_at_the_logprob_limit(model, monkeypatch):
    monkeypatch.setattr(text, "MAX_LOGPROBS", 2 * 21 * 5)  # far less than the context would take
    body = {"messages": [{"role": "user", "content": "Hi"}], "logprobs": True, "top_logprobs": 20}
    body |= {"n": 2, "ignore_eos": True}
    status, reply = post(model, CHAT, body)
    assert status == 200
    assert [(len(each["logprobs"]["content"]), each["finish_reason"]) for each in reply["choices"]] == [
        (5, "length")
    ] * 2
    for name in "max_tokens", "max_completion_tokens":
        assert post(model, CHAT, body | {name: 6})[0] == 400
