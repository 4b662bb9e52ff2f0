"""Time the same work through each interface: Python, the server's dialects, the command line and a bulk job.

    python -m scripts.benchmarks.interfaces TEXT.txt [--repeats N] [--write]

Inputs are passages of the text. Replies are greedy, and no prefix is kept, so each interface has the same work to do.
A figure is the best of the runs, in ms. The last two columns include starting a process and loading the model.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import timeit
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import npgpt
from npgpt.system.files import read_text
from scripts.benchmarks.conversations import post
from scripts.benchmarks.environments import DOCS, write_between_marks
from tests.support.server_process import serve

CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
QUANT = {CHAT: "int4", EMBEDDER: "int8", RERANKER: "int8"}
GREEDY = {"max_tokens": 24, "temperature": 0}
COLUMNS = "Python", "OpenAI", "Anthropic", "Ollama", "command", "bulk"


class Interfaces:
    def __init__(self, models, port, folder):
        self.models, self.port, self.folder = models, port, folder

    def send(self, model, path, *bodies):
        with ThreadPoolExecutor(len(bodies)) as pool:
            list(pool.map(lambda body: post(self.port, path, {"model": model, **body}), bodies))

    def run(self, model, *arguments):
        flags = "-m", model, "--quant", QUANT[model]
        subprocess.run([sys.executable, "-m", "npgpt", *arguments, *flags], input=b"", capture_output=True, check=True)

    def save(self, name, *values):
        (path := self.folder / name).write_text("\n".join(map(json.dumps, values)))
        return str(path)

    def bulk(self, model, rows):
        with tempfile.TemporaryDirectory() as output:
            self.run(model, "batch", self.save("rows.jsonl", *rows), "-o", f"{output}/results.jsonl")

    def ask(self, messages, schema):
        flags = ["--session", self.save("session.json", {"version": 1, "messages": messages[:-1]})]
        flags += ["--json-schema", self.save("schema.json", schema)] if schema else []
        self.run(
            CHAT, "chat", messages[-1]["content"], f"--max-tokens={GREEDY['max_tokens']}", "--temperature=0", *flags
        )

    def chat(self, chats, schema=None, functions=()):
        tools = [{"type": "function", "function": each} for each in functions]
        ours = GREEDY | {"json_schema": schema, "tools": tools or None}
        openai, anthropic, ollama = dict(GREEDY), dict(GREEDY), {"stream": False}
        ollama["options"] = {"num_predict": GREEDY["max_tokens"], "temperature": 0, "repeat_penalty": 1}
        if schema:
            openai["response_format"] = {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}
            anthropic["output_config"] = {"format": {"type": "json_schema", "schema": schema}}
            ollama["format"] = schema
        if tools:
            openai["tools"] = ollama["tools"] = tools
            anthropic["tools"] = [{"name": each["name"], "input_schema": each["parameters"]} for each in functions]

        def sent(path, fields):
            return partial(self.send, CHAT, path, *({"messages": messages, **fields} for messages in chats))

        calls = {
            "Python": partial(self.models[CHAT].chat_batch, chats, **ours),
            "OpenAI": sent("/v1/chat/completions", openai),
            "Anthropic": sent("/v1/messages", anthropic),
            "Ollama": sent("/api/chat", ollama),
            "bulk": partial(self.bulk, CHAT, [{"messages": messages, **ours} for messages in chats]),
        }
        return calls | ({"command": partial(self.ask, chats[0], schema)} if len(chats) == 1 and not tools else {})

    def embed(self, texts):
        return {
            "Python": partial(self.models[EMBEDDER].embed, texts),
            "OpenAI": partial(self.send, EMBEDDER, "/v1/embeddings", {"input": texts}),
            "Ollama": partial(self.send, EMBEDDER, "/api/embed", {"input": texts}),
            "bulk": partial(self.bulk, EMBEDDER, [{"embed": True, "prompt": text} for text in texts]),
        }

    def rerank(self, query, documents):
        row = {"query": query, "documents": documents}
        return {
            "Python": partial(self.models[RERANKER].rerank, query, documents),
            "OpenAI": partial(self.send, RERANKER, "/v1/rerank", row),
            "bulk": partial(self.bulk, RERANKER, [row]),
        }


def workloads(through, words):
    def passages(count, length):
        return [" ".join(words[n * length : (n + 1) * length]) for n in range(count)]

    def chat(texts):
        return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]

    def record(names):
        return {"type": "object", "properties": {name: {"type": "boolean"} for name in names}, "required": names}

    question = chat(["What is the capital of France?"])
    fields = [f"field_{n}" for n in range(200)]
    functions = [{"name": f"tool_{n}", "parameters": record(fields[:2])} for n in range(20)]
    return {
        "a short chat": through.chat([question]),
        "a message of 1,000 words": through.chat([chat(passages(1, 1000))]),
        "a chat of 101 messages": through.chat([chat(passages(101, 5))]),
        "32 chats at once": through.chat([chat([text]) for text in passages(32, 10)]),
        "a schema of one field": through.chat([question], record(fields[:1]) | {"additionalProperties": False}),
        "a schema with a choice of 200": through.chat([question], {"enum": fields}),
        "one tool": through.chat([question], functions=functions[:1]),
        "20 tools": through.chat([question], functions=functions),
        "embed one text": through.embed(passages(1, 10)),
        "embed 1,000 texts": through.embed(passages(1000, 12)),
        "rerank 2 texts": through.rerank("Who wrote it?", passages(2, 40)),
        "rerank 200 texts": through.rerank("Who wrote it?", passages(200, 40)),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--write", action="store_true")
    options = parser.parse_args()
    lines = [f"| work | {' | '.join(COLUMNS)} |", "|---|" + "--:|" * len(COLUMNS)]
    models = {name: npgpt.load(name, quant=quant, prefix_memory=0) for name, quant in QUANT.items()}
    tables = (f'[models."{name}"]\nmodel = "{name}"\nquant = "{quant}"\n' for name, quant in QUANT.items())
    with tempfile.TemporaryDirectory() as folder:
        (config := Path(folder, "serve.toml")).write_text("".join(tables))
        with serve(None, "--config", config, "--prefix-memory", 0) as server:
            through = Interfaces(models, server.port, Path(folder))
            for name, calls in workloads(through, read_text(options.text).split()).items():
                times = {key: min(timeit.repeat(call, number=1, repeat=options.repeats)) for key, call in calls.items()}
                cells = [f"{1000 * times[key]:,.0f}" if key in times else "" for key in COLUMNS]
                lines.append(f"| {name} | {' | '.join(cells)} |")
    print(*lines, sep="\n")
    if options.write:
        write_between_marks(DOCS / "performance.md", "interfaces", "\n".join(lines))


if __name__ == "__main__":
    main()
