"""Paths that a tiny, healthy server doesn't reach."""

import asyncio
import json

import pytest
from starlette.requests import Request as HttpRequest

from npgpt.engine.request import Request
from npgpt.errors import NpgptError
from npgpt.server import Settings
from npgpt.server.admission import read_body
from npgpt.server.errors import ApiError
from npgpt.server.replies import EVENTS, CancellableResponse
from npgpt.server.text import _check_logprobs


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


def test_too_many_logprobs():
    request = Request([1] * 999, 1, logprobs=19, prompt_logprobs=19)
    _check_logprobs([request] * 100)
    with pytest.raises(ApiError, match="2,020,000 logprobs"):
        _check_logprobs([request] * 101)
