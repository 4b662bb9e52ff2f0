"""One table of bodies gets the same replies, and the same refusals, from the server and from `npgpt batch`."""

import json
import subprocess
import sys

import pytest

import npgpt
from tests.bulk.jobs import read_results, write_rows
from tests.server.raw import post
from tests.support.chats import ASK, tool
from tests.support.tiny import copy_with_tools

TEXT, CHAT, RESPONSES, EMBEDDINGS = "/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/embeddings"
# The job's flags stand in for the model's defaults on the server.
DEFAULTS = {"temperature": 1.5, "top_p": 1, "top_k": 2, "seed": 3, "max_tokens": 6}
PROMPT, HELLO = {"prompt": "The river ran"}, {"messages": [ASK]}
SAVE = tool("save", {"n": {"const": 1}}, ["n"])
FLAT = {"type": "function", **SAVE["function"]}
CALLED = [
    {"type": "function_call", "call_id": "a", "name": "save", "arguments": '{"n": 1}'},
    {"type": "function_call_output", "call_id": "a", "output": "done"},
]
SCHEMA = {"name": "a", "schema": {"enum": [10, 20]}}
ONE_CALL = {"tool_choice": "required", "parallel_tool_calls": False, "max_tokens": 200, "temperature": 0}

ANSWERED = {
    "plain": (TEXT, PROMPT),
    "top_k off": (TEXT, PROMPT | {"top_k": -1}),
    "n_predict": (TEXT, PROMPT | {"n_predict": 2}),
    "repeat_penalty": (TEXT, PROMPT | {"repeat_penalty": 5, "temperature": 0}),
    "truncated": (TEXT, PROMPT | {"truncate_prompt_tokens": 3}),
    "no token limit": (TEXT, PROMPT | {"max_tokens": -1, "response_format": {"type": "regex", "regex": "[ab]{20}"}}),
    "empty stop": (TEXT, PROMPT | {"stop": [""]}),
    "negative seed": (TEXT, PROMPT | {"seed": -5}),
    "schema": (TEXT, PROMPT | {"response_format": {"type": "json_schema", "json_schema": SCHEMA}}),
    "ids, bias and logprobs": (TEXT, {"prompt": [[5, 6]], "logit_bias": {"70": 100}, "logprobs": 2}),
    "nulls and hints": (TEXT, PROMPT | {"stop": None, "user": "a", "best_of": 1, "store": False, "cache_salt": "a"}),
    "chat": (CHAT, HELLO),
    "newer limit first": (CHAT, HELLO | {"max_completion_tokens": 2, "max_tokens": 4}),
    "newer limit last": (CHAT, HELLO | {"max_tokens": 4, "max_completion_tokens": 2}),
    "continued": (CHAT, {"messages": [ASK, {"role": "assistant", "content": "Hi"}], "continue_final_message": True}),
    "no opening": (CHAT, HELLO | {"add_generation_prompt": False}),
    "one call": (CHAT, HELLO | ONE_CALL | {"tools": [SAVE]}),
    "parts": (CHAT, {"messages": [{"role": "developer", "content": [{"type": "text", "text": "Hm"}]}, ASK]}),
    "chat logprobs": (CHAT, HELLO | {"logprobs": True, "top_logprobs": 2}),
    "response": (RESPONSES, {"input": "Hi", "instructions": "Be brief", "max_output_tokens": 3}),
    "response after a call": (RESPONSES, {"input": [ASK, *CALLED], "tools": [FLAT], "tool_choice": "none"}),
    "response with a call": (RESPONSES, ONE_CALL | {"input": "Hi", "tools": [FLAT]}),
    "response schema": (RESPONSES, {"input": "Hi", "text": {"format": {"type": "json_schema", **SCHEMA}}}),
    "embedding": (EMBEDDINGS, {"input": "The river", "pooling": "mean"}),
    "embedding of ids": (EMBEDDINGS, {"input": [[5, 6]], "pooling": "last", "user": "a"}),
}
REFUSED = {
    "top_logprobs needs": (CHAT, HELLO | {"top_logprobs": 2}),
    "temperature: ": (CHAT, HELLO | {"temperature": 3}),
    "'temprature' is not supported": (TEXT, PROMPT | {"temprature": 0}),
    "max_tokens: ": (TEXT, PROMPT | {"max_tokens": "3"}),
    "logit_bias: ": (TEXT, PROMPT | {"logit_bias": {"5": 101}}),
    "token id": (TEXT, {"prompt": [99_999]}),
    "context": (TEXT, {"prompt": [5] * 99_999}),
    "fill-in-the-middle": (TEXT, PROMPT | {"suffix": "a"}),
    "only parts of text": (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}),
    "'functions' is not supported": (CHAT, HELLO | {"functions": [SAVE["function"]]}),
    "stores nothing": (RESPONSES, {"input": "Hi", "previous_response_id": "a"}),
    "only tools of type": (RESPONSES, {"input": "Hi", "tools": [{"type": "web_search"}]}),
    "dimensions": (EMBEDDINGS, {"input": "a", "pooling": "mean", "dimensions": 3000}),
    "no pooling config": (EMBEDDINGS, {"input": "a"}),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return copy_with_tools(tmp_path_factory.mktemp("both") / "model")


@pytest.fixture(scope="module")
def model(folder):
    with npgpt.load(folder, backend="numpy", threads=1) as loaded:
        loaded.runtime.prompter.defaults = DEFAULTS
        yield loaded


@pytest.fixture(scope="module")
def batch(folder):
    """The job's results, by the names in the tables."""
    rows = [{"custom_id": name, "url": url, "body": body} for name, (url, body) in (ANSWERED | REFUSED).items()]
    input, output = write_rows(folder.parent / "in.jsonl", rows), folder.parent / "out.jsonl"
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in DEFAULTS.items()]
    command = ["batch", input, "-o", output, "-m", folder, "--backend=numpy", "--threads=1", *flags]
    run = subprocess.run([sys.executable, "-m", "npgpt", *command], capture_output=True, text=True, check=True)
    assert "ignoring" not in run.stderr
    return {result["id"]: result for result in read_results(output)}


def served(url, reply):
    """A reply's text, calls, logprobs and token counts."""
    usage = reply["usage"]
    if url == RESPONSES:
        text = "".join(part["text"] for item in reply["output"] for part in item.get("content", ()))
        calls = [item for item in reply["output"] if item["type"] == "function_call"]
        return text, calls, [], usage["input_tokens"], usage["output_tokens"]
    (choice,) = reply["choices"]
    logprobs, counts = choice["logprobs"] or {}, (usage["prompt_tokens"], usage["completion_tokens"])
    if url == TEXT:
        return choice["text"], [], logprobs.get("token_logprobs", []), *counts
    calls = [call["function"] for call in choice["message"].get("tool_calls", ())]
    return choice["message"]["content"] or "", calls, [each["logprob"] for each in logprobs.get("content", ())], *counts


@pytest.mark.parametrize("name", ANSWERED)
def test_the_same_reply(model, batch, name):
    (url, body), row = ANSWERED[name], batch[name]
    status, reply = post(model, url, body)
    assert (status, row.get("error")) == (200, None), reply
    if url == EMBEDDINGS:
        assert row["embedding"] == pytest.approx(reply["data"][0]["embedding"], abs=1e-5)
        assert row["prompt_tokens"] == reply["usage"]["prompt_tokens"]
        return
    text, calls, logprobs, *counts = served(url, reply)
    assert [row["text"], row["prompt_tokens"], len(row["tokens"])] == [text, *counts]
    assert [each["logprob"] for each in row.get("logprobs", ())] == pytest.approx(logprobs, abs=1e-4)
    assert [(call["name"], call["arguments"]) for call in row.get("tool_calls", ())] == [
        (call["name"], json.loads(call["arguments"])) for call in calls
    ]


@pytest.mark.parametrize("cause", REFUSED)
def test_the_same_refusal(model, batch, cause):
    status, reply = post(model, *REFUSED[cause])
    assert (status, reply["error"]["message"]) == (400, batch[cause].get("error"))
    assert cause in batch[cause]["error"]


def test_a_bodys_fields_beat_the_flags(model, batch):
    uncut = model.generate(PROMPT["prompt"], **DEFAULTS | {"top_k": 0})
    assert batch["top_k off"]["tokens"] == uncut.tokens != batch["plain"]["tokens"]
    assert [len(batch[name]["tokens"]) for name in ("n_predict", "newer limit first", "newer limit last")] == [2] * 3
    assert len(batch["no token limit"]["text"]) == 20
    assert batch["truncated"]["prompt_tokens"] == 3
    continued = model.chat(ANSWERED["continued"][1]["messages"], template_options={"continue_final_message": True})
    assert batch["continued"]["prompt_tokens"] == continued.prompt_tokens
    assert len(batch["one call"]["tool_calls"]) == len(batch["response with a call"]["tool_calls"]) == 1


def test_only_a_request_row_imports_pydantic_and_none_imports_the_server():
    code = """
import sys, npgpt.bulk.job
from npgpt.bulk.rows import parse_row
for row in '{"prompt": "a"}', '{"body": {"prompt": "a"}}':
    print(parse_row(1, row).fields, *sorted({"pydantic", "starlette", "fastapi", "uvicorn"} & sys.modules.keys()))
"""
    out = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert out.splitlines() == ["{'prompt': 'a'}", "{'prompt': 'a'} pydantic"]
