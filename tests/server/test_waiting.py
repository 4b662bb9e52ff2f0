"""How long a client waits: shares of the queue and the engine, shared prefixes, timeouts and keep-alives."""

import json
import threading
import time
from contextlib import ExitStack, closing

import openai
import pytest
from starlette.testclient import TestClient

import npgpt
from npgpt.api.errors import ApiError
from npgpt.engine.state import RequestState
from npgpt.server import Settings
from npgpt.server.admission import Admission
from tests.server.raw import post, run_app
from tests.support.apps import app_for
from tests.support.chats import chat_llama
from tests.support.tiny import backend_of

PROMPT = list(range(10, 110))


def test_a_client_leaves_room_in_the_queue_for_others():
    admission = Admission(Settings(api_keys=("a", "b", "c"), max_queue=16))
    with ExitStack() as held:

        def status(client, choices):
            try:
                held.enter_context(admission.reserve(choices, client))
            except ApiError as error:
                return error.status
            return 200

        assert status("a", 9) == 400  # it could never be taken
        assert [status("a", 1) for _ in range(10)] == [200] * 8 + [429] * 2
        assert [status("b", 4), status("b", 1), status("c", 2)] == [200, 429, 200]
    with admission.reserve(8, "a"):
        assert admission.queued == 8


@pytest.mark.parametrize("keys", [(), ("a",)])
def test_a_lone_client_has_all_of_the_queue(keys):
    admission = Admission(Settings(api_keys=keys, max_queue=16))
    with admission.reserve(16, "".join(keys)):
        assert admission.queued == 16


def test_the_engine_is_told_each_requests_client_and_call(model, monkeypatch):
    engine, seen = model.runtime.engine, []
    astream = engine.astream
    monkeypatch.setattr(engine, "astream", lambda request: seen.append(request) or astream(request))
    with closing(TestClient(app_for(model, Settings(api_keys=("a", "b"))))) as client:
        for key, path, body in [
            ("a", "completions", {"prompt": ["x", "y"], "n": 2, "max_tokens": 1}),
            ("b", "embeddings", {"input": ["x", "y"], "pooling": "mean"}),
        ]:
            client.post(f"/v1/{path}", json=body, headers={"Authorization": f"Bearer {key}"}).raise_for_status()
    assert [request.client for request in seen] == list("aaaabb")
    calls = [request.call for request in seen]
    assert None not in calls
    assert list(map(calls.index, calls)) == [0, 0, 0, 0, 4, 4]


def test_choices_share_a_prefix_which_outlasts_the_server(start_server, tmp_path):
    figures = []
    for n in 4, 1:
        with start_server("--prefix-dir", tmp_path) as server:
            server.client.completions.create(model="llama", prompt=PROMPT, n=n, max_tokens=2)
            metrics = server.metrics()
            server.process.terminate()
            server.process.wait()
        figures.append([metrics[f"npgpt_{name}"] for name in ("prefix_hit_rate", "disk_tokens_total")])
    assert figures == [[3 * 99 / 401, 0], [96 / 101, 96]]  # each computes its last token, and the warm-up has one


def test_the_official_client_reads_a_timeout(server):
    client, asked = server.client, {"model": "tiny", "extra_body": {"timeout": 0}}
    messages = [{"role": "user", "content": "Hi"}]
    assert client.completions.create(prompt="Hi", **asked).choices[0].finish_reason == "timeout"
    assert client.chat.completions.create(messages=messages, **asked).choices[0].finish_reason == "timeout"
    with client.chat.completions.stream(messages=messages, **asked) as stream:
        assert stream.get_final_completion().choices[0].finish_reason == "timeout"
    response = client.responses.create(input="Hi", **asked)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "timeout")
    assert list(client.responses.create(input="Hi", stream=True, **asked))[-1].type == "response.incomplete"
    with pytest.raises(openai.BadRequestError, match="timeout"):
        client.completions.create(model="tiny", prompt="Hi", extra_body={"timeout": -1})


def test_a_timeout_is_a_limit_to_an_editor(tmp_path):
    folder = chat_llama(tmp_path / "coder", added=("<fim_prefix>", "<fim_suffix>", "<fim_middle>"))
    with npgpt.load(folder, backend="numpy") as model:
        status, reply = post(model, "/infill", {"input_prefix": "a", "timeout": 0})
    assert (status, reply["stop_type"], reply["content"]) == (200, "limit", "")


def test_an_echo_that_times_out_has_logprobs_for_what_was_read(roomy_folder, monkeypatch):
    monkeypatch.setattr(RequestState, "overdue", property(lambda state: state.unread > 0))
    with npgpt.load(roomy_folder, backend="numpy") as model:
        _, reply = post(model, "/v1/completions", {"prompt": PROMPT * 8, "echo": True, "logprobs": 1, "timeout": 999})
    (length,) = set(map(len, reply["choices"][0]["logprobs"].values()))
    assert 1 < length < 800


@pytest.mark.parametrize("stream", [True, False])
def test_only_a_stream_is_kept_alive_while_it_waits(model, monkeypatch, stream):
    backend, messages, go_on = backend_of(model), [], threading.Event()
    step = backend.step

    def slow_step(*arguments):
        go_on.wait(30) if stream else time.sleep(0.1)
        return step(*arguments)

    def on_message(message):
        messages.append(message)
        if len(messages) == 3:
            go_on.set()

    monkeypatch.setattr(backend, "step", slow_step)
    body = {"prompt": "Hi", "max_tokens": 1, "stream": stream}
    run_app(model, "/v1/completions", body, on_message, keep_alive_seconds=0.01)
    text = b"".join(message["body"] for message in messages[1:]).decode()
    if stream:
        assert text.startswith(": keep-alive\n\n" * 2)
        assert text.endswith("data: [DONE]\n\n")
    else:
        assert json.loads(text)["usage"]["completion_tokens"] == 1


def test_a_stream_that_fails_at_once_still_gets_its_status(model, monkeypatch):
    def fail(*_):
        raise npgpt.Unavailable("not now")

    monkeypatch.setattr(backend_of(model), "step", fail)
    messages = []
    run_app(model, "/v1/completions", {"prompt": "Hi", "stream": True}, messages.append, keep_alive_seconds=60)
    assert messages[0]["status"] == 503
