"""Targets for a bulk job's input, output and state, for text files, and for a chat's session."""

import gzip
import io
import json
from pathlib import Path

import npgpt
from npgpt.bulk.answers import answer_rows
from npgpt.bulk.input import Input
from npgpt.bulk.rows import parse_row
from npgpt.bulk.state import state_path
from npgpt.cli.chat import _Conversation
from npgpt.cli.session import open_session
from npgpt.system.files import decode_lines, decode_text
from tests.bulk.jobs import prompts, run, write_rows
from tests.fuzz.target import Target, in_memory, of_text, whole
from tests.support.chats import chat_llama
from tests.support.tiny import TINY

ROWS = [
    {"id": 1, "prompt": "The cat", "max_tokens": 2, "temperature": 0.5, "top_k": 3, "seed": 1, "stop": ["a"]},
    {"id": "b", "prompt": [1, 2], "top_p": 0.5, "logprobs": 2, "logit_bias": {"3": 1.5}},
    {"id": 3, "messages": [{"role": "user", "content": "Hi"}], "repetition_penalty": 1.2},
    {"id": 4, "prompt": " sat", "context": "The cat", "score": True},
]
_ONE_TOKEN = {"name": "a", "schema": {"const": 1}}
_CHAT = {"messages": [{"role": "developer", "content": [{"type": "text", "text": "Hi"}]}], "logprobs": True, "n": 1}
_RESPONSE = {"input": "Hi", "instructions": "Hm", "text": {"format": {"type": "text"}}, "reasoning": {"effort": "low"}}
BODIES = {
    "completions": {
        "prompt": ["a"],
        "response_format": {"type": "json_schema", "json_schema": _ONE_TOKEN},
        "max_tokens": 2,
    },
    "chat/completions": _CHAT | {"top_logprobs": 1, "chat_template_kwargs": {"a": 1}, "max_completion_tokens": 1},
    "embeddings": {"input": [[1, 2]], "pooling": "mean"},
    "responses": _RESPONSE | {"tools": [{"type": "function", "name": "f"}], "tool_choice": "none"},
}
REQUESTS = [{"custom_id": "a", "method": "POST", "url": f"/v1/{url}", "body": body} for url, body in BODIES.items()]
TABLE = 'Title\r\nID;Prompt;Top p;seed;stop;heal\r\n1;"The\n""cat""";0,5;1;"[""a""]";TRUE\r\n;;\r\n2;Café;;;.;\r\n'


def json_lines(rows):
    return "\n".join(map(json.dumps, rows)).encode()


def input_of(seed):
    def build(folder, _):
        (path := folder / "rows").write_bytes(seed)

        def use():
            (input := Input(path)).check_shape()
            rows = list(input.rows())
            lines = {row.line for row in rows}
            assert (len(lines), max(lines, default=0)) == (input.count, input.last_line)
            if errors := [row.error for row in rows if row.error]:
                raise npgpt.NpgptError(errors[0])

        return whole(path, use)

    return build


def row_of(fields):
    def build(*_):
        model = npgpt.load(TINY / "llama", backend="numpy")

        def use(text):
            (result,) = answer_rows(model, [parse_row(1, text)], {"max_tokens": 1})
            json.dumps(result, allow_nan=False)
            if "error" in result:
                raise npgpt.NpgptError(result["error"])

        return of_text(json.dumps(fields), use)

    return build


def finished_job(choose, version=2):
    def build(folder, _):
        input, output = write_rows(folder / "in.jsonl", prompts(3)), folder / "out.jsonl"

        def use():
            assert run(input, output, {"max_tokens": 1, "seed": 1}, backend="numpy").rows == 3

        use()
        state = json.loads(state_path(output).read_text())
        state_path(output).write_text(json.dumps(state | {"version": version}))
        files = {path: path.read_bytes() for path in (output, state_path(output))}

        def write(data):
            for path, content in (files | {choose(output): data}).items():
                path.write_bytes(content)

        return Target(files[choose(output)], write, use)

    return build


def session(folder, _):
    content = json.loads((Path(__file__).parents[1] / "cli/session_1.json").read_bytes())
    calls = [{"id": id, "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}} for id in "ab"]
    content["messages"] += [
        {"role": "user", "content": "Call it twice."},
        {"role": "assistant", "content": None, "tool_calls": calls},
        {"role": "tool", "content": "Done", "tool_call_id": "a"},
    ]
    (path := folder / "chat.json").write_text(json.dumps(content))
    model = npgpt.load(chat_llama(folder / "model"), backend="numpy")

    def use():
        with open_session(str(path)) as saved:
            _Conversation(model, {"max_tokens": 1, "temperature": 0}, session=saved).answer("Done")

    return whole(path, use)


def text_file(*_):
    def use(data):
        decode_text(data, "the file")
        decode_text(data, "the file", "utf-16")
        list(decode_lines(io.BytesIO(data), "the pipe"))

    return in_memory("Un café\r\nnoir\n".encode("utf-16"), use)


BATCH_INPUT = {
    "json-lines": input_of(json_lines(ROWS)),
    "json-array": input_of(json.dumps([*ROWS, "A text"], indent=1).encode()),
    "openai-batch": input_of(json_lines(REQUESTS)),
    "csv": input_of(TABLE.encode()),
    "gzip": input_of(gzip.compress(TABLE.encode("utf-16"), mtime=0)),
    "text-file": text_file,
}
BATCH_ROWS = {f"row-{number}": row_of(fields) for number, fields in enumerate([*ROWS, *REQUESTS])}
BATCH_OUTPUT = {
    "journal": finished_job(lambda output: output),
    "state": finished_job(state_path),
    "state-of-version-1": finished_job(state_path, version=1),
    "chat-session": session,
}
