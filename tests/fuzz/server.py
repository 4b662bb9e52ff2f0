"""Targets for the bodies of requests, in every dialect, and for the server's config file."""

import asyncio
import json
import shutil
from functools import partial
from pathlib import Path

import click

import npgpt
from npgpt.cli import serve
from npgpt.loading.options import LoadOptions
from npgpt.server import Settings
from npgpt.server.table import ModelTable
from tests.fuzz.target import in_memory, whole
from tests.support.apps import app_for
from tests.support.chats import tool
from tests.support.tiny import MODELS, TINY, edit_config


def post(app, path, body):
    """Call the application with no socket. A refusal is an NpgptError, and the server's own failure is not."""
    scope = {"type": "http", "method": "POST", "scheme": "http", "path": path, "query_string": b"", "headers": []}
    unread, sent = [{"type": "http.request", "body": body}], []

    async def receive():
        return unread.pop() if unread else await asyncio.Future()

    async def send(message):
        sent.append(message)

    asyncio.run(app(scope, receive, send))
    answer = b"".join(message.get("body", b"") for message in sent)
    assert sent[0]["status"] < 500 and b'"server_error"' not in answer and b"the server failed" not in answer, answer
    if sent[0]["status"] != 200:
        raise npgpt.NpgptError(answer.decode())


def chat_model(folder):
    """The context is short, so that no body asks for a long generation."""
    shutil.copytree(TINY / "llama", folder, dirs_exist_ok=True)
    (folder / "chat_template.jinja").write_text(
        '{% if tools %}{{ tools[0].function.description }}<tool_call>\n{"name": {% endif %}'
        "{% for m in messages %}{{ m.content[:2] }}{% endfor %}{# <think> #}"
    )
    return edit_config(folder, max_position_embeddings=64)


def route(path, body, make_model=chat_model):
    def build(folder: Path, _):
        options = {"backend": "numpy", "kv_memory": "8MB"}  # a body's keep_alive may unload the model
        model = npgpt.load(path_of_model := make_model(folder), **options)
        app = app_for(model, Settings(max_choices=4), "mean", LoadOptions(path_of_model, **options))
        return in_memory(json.dumps({"model": "tiny", **body}).encode(), partial(post, app, path))

    return build


def config(text):
    """Reads a file as far as the table of models, which opens none of them."""

    def use(path):
        try:
            with serve.command.make_context("serve", ["--config", str(path)]) as context:
                ModelTable(serve._models(context.params | {"cached": False}))
        except click.UsageError as error:
            raise npgpt.NpgptError(error.message) from None

    def build(folder: Path, _):
        (path := folder / "serve.toml").write_text(text)
        return whole(path, partial(use, path))

    return build


_SCHEMA = {"type": "object", "properties": {"a": {"enum": [1, "b"]}}, "required": ["a"]}
_SWITCH = tool("switch", {"on": {"type": "boolean"}}, ["on"])
_CALL = {"id": "123456789", "type": "function", "function": {"name": "switch", "arguments": '{"on": true}'}}
_TURNS = [
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "content": None, "reasoning": "Hm", "tool_calls": [_CALL]},
    {"role": "tool", "content": "ok", "tool_call_id": _CALL["id"]},
]
_SAMPLING = {"temperature": 0.5, "top_p": 0.9, "top_k": 3, "seed": 1, "stop": ["zz"], "logit_bias": {"3": 1.5}}
_STREAMED = {"stream": True, "stream_options": {"include_usage": True}}
_PARTS = [{"role": "system", "content": [{"type": "text", "text": "Be brief"}]}]
_FORMAT = {"name": "a", "schema": _SCHEMA, "strict": True}
_ITEMS = [
    {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
    {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm"}]},
    {"type": "function_call", "call_id": "c", "name": "switch", "arguments": "{}"},
    {"type": "function_call_output", "call_id": "c", "output": "ok"},
]
REQUESTS = {
    "completion": route(
        "/v1/completions", {"prompt": ["a", "b"], "max_tokens": 2, "n": 1, "echo": True, "logprobs": 2, **_SAMPLING}
    ),
    "completion-stream": route(
        "/v1/completions",
        {"prompt": [1, 2], "max_tokens": 2, "response_format": {"type": "regex", "regex": "a+"}, **_STREAMED},
    ),
    "chat-tools": route(
        "/v1/chat/completions",
        {"messages": _TURNS, "tools": [_SWITCH], "tool_choice": "auto", "max_tokens": 2, **_STREAMED},
    ),
    "chat-schema": route(
        "/v1/chat/completions",
        {"messages": _PARTS, "max_completion_tokens": 2, "logprobs": True, "top_logprobs": 2}
        | {"response_format": {"type": "json_schema", "json_schema": _FORMAT}, **_SAMPLING},
    ),
    "responses": route(
        "/v1/responses",
        {
            "input": _ITEMS,
            "instructions": "Hm",
            "max_output_tokens": 2,
            "stream": True,
            "tools": [{"type": "function", **_SWITCH["function"]}],
            "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", "name": "switch"}]},
            "text": {"format": {"type": "json_schema", **_FORMAT}},
            "reasoning": {"effort": "low"},
            "truncation": "auto",
        },
    ),
    "embeddings": route("/v1/embeddings", {"input": ["a", "b"], "encoding_format": "base64", "dimensions": 2}),
    "rerank": route(
        "/v1/rerank",
        {"query": "a", "documents": ["b", {"text": "c"}], "top_n": 1, "return_documents": True, "raw_scores": False},
        lambda _: MODELS / "encoders" / "bert",
    ),
    "tokenize": route("/tokenize", {"prompt": "a", "add_special_tokens": True}),
    "tokenize-chat": route("/tokenize", {"messages": _TURNS, "tools": [_SWITCH], "chat_template_kwargs": {"a": 1}}),
    "detokenize": route("/detokenize", {"tokens": [1, 70]}),
    "infill": route("/infill", {"input_prefix": "a", "input_suffix": "", "n_predict": 2, "input_extra": []}),
    "engines": route("/v1/engines/codegen/completions", {"prompt": "a", "max_tokens": 2, **_SAMPLING}),
}

_THOUGHT = {"type": "thinking", "thinking": "Hm", "signature": ""}
_RESULT = {"type": "tool_result", "tool_use_id": "c", "content": [{"type": "text", "text": "ok"}], "is_error": False}
_MESSAGES = {
    "system": [{"type": "text", "text": "x-anthropic-billing-header: cch=1; Be brief"}],
    "messages": [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": [_THOUGHT, {"type": "tool_use", "id": "c", "name": "switch", "input": {}}]},
        {"role": "user", "content": [_RESULT]},
    ],
    "tools": [{"name": "switch", "description": "a", "input_schema": _SCHEMA, "strict": True}],
    "tool_choice": {"type": "tool", "name": "switch", "disable_parallel_tool_use": True},
    "thinking": {"type": "enabled", "budget_tokens": 1},
}
_OPTIONS = {"num_predict": 2, "num_ctx": 60, "temperature": 0.5, "top_k": 3, "seed": 1, "stop": ["zz"], "numa": True}
_OLLAMA_TURNS = [
    {"role": "user", "content": "Hi", "images": []},
    {"role": "assistant", "thinking": "Hm", "tool_calls": [{"function": {"name": "switch", "arguments": {"on": 1}}}]},
    {"role": "tool", "content": "ok", "tool_name": "switch"},
]
OTHER_DIALECTS = {
    "anthropic-tools": route("/v1/messages", _MESSAGES | {"max_tokens": 2, "stream": True}),
    "anthropic-schema": route(
        "/v1/messages",
        {"messages": _TURNS[:1], "max_tokens": 2, "stop_sequences": ["a"], "temperature": 0.5, "top_k": 3, "seed": 1}
        | {"output_config": {"effort": "low", "format": {"type": "json_schema", "schema": _SCHEMA}}},
    ),
    "anthropic-count": route("/v1/messages/count_tokens", _MESSAGES),
    "ollama-chat": route(
        "/api/chat",
        {"messages": _OLLAMA_TURNS, "tools": [tool("switch", {"on": {"type": "boolean, string"}})], "think": "low"}
        | {"options": _OPTIONS, "keep_alive": "1h30m"},
    ),
    "ollama-generate": route(
        "/api/generate",
        {"prompt": "a", "system": "b", "context": [1, 70], "format": _SCHEMA, "logprobs": True, "top_logprobs": 2}
        | {"options": _OPTIONS, "stream": False, "truncate": True},
    ),
    "ollama-raw": route("/api/generate", {"prompt": "a", "suffix": "", "raw": True, "options": _OPTIONS}),
    "ollama-embed": route("/api/embed", {"input": ["a", "b"], "dimensions": 2, "truncate": True, "keep_alive": 5}),
    "ollama-embeddings": route("/api/embeddings", {"prompt": "a"}),
    "ollama-show": route("/api/show", {"name": "tiny"}),
}

CONFIG = {
    "serve-config": config("""port = 11434
keep_alive = 0.5
api-key = ["a", "b"]
speculate = false
[models.chat]
model = "owner/chat"
quant = "int4"
threads = 2
kv_memory = "2GB"
prefix_memory = 1000
lora = { sql = "adapters/sql" }
[models."owner/embedder"]
name = ["a.b"]
pooling = "mean"
""")
}
