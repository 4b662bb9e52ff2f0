"""Targets for tokenizers' files, chat templates, tools, replies and the bodies of requests."""

import asyncio
import json
import shutil
from functools import partial
from pathlib import Path

import numpy as np

import npgpt
from npgpt.server import Settings
from npgpt.text.chat import ChatTemplate
from npgpt.text.healing import Healer
from npgpt.text.infill import find_infill
from npgpt.text.reply_parser import (
    BRACKETS,
    CALL_FORMATS,
    CHANNELS,
    GEMMA,
    GRANITE,
    HARMONY,
    HERMES,
    LFM2,
    MISTRAL,
    QWEN_XML,
    RESPONSE,
    THINK,
    THOUGHT,
    ReplyFormat,
    ReplyParser,
    ToolCall,
)
from npgpt.text.special_tokens import SpecialTokens
from npgpt.text.tokenizer import load_tokenizer
from npgpt.text.tools import check_tools
from tests.fuzz.target import in_memory, of_json, of_text
from tests.support.apps import app_for
from tests.support.tiny import TINY, edit_config
from tests.text.cases import LEGACY_FILES, MESSAGES, TEMPLATES, folders
from tests.text.tool_cases import SWITCH, WEATHER, constraints_of, tiny_tokenizer

CALL = ToolCall("123456789", "switch", {"on": True})
TURNS = [
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "content": None, "reasoning": "Hm", "tool_calls": [CALL.for_openai()]},
    {"role": "tool", "content": "ok", "tool_call_id": CALL.id},
]
SCHEMA = {"type": "object", "properties": {"a": {"enum": [1, "b"]}}, "required": ["a"]}


def tokenizer_file(files, name):
    def use(data):
        if (tokenizer := load_tokenizer(changed := files | {name: data})) is None:
            raise npgpt.NpgptError("no tokenizer")
        ids = tokenizer.encode("the cat<s> 日本 ### End")
        tokenizer.decode([*ids, *tokenizer.prepended, *tokenizer.encode_continuation(" the")])
        _ = SpecialTokens(changed, tokenizer, ChatTemplate("{{ eos_token }}"), 512).chat_end
        find_infill(tokenizer, 512)
        Healer(tokenizer, 512).split([token for token in ids if token < 512])

    return lambda *_: in_memory(files[name], use)


def template(source):
    def use(text):
        compiled = ChatTemplate(text, {"bos_token": "<s>", "eos_token": "</s>"})
        compiled.render(MESSAGES)
        compiled.after_reply()

    return lambda *_: of_text(source, use)


def start_reply(reply_format, tools, **pattern):
    tokenizer = tiny_tokenizer(True)
    matcher = constraints_of(tokenizer).start_reply(reply_format, tools, **pattern)
    matcher.mask(np.zeros(tokenizer.vocab_size, np.float32))


def conversation(*_):
    compiled = ChatTemplate("{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}")

    def use(messages, tools, choice, options):
        checked = check_tools(tools, choice)
        if reply_format := compiled.prompt(messages, checked, options).reply_format:
            start_reply(reply_format, checked)

    choice = {"type": "function", "function": {"name": "switch"}}
    options = {"continue_final_message": False}
    return of_json({"messages": TURNS, "tools": [WEATHER, SWITCH], "choice": choice, "options": options}, use)


def schema(*_):
    wrapped = {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}
    use = partial(start_reply, ReplyFormat(THINK, HERMES), check_tools([SWITCH], None))
    return of_text(json.dumps(wrapped), lambda text: use(json_schema=text))


def parameters(calls):
    def use(schema):
        tools = check_tools([{"function": {"name": CALL.name, "parameters": schema}}], "required")
        reply_format = ReplyFormat(calls=calls, schemas=tools.schemas)
        start_reply(reply_format, tools)
        ReplyParser(reply_format).finish(calls.write([CALL]))

    return lambda *_: of_json({"schema": SCHEMA}, use)


def reply(reasoning, calls):
    def parse(pieces):
        parser = ReplyParser(ReplyFormat(reasoning, calls))
        parts = [*map(parser.push, pieces), parser.finish("", 0)]
        return "".join(each.text for each in parts), "".join(each.reasoning for each in parts), parts[-1].tool_calls

    def use(text):
        parsed = parse([text])
        assert parsed == parse(text), "the result depends on where the reply is cut"
        if not parsed[2]:
            raise npgpt.NpgptError("no call")

    seed = f"{reasoning.opening}Hm.{reasoning.closing}{reasoning.resumption}{calls.write([CALL])}"
    return lambda *_: of_text(seed, use)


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
    assert sent[0]["status"] < 500 and b'"server_error"' not in answer, answer
    if sent[0]["status"] != 200:
        raise npgpt.NpgptError(answer.decode())


def route(path, body, context=64):
    """The context is short, so that no body asks for a long generation."""

    def build(folder: Path, _):
        shutil.copytree(TINY / "llama", folder, dirs_exist_ok=True)
        (folder / "chat_template.jinja").write_text(
            '{% if tools %}{{ tools[0].function.description }}<tool_call>\n{"name": {% endif %}'
            "{% for m in messages %}{{ m.content[:2] }}{% endfor %}"
        )
        model = npgpt.load(edit_config(folder, max_position_embeddings=context), backend="numpy", kv_memory="8MB")
        app = app_for(model, Settings(max_choices=4), pooling="mean")
        return in_memory(json.dumps({"model": "tiny", **body}).encode(), partial(post, app, path))

    return build


_FOLDERS = folders()
_NAMED = {"special_tokens_map.json": b'{"eos_token": {"content": "</s>"}, "additional_special_tokens": ["the"]}'}
TOKENIZERS = {
    "tokenizer": tokenizer_file(_FOLDERS["llama"], "tokenizer.json"),
    "tokenizer-byte-level": tokenizer_file(_FOLDERS["add_prefix_space"], "tokenizer.json"),
    "tokenizer-config": tokenizer_file(_FOLDERS["added_tokens_decoder"], "tokenizer_config.json"),
    "sentencepiece-config": tokenizer_file(_FOLDERS["bpe as llama"], "tokenizer_config.json"),
    "special-tokens": tokenizer_file(_FOLDERS["bpe as llama"] | _NAMED, "special_tokens_map.json"),
    **{name: tokenizer_file(_FOLDERS["add_bos_token"], name) for name in LEGACY_FILES},
    "word-pieces": tokenizer_file(_FOLDERS["bert"], "vocab.txt"),
    "word-pieces-config": tokenizer_file(_FOLDERS["bert, cased"], "tokenizer_config.json"),
    "sentencepiece-bpe": tokenizer_file(_FOLDERS["bpe as llama"], "tokenizer.model"),
    "sentencepiece-unigram": tokenizer_file(_FOLDERS["unigram"], "tokenizer.model"),
}
_REASONING = {HARMONY: CHANNELS, GEMMA: THOUGHT, GRANITE: RESPONSE, **dict.fromkeys(MISTRAL, BRACKETS)}
CHAT = {
    **{f"template-{name.replace(' ', '-')}": template(source) for name, source in TEMPLATES.items()},
    "conversation": conversation,
    "schema": schema,
    **{f"reply-{n}": reply(_REASONING.get(calls, THINK), calls) for n, calls in enumerate(CALL_FORMATS)},
    **{f"parameters-{n}": parameters(calls) for n, calls in enumerate((QWEN_XML, GEMMA, LFM2))},
}

_SAMPLING = {"temperature": 0.5, "top_p": 0.9, "top_k": 3, "seed": 1, "stop": ["zz"], "logit_bias": {"3": 1.5}}
_STREAMED = {"stream": True, "stream_options": {"include_usage": True}}
_PARTS = [{"role": "system", "content": [{"type": "text", "text": "Be brief"}]}]
_FORMAT = {"name": "a", "schema": SCHEMA, "strict": True}
_ITEMS = [
    {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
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
        {"messages": TURNS, "tools": [SWITCH], "tool_choice": "auto", "max_tokens": 2, **_STREAMED},
    ),
    "chat-schema": route(
        "/v1/chat/completions",
        {"messages": _PARTS, "max_completion_tokens": 2, "logprobs": True, "top_logprobs": 2}
        | {"response_format": {"type": "json_schema", "json_schema": _FORMAT}, **_SAMPLING},
    ),
    "responses": route(
        "/v1/responses",
        {"input": _ITEMS, "instructions": "Hm", "max_output_tokens": 2, "stream": True}
        | {
            "tools": [{"type": "function", **SWITCH["function"]}],
            "text": {"format": {"type": "json_schema", **_FORMAT}},
        },
    ),
    "embeddings": route("/v1/embeddings", {"input": ["a", "b"], "encoding_format": "base64"}),
    "tokenize": route("/tokenize", {"prompt": "a", "add_special_tokens": True}),
    "detokenize": route("/detokenize", {"tokens": [1, 70]}),
    "infill": route("/infill", {"input_prefix": "a", "input_suffix": "", "n_predict": 2, "input_extra": []}),
    "engines": route("/v1/engines/codegen/completions", {"prompt": "a", "max_tokens": 2, **_SAMPLING}),
}
