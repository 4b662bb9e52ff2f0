"""Anthropic's and Ollama's dialects, on a model whose reply is forced. Shapes are those of the official clients."""

import json
import threading
from contextlib import closing
from datetime import datetime

import pytest
from starlette.testclient import TestClient

import npgpt
from npgpt.api.ollama import GenerateBody
from npgpt.server.wire import Wire
from tests.support.apps import app_for
from tests.support.chats import ASK, TURN, chat_llama, tool, wanting
from tests.support.tiny import backend_of

THINKING = (
    "{% for m in messages %}" + TURN + "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)
ADD = tool("add", {"a": {"type": "integer"}}, ["a"])
ANTHROPIC_ADD = {"name": "add", "input_schema": ADD["function"]["parameters"], "cache_control": {"type": "ephemeral"}}
CALL = '<think>Hm, "so"</think>So.<tool_call>\n{"name": "add", "arguments": {"a": 12}}\n</tool_call>'
MESSAGES = {"messages": [ASK], "max_tokens": 300, "temperature": 0}
CHAT = {"messages": [ASK], "options": {"num_predict": 300, "temperature": 0}}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = chat_llama(tmp_path_factory.mktemp("dialects") / "model", THINKING)
    with npgpt.load(folder, backend="numpy", threads=1) as loaded:
        yield loaded


@pytest.fixture
def http(model):
    with closing(TestClient(app_for(model))) as client:
        yield client


@pytest.fixture
def force(model, monkeypatch):
    def force(reply, **options):
        processor = wanting(model, reply, **options)["logits_processor"]
        monkeypatch.setattr(model.runtime.prompter, "defaults", {"logits_processor": processor})

    return force


@pytest.fixture
def seen(model, monkeypatch):
    """The requests that reach the engine."""
    engine, requests = model.runtime.engine, []
    astream = engine.astream
    monkeypatch.setattr(engine, "astream", lambda request: requests.append(request) or astream(request))
    return requests


def anthropic_events(http, body):
    blocks = http.post("/v1/messages", json=body | {"stream": True}).text.split("\n\n")[:-1]
    events = [json.loads(block.partition("\ndata: ")[2]) for block in blocks]
    assert [block.partition("\n")[0] for block in blocks] == [f"event: {event['type']}" for event in events]
    return [event for event in events if event["type"] != "ping"]


def anthropic(http, body):
    """A whole reply, which must be what its stream adds up to."""
    whole = http.post("/v1/messages?beta=true", json=body).json()
    start, *middle, delta, stop = anthropic_events(http, body)
    assert (start["type"], delta["type"], stop["type"]) == ("message_start", "message_delta", "message_stop")
    content, is_open, arguments = start["message"]["content"], False, ""
    for event in middle:
        assert is_open != (event["type"] == "content_block_start") and event["index"] == len(content) - is_open
        if not is_open:
            content.append(event["content_block"])
        elif event["type"] == "content_block_delta":
            ((name, text),) = (item for item in event["delta"].items() if item[0] != "type")
            if name == "partial_json":
                arguments += text
            else:
                content[-1][name] += text
        elif arguments:
            content[-1]["input"], arguments = json.loads(arguments), ""
        is_open = event["type"] != "content_block_stop"
    assert not is_open and {"content": content, **delta["delta"]}.items() <= whole.items()
    assert sum(delta["usage"].values()) == sum(whole["usage"].values())
    return whole


def ollama(http, body, path="/api/chat"):
    """The same for Ollama, whose replies stream by default."""
    whole, response = http.post(path, json=body | {"stream": False}).json(), http.post(path, json=body)
    assert response.headers["content-type"] == "application/x-ndjson"
    lines = [json.loads(line) for line in response.text.split("\n")[:-1]]
    assert [line["done"] for line in lines] == [False] * (len(lines) - 1) + [True]
    assert all(datetime.fromisoformat(line["created_at"]) and line["model"] for line in lines)
    parts, expected = [line.get("message", line) for line in lines], whole.get("message", whole)
    for name, empty in ("content", ""), ("response", ""), ("thinking", ""), ("tool_calls", []):
        assert [item for part in parts for item in part.get(name, empty)] == list(expected.get(name, empty))
    assert all(lines[-1][name] == whole[name] for name in ("done_reason", "eval_count", "prompt_eval_count"))
    assert all(type(whole[f"{name}_duration"]) is int for name in ("total", "load", "prompt_eval", "eval"))
    return whole


def test_three_dialects_give_the_librarys_sampled_text(http, model):
    sampling = {"temperature": 0.9, "top_p": 0.8, "top_k": 30, "seed": 5}
    out = model.chat([ASK], max_tokens=20, **sampling)
    body = {"messages": [ASK], "max_tokens": 20, **sampling}
    assert http.post("/v1/chat/completions", json=body).json()["choices"][0]["message"]["content"] == out.text
    reply = anthropic(http, body)
    assert (reply["content"], reply["stop_reason"]) == ([{"type": "text", "text": out.text}], "max_tokens")
    assert http.post("/v1/messages/count_tokens", json={"messages": [ASK]}).json()["input_tokens"] == out.prompt_tokens
    options = {"options": sampling | {"num_predict": 20, "mirostat": 0, "num_thread": 9}}
    reply = ollama(http, {"messages": [ASK], **options})
    assert (reply["message"]["content"], reply["done_reason"], reply["eval_count"]) == (out.text, "length", 20)
    assert ollama(http, {"prompt": "Hello", **options}, "/api/generate")["response"] == out.text
    raw = ollama(http, {"prompt": "Hello", "raw": True, **options}, "/api/generate")
    assert raw["response"] == model.generate("Hello", max_tokens=20, **sampling).text and "context" not in raw


def test_thinking_text_and_a_call(http, force):
    force(CALL, tools=[ADD])
    reply = anthropic(http, MESSAGES | {"tools": [ANTHROPIC_ADD], "thinking": {"type": "adaptive"}})
    thought, text, call = reply["content"]
    assert (thought, text) == (
        {"type": "thinking", "thinking": 'Hm, "so"', "signature": ""},
        {"type": "text", "text": "So."},
    )
    assert (call["type"], call["name"], call["input"], reply["stop_reason"]) == (
        "tool_use",
        "add",
        {"a": 12},
        "tool_use",
    )
    reply = ollama(http, CHAT | {"tools": [ADD], "think": True})
    calls = [{"id": call["id"], "function": {"index": 0, "name": "add", "arguments": {"a": 12}}}]
    assert reply["message"] == {"role": "assistant", "content": "So.", "thinking": 'Hm, "so"', "tool_calls": calls}
    assert reply["done_reason"] == "stop"


def test_text_that_may_begin_a_stop_sequence_still_comes_before_a_call(http, force):
    force(CALL + "More", tools=[ADD])
    reply = anthropic(http, MESSAGES | {"tools": [ANTHROPIC_ADD], "stop_sequences": [".x"]})
    assert [block.get("text", block["type"]) for block in reply["content"]] == ["thinking", "So.", "tool_use"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "body", "ignored"),
    [
        ("/v1/messages", MESSAGES, None),
        ("/v1/messages", MESSAGES | {"stop": ["a"], "tools": [ANTHROPIC_ADD]}, "cache_control,stop"),
        ("/v1/messages", MESSAGES | {"a,\r\n\ud800é": 1}, "a%2C%0D%0A%3F%C3%A9"),
        ("/api/chat", CHAT, None),
        ("/api/chat", CHAT | {"seed": 1, "options": {"typical_p": 0.5}}, "seed,typical_p"),
        ("/api/chat", CHAT | {"top_logprobs": 2}, "top_logprobs"),
        ("/api/chat", CHAT | {f"x{n}": 1 for n in range(10, 99)}, ",".join(f"x{n}" for n in range(10, 42))),
        ("/api/generate", {"prompt": "a", "raw": True, "think": True}, "think"),
    ],
)
def test_a_reply_and_the_log_name_each_field_that_had_no_effect(http, caplog, path, body, ignored, stream):
    with caplog.at_level("INFO", "npgpt"):
        response = http.post(path, content=json.dumps(body | {"stream": stream, "timeout": 0}))
    assert (response.status_code, response.headers.get("x-ignored-fields")) == (200, ignored)
    assert [record.fields["ignored"] for record in caplog.records if hasattr(record, "fields")] == [ignored]


def test_a_model_that_cannot_think_goes_without_and_says_so(tmp_path):
    with npgpt.load(chat_llama(tmp_path / "plain"), backend="numpy") as plain:
        body = MESSAGES | {"max_tokens": 1, "thinking": {"type": "enabled", "budget_tokens": 5}}
        with closing(TestClient(app_for(plain))) as http:
            response = http.post("/v1/messages", json=body)
    assert (response.status_code, response.headers["x-ignored-fields"]) == (200, "thinking")


def test_a_fault_in_parsing_has_its_dialects_shape(http, monkeypatch, caplog):
    monkeypatch.setattr("npgpt.api.dialect._decode", lambda _: {}["a secret"])
    message = "the server failed on this request; its log has the cause"
    for path, expected in [
        ("/api/chat", {"error": message}),
        ("/v1/messages", {"type": "error", "error": {"type": "api_error", "message": message}}),
        ("/v1/responses", {"error": {"message": message, "type": "server_error", "param": None, "code": None}}),
    ]:
        response = http.post(path, json={}, headers={"x-request-id": "mine"})
        assert (response.status_code, response.json(), response.headers["x-request-id"]) == (500, expected, "mine")
    assert "a secret" in caplog.text


def test_a_conversation_with_results_is_one_prompt_in_every_dialect(http, seen):
    ids, results = ("first", "second"), ("3", "")
    calls = [{"id": id, "function": {"name": "add", "arguments": {"a": n}}} for n, id in enumerate(ids)]
    system = {"role": "system", "content": "Be brief."}
    answers = [{"role": "tool", "content": text, "tool_call_id": id} for id, text in zip(ids, results, strict=True)]
    chat = [system, ASK, {"role": "assistant", "content": "So.", "tool_calls": calls}, *answers, ASK]
    http.post("/v1/chat/completions", json={"messages": chat, "tools": [ADD], "max_tokens": 1})
    bare = [{"function": call["function"]} for call in calls]
    chat = [system, ASK, chat[2] | {"tool_calls": bare}, {"role": "tool", "content": "3"}, {"role": "tool"}, ASK]
    http.post("/api/chat", json={"messages": chat, "tools": [ADD], "options": {"num_predict": 1}})
    uses = [{"type": "tool_use", "id": id, "name": "add", "input": {"a": n}} for n, id in enumerate(ids)]
    blocks = [{"type": "tool_result", "tool_use_id": id} for id in ids]
    blocks[0]["content"] = [{"type": "text", "text": "3"}]
    chat = [
        ASK,
        {"role": "assistant", "content": [{"type": "text", "text": "So."}, *uses]},
        {"role": "user", "content": [*blocks, {"type": "text", "text": "Hello"}]},
    ]
    header = {"type": "text", "text": "x-anthropic-billing-header: cc_version=2.1.3; cc_entrypoint=cli; cch=0a1b2;"}
    body = {"messages": chat, "system": [header, {"type": "text", "text": "Be brief."}], "tools": [ANTHROPIC_ADD]}
    http.post("/v1/messages", json=body | {"max_tokens": 1})
    assert list(seen[0].prompt) == list(seen[1].prompt) == list(seen[2].prompt)


def test_a_schema_holds_the_answer(http):
    schema = {"enum": [{"n": 7}]}
    off = {"thinking": {"type": "disabled"}, "output_config": {"format": {"type": "json_schema", "schema": schema}}}
    assert json.loads(anthropic(http, MESSAGES | off)["content"][0]["text"]) == {"n": 7}
    assert json.loads(ollama(http, CHAT | {"format": schema, "think": False})["message"]["content"]) == {"n": 7}


def test_a_named_tool_is_called(http):
    schema = {"type": "object", "properties": {"on": {"const": True}}, "required": ["on"]}
    tools = {"tools": [ANTHROPIC_ADD, {"name": "switch", "input_schema": schema}], "thinking": {"type": "disabled"}}
    (call,) = anthropic(http, MESSAGES | tools | {"tool_choice": {"type": "tool", "name": "switch"}})["content"]
    assert (call["name"], call["input"]) == ("switch", {"on": True})


def test_each_dialect_limits_the_thinking(http, force, model):
    force(reply := "<think>one two three four five six</think>Done")
    out = model.chat(**wanting(model, reply), max_reasoning_tokens=3)
    assert 0 < len(out.reasoning) < 12
    budget = {"thinking": {"type": "enabled", "budget_tokens": 3}}
    assert anthropic(http, MESSAGES | budget)["content"][0]["thinking"] == out.reasoning
    assert ollama(http, CHAT | {"max_reasoning_tokens": 3})["message"]["thinking"] == out.reasoning
    for name in "max_reasoning_tokens", "reasoning_budget_tokens":
        reply = http.post("/v1/chat/completions", json=MESSAGES | {name: 3}).json()
        assert reply["choices"][0]["message"]["reasoning"] == out.reasoning


@pytest.mark.parametrize(
    ("stops", "text", "reason", "stop"),
    [(["four", " two", "x"], "one", "stop_sequence", " two"), (["x"], "one two four", "end_turn", None)],
)
def test_anthropic_names_the_stop_sequence(http, force, stops, text, reason, stop):
    force("one two four")
    reply = anthropic(http, MESSAGES | {"stop_sequences": stops})
    assert (reply["content"][0]["text"], reply["stop_reason"], reply["stop_sequence"]) == (text, reason, stop)


def test_anthropics_usage_adds_up_to_the_prompt(http, seen):
    body = {"messages": [{"role": "user", "content": "Count these. " * 20}], "max_tokens": 1}
    _, usage = (http.post("/v1/messages", json=body).json()["usage"] for _ in range(2))
    assert usage["cache_read_input_tokens"] > 0
    assert usage["input_tokens"] + usage["cache_read_input_tokens"] == len(seen[0].prompt)


@pytest.mark.parametrize(("path", "body"), [("/v1/messages", MESSAGES), ("/api/chat", CHAT)])
def test_a_last_message_of_the_assistants_is_continued(http, seen, model, path, body):
    http.post(path, json=body | {"messages": [ASK, {"role": "assistant", "content": "Well,"}], "timeout": 0})
    assert model.tokenizer.decode(seen[0].prompt).endswith("assistant\nWell,")


def test_num_ctx_drops_old_turns_and_never_fails_a_request(http, seen, model):
    old = [{"role": "user", "content": "old " * 50}, {"role": "assistant", "content": "Yes"}]
    for num_ctx in 60, 2, 10**9:
        body = {"messages": [*old, ASK], "stream": False, "options": {"num_predict": 1, "num_ctx": num_ctx}}
        assert http.post("/api/chat", json=body).status_code == 200
    assert ["old" in model.tokenizer.decode(request.prompt) for request in seen] == [False, True, True]


def test_a_context_goes_before_the_next_prompt(http, seen):
    body = {"prompt": "Hello", "stream": False, "logprobs": True, "top_logprobs": 2, "options": {"num_predict": 3}}
    first = http.post("/api/generate", json=body).json()
    assert [len(entry["top_logprobs"]) for entry in first["logprobs"]] == [2] * first["eval_count"]
    http.post("/api/generate", json=body | {"context": first["context"]})
    assert list(seen[1].prompt) == first["context"] + list(seen[0].prompt)
    assert http.post("/api/generate", json=body | {"context": [10**6]}).status_code == 400


@pytest.mark.parametrize(
    ("path", "body", "named"),
    [
        ("/api/generate", {"prompt": "a", "template": "{{ .Prompt }}"}, "template"),
        ("/api/generate", {"prompt": "a", "raw": True, "system": "b"}, "raw"),
        ("/api/generate", {"keep_alive": "soon"}, "keep_alive"),
        ("/api/chat", {"messages": [ASK | {"images": ["/tmp/a.png"]}]}, "images"),
        ("/api/chat", CHAT | {"options": {"temperature": -1}}, "temperature"),
        ("/api/chat", CHAT | {"tools": [{"a": "b" * 10**6}]}, "the limit is 1,000,000"),
        ("/v1/messages", {"messages": [ASK]}, "max_tokens"),
        ("/v1/messages/count_tokens", MESSAGES | {"tools": [ANTHROPIC_ADD | {"name": "a" * 10**6}]}, "1,000,000"),
        ("/v1/messages", MESSAGES | {"mcp_servers": [{"url": "http://127.0.0.1"}]}, "mcp_servers"),
        ("/v1/messages", MESSAGES | {"tools": [{"type": "web_search_20250305", "name": "a"}]}, "tools.0.type"),
        ("/v1/messages", MESSAGES | {"messages": [ASK | {"content": [{"type": "image", "source": {}}]}]}, "image"),
        ("/v1/messages", MESSAGES | {"system": "word " * 5000}, "prompt is too long"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(http, path, body, named):
    response = http.post(path, json=body)
    assert response.status_code == 400 and named in response.text


@pytest.mark.parametrize(
    ("given", "seconds"), [("1h30m", 5400), ("500ms", 0.5), (7, 7), ("0", 0), ("-1s", float("inf"))]
)
def test_keep_alive_is_seconds_or_one_of_gos_durations(given, seconds):
    assert GenerateBody.parse({"keep_alive": given}).idle_seconds() == seconds


def test_a_stream_that_fails_ends_with_its_dialects_error(http, model, monkeypatch):
    backend, steps = backend_of(model), []
    step, write, written = backend.step, Wire.write, threading.Semaphore(0)

    async def noted_write(wire, *arguments, **keywords):
        await write(wire, *arguments, **keywords)
        written.release()

    def fail_later(*arguments):
        steps.append(None)
        if len(steps) % 5 == 1:
            while written.acquire(blocking=False):
                pass
        if len(steps) % 5 == 0:
            written.acquire(timeout=5)  # before the stream has begun, the error would be its status
            raise npgpt.Unavailable("not now")
        return step(*arguments)

    monkeypatch.setattr(backend, "step", fail_later)
    monkeypatch.setattr(Wire, "write", noted_write)
    error = {"type": "error", "error": {"type": "overloaded_error", "message": "not now"}}
    assert anthropic_events(http, MESSAGES | {"ignore_eos": True})[-1] == error
    assert http.post("/api/chat", json=CHAT | {"ignore_eos": True}).text.splitlines()[-1] == '{"error":"not now"}'
