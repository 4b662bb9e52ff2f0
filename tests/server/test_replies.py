"""What the text routes write, whole and streamed, for a reply that the test chooses."""

import itertools
import json
from types import SimpleNamespace

import numpy as np
import pydantic
import pytest
from openai.types.chat import ChatCompletionChunk
from openai.types.chat.completion_create_params import CompletionCreateParamsBase
from openai.types.responses import ResponseStreamEvent
from openai.types.responses.response_create_params import ResponseCreateParamsBase

import npgpt
from npgpt.api.openai.bodies import ChatBody, CompletionBody, TextBody
from npgpt.api.openai.responses import ResponsesBody
from npgpt.engine import sequence
from npgpt.text.tools import check_tools
from tests.server.raw import post, run_app
from tests.support.chats import ASK, CHATML, chat_llama, edit_json, tool

CHAT, RESPONSES, COMPLETIONS, INFILL = "/v1/chat/completions", "/v1/responses", "/v1/completions", "/infill"
MARKERS = ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<think>", "</think>", "<|repo_name|>", "<|file_sep|>")
PREFIX, SUFFIX, MIDDLE, _, _, REPOSITORY, FILE = range(300, 307)
SAVE = tool("save", {"n": {"type": "number"}}, ["n"])
FLAT = {"type": "function", **SAVE["function"]}
ARGUMENTS = '{"n": 1234.50}'
REPLY = f'<think>\nHm.\n</think>\n\nSo.\n<tool_call>\n{{"name": "save", "arguments": {ARGUMENTS}}}\n</tool_call>'
LONG = "the cat sat. " * 20
PROMPTS = {
    COMPLETIONS: {"prompt": LONG},
    "/v1/engines/a/completions": {"prompt": LONG, "heal": False},
    CHAT: {"messages": [{"role": "user", "content": LONG}]},
    RESPONSES: {"input": LONG},
    INFILL: {"input_prefix": LONG, "heal": False},
}


def load(folder):
    return npgpt.load(folder, backend="numpy", threads=1)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """It thinks, fills in the middle, and starts each text with the token 0."""
    folder = chat_llama(tmp_path_factory.mktemp("all") / "model", CHATML + "{# <think> </think> #}", MARKERS)
    start = json.loads((folder / "tokenizer.json").read_text("utf-8"))["added_tokens"][0]["content"]
    single = [{"SpecialToken": {"id": start, "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    tokens = {start: {"id": start, "ids": [0], "tokens": [start]}}
    pair = [*single, {"Sequence": {"id": "B", "type_id": 0}}]
    processor = {"type": "TemplateProcessing", "single": single, "pair": pair, "special_tokens": tokens}
    edit_json(folder / "tokenizer.json", post_processor=processor)
    with load(folder) as loaded:
        yield loaded


@pytest.fixture
def force(monkeypatch):
    """Makes the next request's model write a text, and then fail if asked. Gives the list that gets its prompt."""
    options = TextBody.options

    def force(model, text="", fails=False):
        prompt, wanted = [], ids_of(model, text + "<|im_end|>")

        def steer(ids, logits):
            prompt.extend([] if prompt else ids)
            if fails and len(ids) - len(prompt) == len(wanted) - 1:
                raise npgpt.InvalidRequest("no more")
            return 50 * (np.arange(len(logits)) == wanted[len(ids) - len(prompt)]).astype(np.float32)

        monkeypatch.setattr(TextBody, "options", lambda body: options(body) | {"logits_processor": steer})
        return prompt

    return force


def ids_of(model, text):
    return model.tokenizer.encode(text, add_special_tokens=False)


def streamed(model, path, body):
    messages = []
    run_app(model, path, body | {"stream": True}, messages.append)
    lines = b"".join(message["body"] for message in messages[1:]).splitlines()
    return [json.loads(line[6:]) for line in lines if line.startswith(b"data: {")]


def cut_after(model, text):
    return len(ids_of(model, REPLY[: REPLY.index(text) + len(text)]))


@pytest.mark.parametrize(
    ("end", "arguments", "reason"),
    [(None, [ARGUMENTS], "tool_calls"), ("123", ['{"n": 123'], "length"), ('{"name"', [], "length")],
)
def test_a_chats_calls_and_logprobs_are_the_same_whole_and_streamed(model, force, end, arguments, reason):
    force(model, REPLY)
    body = {"messages": [ASK], "tools": [SAVE], "logprobs": True, "max_tokens": end and cut_after(model, end)}
    (whole,) = post(model, CHAT, body)[1]["choices"]
    calls = whole["message"].get("tool_calls", [])
    assert [call["function"] for call in calls] == [{"name": "save", "arguments": text} for text in arguments]
    assert (whole["message"]["content"], whole["finish_reason"]) == ("So.", reason)
    assert "".join(entry["token"] for entry in whole["logprobs"]["content"]) == "So."

    choices = [ChatCompletionChunk.model_validate(event).choices[0] for event in streamed(model, CHAT, body)]
    assert "".join(choice.delta.content for choice in choices) == "So."
    logprobs = [entry.logprob for choice in choices[1:] for entry in choice.logprobs.content]
    assert logprobs == pytest.approx([entry["logprob"] for entry in whole["logprobs"]["content"]], abs=1e-4)
    pieces = [piece for choice in choices for piece in choice.delta.tool_calls or ()]
    assert [(piece.id, piece.function.name) for piece in pieces if piece.id] == [(call["id"], "save") for call in calls]
    assert "".join(piece.function.arguments for piece in pieces) == "".join(arguments)
    assert all(len(piece.function.arguments) <= 2 for piece in pieces)


@pytest.mark.parametrize(
    ("end", "arguments", "status"), [(None, ARGUMENTS, "completed"), ("123", '{"n": 123', "incomplete")]
)
def test_a_responses_call_is_the_same_whole_and_streamed(model, force, end, arguments, status):
    force(model, REPLY)
    body = {"input": "a", "tools": [FLAT], "max_output_tokens": end and cut_after(model, end)}
    whole, events = post(model, RESPONSES, body)[1], streamed(model, RESPONSES, body)
    pydantic.TypeAdapter(list[ResponseStreamEvent]).validate_python(events)
    _, message, call = whole["output"]
    assert (message["content"][0]["text"], call["arguments"]) == ("So.", arguments)
    assert call["status"] == whole["status"] == status
    output = events[-1]["response"]["output"]
    assert [item | {"id": 0} for item in output] == [item | {"id": 0} for item in whole["output"]]
    added, *deltas, done, _ = (event for event in events if event.get("output_index") == 2)
    assert added["item"] == output[2] | {"status": "in_progress", "arguments": ""}
    assert "".join(event["delta"] for event in deltas) == done["arguments"] == arguments
    assert all(len(event["delta"]) <= 2 for event in deltas)


def test_a_response_that_fails_ends_with_that_apis_events(model, force):
    force(model, "So it is", fails=True)
    events = streamed(model, RESPONSES, {"input": "a"})
    error, failed = pydantic.TypeAdapter(list[ResponseStreamEvent]).validate_python(events)[-2:]
    assert (error.type, failed.type, failed.response.status) == ("error", "response.failed", "failed")
    assert "no more" in error.message
    assert error.message == error.error["message"] == failed.response.error.message
    assert [event["sequence_number"] for event in events] == list(range(len(events)))


def test_other_files_go_before_the_infill_markers_as_plain_text(model, force, tmp_path):
    files = [{"filename": "a.py", "text": "x = 1", "time": [1]}, {"filename": "<|file_sep|>", "text": "<|fim_middle|>"}]
    body = {"input_prefix": "y = ", "input_suffix": "z", "input_extra": files, "heal": False, "n_predict": 1}
    edited = "<|fim_prefix|>y = <|fim_suffix|>z<|fim_middle|>"
    prompt = force(model)
    assert post(model, INFILL, body)[1]["truncated"] is False
    assert model.tokenizer.decode(prompt[1:]) == (
        "<|repo_name|>myproject\n<|file_sep|>a.py\nx = 1<|file_sep|><|file_sep|>\n<|fim_middle|>"
        f"<|file_sep|>filename\n{edited}"
    )
    assert [token for token in prompt if token >= 300] == [REPOSITORY, FILE, FILE, FILE, PREFIX, SUFFIX, MIDDLE]

    with load(chat_llama(tmp_path / "model", added=MARKERS[:3])) as other:
        prompt = force(other)
        post(other, INFILL, body | {"input_extra": files[:1] * 2})
        assert other.tokenizer.decode(prompt) == "\n\n--- snippet ---\n\nx = 1" * 2 + edited


def test_other_files_are_the_first_to_be_cut(model, force):
    prompt = force(model)
    body = {"input_prefix": "y", "input_extra": [{"text": "x" * 100_000}] * 3, "heal": False, "n_predict": 1}
    assert post(model, INFILL, body | {"truncate_prompt_tokens": 30})[1]["truncated"] is True
    assert (len(prompt), prompt[0]) == (30, 0)
    assert model.tokenizer.decode(prompt).endswith("x<|file_sep|>filename\n<|fim_prefix|>y<|fim_suffix|><|fim_middle|>")
    assert post(model, INFILL, body | {"truncate": False})[1]["error"]["code"] == "context_length_exceeded"


@pytest.mark.parametrize(
    ("fields", "content", "stop_type"),
    [
        ({"n_indent": 0, "t_max_predict_ms": -1}, "a\n\t  b\n  c\n\nd", "eos"),
        ({"n_indent": 4}, "a\n\t  ", "limit"),
        ({"n_indent": 3}, "a\n\t  b\n  ", "limit"),
        ({"n_indent": 2}, "a\n\t  b\n  c\n", "limit"),
        ({"n_indent": 3, "stop": "\n  x"}, "a\n\t  b\n  ", "limit"),
        ({"t_max_predict_ms": 1}, "a\n", "limit"),
        ({"t_max_predict_ms": 2000}, "a\n\t  b\n", "limit"),
    ],
)
def test_infill_ends_at_a_line_with_less_indentation_or_after_its_time(
    model, force, monkeypatch, fields, content, stop_type
):
    force(model, "a\n\t  b\n  c\n\nd")
    monkeypatch.setattr(sequence, "time", SimpleNamespace(monotonic=itertools.count(0.5, 0.5).__next__))
    body = {"input_prefix": "x", "heal": False, "stop_token_ids": ids_of(model, "<|im_end|>")} | fields
    whole = post(model, INFILL, body)[1]
    assert (whole["content"], whole["stop_type"]) == (content, stop_type)
    assert "".join(event["content"] for event in streamed(model, INFILL, body)) == content


def test_truncate_prompt_tokens_keeps_the_start_token_and_the_infill_markers(model, force):
    body, ids = {"prompt": LONG, "max_tokens": 1, "truncate_prompt_tokens": 9}, ids_of(model, LONG)
    prompt = force(model)
    post(model, COMPLETIONS, body)
    assert prompt == [0, *ids[-8:]]
    prompt = force(model)
    post(model, COMPLETIONS, body | {"suffix": "z"})
    assert prompt == [0, PREFIX, *ids[-4:], SUFFIX, *ids_of(model, "z"), MIDDLE]


@pytest.mark.parametrize("path", [path for path in PROMPTS if path != INFILL])
def test_usage_counts_the_tokens_that_were_cut(model, path):
    name, body = "input_tokens" if path == RESPONSES else "prompt_tokens", PROMPTS[path] | {"max_tokens": 1}
    whole, cut = (post(model, path, body | more)[1]["usage"] for more in ({}, {"truncate_prompt_tokens": 60}))
    assert "truncated_tokens" not in whole[f"{name}_details"]
    assert cut[f"{name}_details"]["truncated_tokens"] == whole[name] - cut[name] > 0


@pytest.mark.parametrize("path", PROMPTS)
def test_only_requests_with_the_same_cache_salt_share_a_prefix(model, path):
    def cached(salt):
        reply = post(model, path, PROMPTS[path] | {"max_tokens": 1, "cache_salt": path + salt})[1]
        usage = reply.get("usage", {})
        details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
        return details["cached_tokens"] if details else reply["tokens_cached"]

    assert [cached(salt) > 0 for salt in "aba"] == [False, False, True]


@pytest.mark.parametrize(
    ("kind", "parameters", "refused"),
    [
        (ChatBody, CompletionCreateParamsBase, "audio moderation web_search_options"),
        (ResponsesBody, ResponseCreateParamsBase, "access_programs background_options image moderation prompt"),
    ],
)
def test_each_of_openais_parameters_is_known_unless_it_asks_for_a_feature(kind, parameters, refused):
    known = {field.alias or name for name, field in kind.model_fields.items()} | kind.ignored | set(kind.unimplemented)
    assert parameters.__annotations__.keys() - known <= set(refused.split())


def test_hints_leave_the_prompt_as_it_is(model, force):
    def prompt_of(path, **body):
        prompt = force(model)
        assert post(model, path, body)[0] == 200
        return prompt

    hints = {"prompt_cache_options": {"mode": "explicit"}, "client_metadata": {"a": "b"}}
    said = prompt_of(CHAT, messages=[ASK, {"role": "assistant", "content": "No."}, ASK])
    for refusal in {"refusal": "No."}, {"content": [{"type": "refusal", "refusal": "No."}]}:
        assert prompt_of(CHAT, messages=[ASK, {"role": "assistant", **refusal}, ASK], verbosity="low", **hints) == said

    call = {"type": "function_call", "call_id": "a", "name": "save", "arguments": "{}"}
    result, caller = {"type": "function_call_output", "call_id": "a", "output": "1"}, {"caller": {"type": "direct"}}
    hints |= {"storage_routing": {}, "text": {"verbosity": "low"}, "reasoning": {"context": "auto", "mode": "standard"}}
    hints |= {"include": ["web_search_call.action.sources", "reasoning.encrypted_content"]}
    hinted = prompt_of(RESPONSES, input=[ASK, call | caller, result | caller | {"name": "save"}], **hints)
    assert hinted == prompt_of(RESPONSES, input=[ASK, call, result])
    for wanted in {"include": ["message.output_text.logprobs"]}, {"reasoning": {"mode": "pro"}}:
        assert post(model, RESPONSES, {"input": "a"} | wanted)[0] == 400


def options_of(kind, **body):
    return kind.parse(json.dumps(body).encode()).options()


@pytest.mark.parametrize(
    ("given", "schema"),
    [
        ({}, {"schema": {"type": "object"}, "strict": False}),
        ({"schema": {"const": 1}, "strict": True}, {"schema": {"const": 1}, "strict": True}),
    ],
)
def test_a_formats_schema_is_optional_and_strict_only_if_it_says_so(given, schema):
    named = {"type": "json_schema", "json_schema": {"name": "a", **given}}
    assert options_of(CompletionBody, response_format=named)["json_schema"] == schema
    flat = {"format": {"type": "json_schema", "name": "a", **given}}
    assert options_of(ResponsesBody, input="a", text=flat)["json_schema"] == schema


def test_a_responses_tools_get_the_shapes_of_a_chats():
    choice = {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "save"}]}
    options = options_of(ResponsesBody, input="a", tools=[FLAT | {"strict": True}], tool_choice=choice)
    assert options["tools"] == [{"type": "function", "function": SAVE["function"] | {"strict": True}}]
    tools = check_tools([*options["tools"], tool("other", {})], options["tool_choice"])
    assert (list(tools.schemas), tools.required) == (["save"], True)


def test_all_reasoning_items_of_a_turn_reach_the_template():
    thoughts = [{"type": "reasoning", "summary": [{"text": text}]} for text in ("One", "", "Two")]
    _, turn = ResponsesBody.parse({"input": [ASK, *thoughts, {"role": "assistant", "content": "So."}]}).conversation()
    assert (turn["reasoning"], turn["content"]) == ("One\nTwo", "So.")
