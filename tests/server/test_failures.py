"""Paths that a tiny, healthy server doesn't reach."""

import asyncio
import gc
import json
import threading
import weakref
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import npgpt
from npgpt.api import call, encoding
from npgpt.api.encoding import event, json_pieces
from npgpt.api.openai.choices import error_object
from npgpt.cluster import StageLost
from npgpt.engine.transcript import Transcript
from npgpt.errors import BadCheckpoint, ContextTooLong, InvalidRequest, NpgptError, Unavailable
from npgpt.server import wire
from npgpt.server.wire import CancellableResponse, in_thread
from npgpt.text.constraints import Grammar
from tests.server.raw import peak_memory, post, run_app, silence
from tests.support.tiny import TINY

CHAT = "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hello"}]
JSON = {"type": "json_object"}


def sent_by(error, after=None):
    """The status and the last bytes of a reply whose work fails."""
    messages = []

    async def send(message):
        messages.append(message)

    async def work(wire):
        if after:
            wire.error_events = lambda failure: event(error_object(failure))
            await wire.write(after)
        raise error

    asyncio.run(
        CancellableResponse(work)({"type": "http", "method": "POST", "path": "/", "headers": []}, silence, send)
    )
    assert not messages[-1].get("more_body")
    return messages[0]["status"], messages[-1]["body"]


@pytest.mark.parametrize(
    ("error", "status", "kind", "code"),
    [
        (ContextTooLong("in any words"), 400, "invalid_request_error", "context_length_exceeded"),
        (InvalidRequest("the prompt has nothing to do with the context"), 400, "invalid_request_error", None),
        (Unavailable("no memory"), 503, "server_error", None),
        (StageLost("send the request again"), 503, "server_error", None),
    ],
    ids=repr,
)
def test_an_errors_class_decides_its_status(error, status, kind, code):
    sent, body = sent_by(error)
    assert sent == status
    assert json.loads(body)["error"] == {"message": str(error), "type": kind, "param": None, "code": code}


@pytest.mark.parametrize("kind", [BadCheckpoint, NpgptError, KeyError])
def test_our_own_fault_is_logged_and_not_shown(caplog, kind):
    status, body = sent_by(kind("a secret"))
    assert (status, json.loads(body)["error"]["type"]) == (500, "server_error")
    assert b"secret" not in body
    assert "a secret" in caplog.text


def test_a_closed_model_is_unavailable():
    model = npgpt.load(TINY / "llama", backend="numpy")
    model.close()
    status, reply = post(model, "/v1/completions", {"prompt": "a"})
    assert status == 503
    assert "closed" in reply["error"]["message"]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_nan_logits_are_the_servers_fault(tiny_copy, caplog):
    folder = tiny_copy("gpt2")
    tensors = {name: values.astype(np.float32) for name, values in load_file(folder / "model.safetensors").items()}
    tensors["transformer.h.0.ln_1.weight"][:] = 3e38  # finite, so it loads, and then overflows
    save_file(tensors, folder / "model.safetensors")
    with npgpt.load(folder, backend="numpy") as model:
        assert post(model, "/v1/completions", {"prompt": "a"})[0] == 500
    assert "NaN" in caplog.text


def test_what_a_model_lacks_is_the_clients_fault():
    with npgpt.load(TINY / "gptj", backend="numpy") as no_tokenizer:
        for body in {"prompt": "a"}, {"prompt": [1], "stop": "a"}, {"prompt": [1], "response_format": JSON}:
            assert post(no_tokenizer, "/v1/completions", body)[0] == 400
        assert post(no_tokenizer, CHAT, {"messages": HELLO})[0] == 400
    with npgpt.load(TINY / "gpt2", backend="numpy") as no_template:
        assert post(no_template, CHAT, {"messages": HELLO})[0] == 400


def test_messages_that_the_template_refuses_are_the_clients_fault(tiny_copy):
    folder = tiny_copy("llama")
    template = "{{ raise_exception('roles must alternate') }}"
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
    with npgpt.load(folder, backend="numpy") as model:
        status, reply = post(model, CHAT, {"messages": HELLO})
    assert status == 400
    assert "roles must alternate" in reply["error"]["message"]


def test_a_prompt_beyond_the_kv_cache_is_too_long():
    with npgpt.load(TINY / "llama", backend="numpy", kv_memory="100kB") as model:
        status, reply = post(model, "/v1/completions", {"prompt": [1] * 190})
    assert (status, reply["error"]["code"]) == (400, "context_length_exceeded")


def test_an_error_in_a_stream_is_its_last_event():
    status, body = sent_by(Unavailable("the model is closed"), after=b"data: {}\n\n")
    assert (status, json.loads(body.removeprefix(b"data: "))["error"]["message"]) == (200, "the model is closed")


def test_what_a_cancelled_request_holds_is_freed_without_a_collection():
    held = []

    async def work(_):
        large = np.empty(1)
        held.append(weakref.ref(large))
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(silence())

    async def leave():
        return {"type": "http.disconnect"}

    gc.disable()
    try:
        asyncio.run(CancellableResponse(work)({"type": "http"}, leave, None))
        assert held[0]() is None
    finally:
        gc.enable()


def test_too_many_logprobs(model, monkeypatch):
    monkeypatch.setattr(call, "MAX_LOGPROBS", 400)
    body = {"prompt": [1] * 9, "max_tokens": 1, "logprobs": 19, "echo": True}
    assert post(model, "/v1/completions", body | {"n": 2})[0] == 200
    status, reply = post(model, "/v1/completions", body | {"n": 3})
    assert status == 400
    assert "600 logprobs" in reply["error"]["message"]


def test_a_chat_with_no_max_tokens_ends_at_the_logprob_limit(model, monkeypatch):
    monkeypatch.setattr(call, "MAX_LOGPROBS", 2 * 21 * 5)  # far less than the context would take
    body = {"messages": HELLO, "logprobs": True, "top_logprobs": 20}
    body |= {"n": 2, "ignore_eos": True}
    status, reply = post(model, CHAT, body)
    assert status == 200
    assert [(len(each["logprobs"]["content"]), each["finish_reason"]) for each in reply["choices"]] == [
        (5, "length")
    ] * 2
    for name in "max_tokens", "max_completion_tokens":
        assert post(model, CHAT, body | {name: 6})[0] == 400


def test_a_logprob_takes_few_bytes(model, monkeypatch):
    monkeypatch.setattr(wire, "_WRITE_BYTES", 1000)
    body = {"prompt": [5] * 100, "echo": True, "max_tokens": 0, "n": 12}  # each choice also takes cache pages
    peaks = [peak_memory(model, "/v1/completions", body | {"logprobs": top}) for top in (20, 0, 20)]  # one warms up
    assert 0 < (peaks[2] - peaks[1]) / (12 * 100 * 20) < 50


@pytest.mark.parametrize("streamed", [False, True])
def test_a_reply_holds_one_choices_text_at_a_time(model, monkeypatch, streamed):
    whole = Transcript.generation
    monkeypatch.setattr(Transcript, "generation", lambda *a, **k: replace(whole(*a, **k), text="a" * 2_000_000))
    body = {"prompt": "a", "max_tokens": 1, "n": 40, "stream": streamed}
    assert peak_memory(model, "/v1/completions", body) < 20_000_000


def test_events_that_take_many_writes_stay_whole(model, monkeypatch):
    body = {"prompt": ["a b c " * 9, "日本"], "n": 2, "echo": True, "max_tokens": 3, "logprobs": 2, "seed": 1}
    whole = post(model, "/v1/completions", body)[1]["choices"]
    monkeypatch.setattr(wire, "_WRITE_BYTES", 50)
    written = []
    run_app(model, "/v1/completions", body | {"stream": True}, lambda message: written.append(message.get("body", b"")))
    assert max(map(len, written)) == 50
    pieces = [json.loads(event[6:])["choices"][0] for event in b"".join(written).split(b"\n\n")[:-2]]
    for choice in whole:
        own = [piece["logprobs"]["tokens"] for piece in pieces if piece["index"] == choice["index"]]
        assert [token for tokens in own for token in tokens] == choice["logprobs"]["tokens"]


def test_json_in_pieces_is_the_same_json(monkeypatch):
    monkeypatch.setattr(encoding, "_SLICE", 3)
    plain = {
        "text": 'a"🙂\n日本語',
        "ids": [1, [2], {}, None, 5, 6, 7],
        "inner": {"none": [], "some": [{"a": 1}, "long"]},
    }
    lazy = plain | {"inner": {name: (item for item in items) for name, items in plain["inner"].items()}}
    pieces = list(json_pieces(lazy))
    assert json.loads("".join(pieces)) == plain
    assert max(map(len, pieces)) < 20


def test_a_vector_keeps_every_bit_in_json():
    vector = np.array([0.1, -1e-7, 3e38, 1e-45, 2], np.float32)
    assert json.loads("".join(json_pieces({"embedding": vector}))) == {"embedding": vector.tolist()}


def test_all_prompts_share_one_compiled_schema(model, monkeypatch):
    compiled, init = [], Grammar.__init__
    monkeypatch.setattr(Grammar, "__init__", lambda *given, **more: compiled.append(1) or init(*given, **more))
    body = {"prompt": ["a", "b", "c"], "n": 2, "response_format": {"type": "json_object", "schema": {"const": 7}}}
    assert [choice["text"] for choice in post(model, "/v1/completions", body)[1]["choices"]] == ["7"] * 6
    assert [out.text for out in model.generate_batch(["a", "b"], regex="7")] == ["7"] * 2
    assert len(compiled) == 2


def test_preparing_a_request_stops_when_it_is_cancelled():
    begun, cancelled, made = threading.Event(), threading.Event(), []

    def parts():
        for part in range(100):
            begun.set()
            cancelled.wait()
            made.append(part)
            yield part

    async def cancel():
        task = asyncio.create_task(in_thread(parts()))
        await asyncio.to_thread(begun.wait)
        task.cancel()
        await asyncio.wait([task])
        cancelled.set()

    asyncio.run(cancel())  # which waits for the thread
    assert made == [0]
