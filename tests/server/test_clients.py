"""Replays what client libraries sent in a run of scripts/checks/check_clients.py, and what whole apps send."""

import base64
import json
from contextlib import closing
from datetime import datetime
from pathlib import Path

import jsonschema
import numpy as np
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response

import npgpt
from tests.server.raw import begin, call
from tests.support.chats import chat_llama

REQUESTS = [json.loads(line) for line in Path(__file__).with_name("client_requests.jsonl").read_text().splitlines()]
OLLAMAS = [request for request in REQUESTS if request["path"].startswith("/api/")]
ANTHROPICS = [request for request in REQUESTS if request["path"].startswith("/v1/messages")]
CHATS = [request for request in REQUESTS if request["path"] in ("/v1/chat/completions", "/v1/responses")]


def replay(server, path, body):
    """The reply's JSON, or that of its last event."""
    with closing(begin(server, body | {"model": "roomy"}, path)) as connection:
        response = connection.getresponse()
        text = response.read().decode()
    assert response.status == 200, text
    return json.loads(text.removesuffix("data: [DONE]\n\n").rpartition("data: ")[2] if body.get("stream") else text)


@pytest.mark.parametrize(
    ("path", "body"), [(each["path"], each["body"]) for each in CHATS], ids=[each["app"] for each in CHATS]
)
def test_a_request_is_answered_and_a_call_that_it_requires_fits_its_schema(roomy_server, model, path, body):
    required = body.get("tool_choice", "auto") != "auto"
    # Random weights seldom end a string, a number or a reply by themselves.
    endings = {str(model.tokenizer.encode(text)[0]): bias for text, bias in (('"', 90), ("}", 60), ("<|im_end|>", 30))}
    reply = replay(roomy_server, path, body | {"max_tokens": 200 if required else 3, "logit_bias": endings})
    if path == "/v1/responses":
        assert Response.model_validate(reply.get("response", reply)).output
        return
    (choice,) = (ChatCompletionChunk if body.get("stream") else ChatCompletion).model_validate(reply).choices
    assert choice.finish_reason in (("tool_calls",) if required else ("stop", "length"))
    if required:
        (made,), (tool,) = choice.message.tool_calls, body["tools"]
        assert made.function.name == tool["function"]["name"]
        jsonschema.validate(json.loads(made.function.arguments), tool["function"]["parameters"])


@pytest.mark.parametrize("body", [request["body"] for request in REQUESTS if request["path"] == "/v1/embeddings"])
def test_an_index_gets_the_librarys_embeddings(roomy_server, model, body):
    rows = replay(roomy_server, "/v1/embeddings", body)["data"]
    vectors = [np.frombuffer(base64.b64decode(row["embedding"]), "<f4") for row in rows]
    np.testing.assert_allclose(vectors, model.embed(body["input"], pooling="mean"), atol=1e-5)


def ollama(server, path, body=None):
    """The lines of a reply."""
    with closing(begin(server, body, path, method="POST" if body else "GET")) as connection:
        response = connection.getresponse()
        text = response.read()
    assert response.status == 200, text
    return [json.loads(line) for line in text.splitlines()]


@pytest.mark.parametrize("sent", OLLAMAS, ids=[each["app"] + each["path"] for each in OLLAMAS])
def test_a_request_of_ollamas_client_is_answered(roomy_server, sent):
    path, body = sent["path"], sent["body"]
    if body:
        body = body | {"model": "roomy:latest"}
    if generates := path in ("/api/chat", "/api/generate"):
        body["options"] = body["options"] | {"num_predict": 3}
    *parts, last = ollama(roomy_server, path, body)
    field = {"chat": "message", "generate": "response", "embed": "embeddings", "embeddings": "embedding"}
    field |= {"show": "model_info", "pull": "status", "tags": "models", "ps": "models"}
    assert all(field[path.removeprefix("/api/")] in line for line in (*parts, last))
    if generates:
        assert last["done"] and 1 <= last["eval_count"] <= 3 and (body["stream"] or not parts)


@pytest.mark.parametrize("sent", ANTHROPICS, ids=[each["app"] + each["path"] for each in ANTHROPICS])
def test_a_request_of_anthropics_client_is_answered(roomy_server, sent):
    reply = replay(roomy_server, sent["path"], sent["body"] | {"max_tokens": 3})
    if sent["path"].endswith("count_tokens"):
        assert reply["input_tokens"] > 100
    else:
        assert reply["type"] == ("message_stop" if sent["body"].get("stream") else "message")


def test_home_assistant(roomy_server):
    (name,) = (each["model"] for each in ollama(roomy_server, "/api/tags")[0]["models"])
    assert ollama(roomy_server, "/api/pull", {"model": "roomy", "stream": False}) == [{"status": "success"}]
    properties = {"name": {"type": "string"}, "area": {}, "level": {"type": "integer, string"}}
    tool = {"name": "HassTurnOn", "parameters": {"type": "object", "required": [], "properties": properties}}
    messages = [
        {"role": "user", "content": "Lights on"},
        {"role": "assistant", "tool_calls": [{"function": {"name": "HassTurnOn", "arguments": {"name": "lamp"}}}]},
        {"role": "tool", "content": '{"success": true}'},
    ]
    body = {"model": name, "messages": messages, "tools": [{"type": "function", "function": tool}], "think": False}
    body |= {"keep_alive": "-1s", "options": {"num_ctx": 8192, "num_predict": 2}}
    assert ollama(roomy_server, "/api/chat", body)[-1]["done"]


def test_open_webui(roomy_server):
    assert all(map(str.isdecimal, ollama(roomy_server, "/api/version")[0]["version"].split(".")))
    body = {"model": "roomy", "messages": [{"role": "user", "content": "Hi"}], "options": {"num_predict": 2}}
    last = ollama(roomy_server, "/api/chat", body)[-1]
    assert last["eval_count"] / last["eval_duration"] > 0
    (loaded,) = ollama(roomy_server, "/api/ps")[0]["models"]
    assert datetime.fromisoformat(loaded["expires_at"]) > datetime.fromisoformat(last["created_at"])
    unload = {"model": loaded["name"], "keep_alive": 0, "prompt": ""}
    assert ollama(roomy_server, "/api/generate", unload)[0]["done_reason"] == "unload"
    assert ollama(roomy_server, "/api/ps") == [{"models": []}]
    assert ollama(roomy_server, "/api/generate", {"model": "roomy"})[0]["done_reason"] == "load"


def test_continue(roomy_server, start_server, tmp_path):
    assert ".Suffix" not in ollama(roomy_server, "/api/show", {"name": "roomy"})[0]["template"]
    folder = chat_llama(tmp_path / "coder", added=("<fim_prefix>", "<fim_suffix>", "<fim_middle>"))
    with npgpt.load(folder, backend="numpy") as model, start_server(model=folder) as server:
        (shown,) = ollama(server, "/api/show", {"name": "coder"})
        assert ".Suffix" in shown["template"] and shown["parameters"] == "num_ctx 4096"
        options = {"temperature": 0, "num_predict": 5, "num_ctx": 8192, "stop": ["\n\n"]}
        body = {"model": "coder", "prompt": "def f(", "suffix": "):", "keep_alive": 1800, "options": options}
        text = "".join(line["response"] for line in ollama(server, "/api/generate", body))
        assert text == model.generate("def f(", suffix="):", temperature=0, max_tokens=5, stop="\n\n").text


def test_vs_code(roomy_server):
    assert [*map(int, ollama(roomy_server, "/api/version")[0]["version"].split("."))] >= [0, 6, 4]
    (name,) = (each["model"] for each in ollama(roomy_server, "/api/tags")[0]["models"])
    (shown,) = ollama(roomy_server, "/api/show", {"model": name})
    assert shown["capabilities"] == ["completion", "tools", "thinking", "embedding"]
    assert shown["model_info"][shown["model_info"]["general.architecture"] + ".context_length"] == 16384
    body = {"model": name, "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
    assert call(roomy_server, body, "/v1/chat/completions")[0] == 200


def test_anthropics_coding_agent(server):
    with closing(begin(server, None, "/", method="HEAD")) as connection:
        assert connection.getresponse().status == 200
    cached, usages = {"cache_control": {"type": "ephemeral"}}, []
    for hash in "0a1b2", "3c4d5":
        header = f"x-anthropic-billing-header: cc_version=2.1.3; cc_entrypoint=cli; cch={hash};"
        body = {
            "system": [{"type": "text", "text": header}, {"type": "text", "text": "You write code. " * 4, **cached}],
            "messages": [{"role": "user", "content": [{"type": "text", "text": "Hi", **cached}]}],
            "max_tokens": 32_000,
            "thinking": {"type": "adaptive"},
            "output_config": {"effort": "high"},
            "context_management": {"edits": [{"type": "clear_thinking_20251015"}]},
            "metadata": {"user_id": "someone"},
            "a_field_of_next_year": 1,
        }
        status, reply = call(server, body, "/v1/messages?beta=true", {"anthropic-beta": "something-2027"})
        assert status == 200 and reply["stop_reason"] in ("end_turn", "model_context_window_exceeded")
        usages.append(reply["usage"])
    assert usages[1]["cache_read_input_tokens"] >= 32
