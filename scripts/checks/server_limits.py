"""Checks that no request costs the server too much. This needs Linux, where /proc has the peak memory.

    python -m scripts.checks.server_limits largest [CASE...]
    python -m scripts.checks.server_limits growth [CASE...]

largest   sends each route the largest requests that it allows, each to a new server. One fails if it takes over 500 MB,
          or stalls /health for 1 s.
growth    sends each kind of input at a usual size, and at 10 and 100 times that. One fails if the server's CPU time
          grows faster than the size does.

The models have random weights, one small layer and a long context, so that what is measured is the server's own work.
"""

import argparse
import itertools
import json
import random
import re
import shutil
import string
import sys
import tempfile
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np
import psutil
from huggingface_hub import hf_hub_download
from safetensors.numpy import save_file

from npgpt.server import Settings
from tests.speech.checkpoint import write_coqui
from tests.support.server_process import HealthWatch, serve
from tests.support.tiny import copy_with_tools, edit_config, read_tensors

ALLOWED_BYTES = 500e6  # with the KV cache in it, which the promise leaves out
ALLOWED_SECONDS = 1
CONTEXT = 131_072
BODY = Settings.max_body - 1000
LONGEST_TOKEN = 35496  # of GPT-2's: 128 bytes, which are 384 in JSON
LONG_TOKEN = 300  # added to the tiny vocabulary
COMPLETIONS, CHAT, RESPONSES = "/v1/completions", "/v1/chat/completions", "/v1/responses"
HELLO = [{"role": "user", "content": "Hello"}]
MODELS = {"gpt2": (50260, 64), "narrow": (307, 64), "wide": (307, 8192)}  # the vocabulary, and the width
SCALES = (1, 10, 100)
SLACK = 1.3
LEAST_SECONDS = 0.3  # of CPU time for a measurement, which the system counts in hundredths

_rng = random.Random(0)  # no two requests are alike, so none finds its prompt in the cache


def make_model(folder, name):
    """The tiny XTTS; or the tiny Llama's first layer at other sizes, with a window so that a long sequence is quick."""
    if name == "speech":
        return write_coqui(folder)
    vocab, width = MODELS[name]
    copy_with_tools(folder)
    (folder / "added_tokens.json").write_text(json.dumps({"long" * 16: LONG_TOKEN}))
    if name == "gpt2":
        shutil.copy(hf_hub_download("openai-community/gpt2", "tokenizer.json"), folder)
        (folder / "tokenizer_config.json").write_text("{}")
        markers = {f"<|fim_{part}|>": token for token, part in enumerate(("prefix", "suffix", "middle"), 50257)}
        (folder / "added_tokens.json").write_text(json.dumps(markers))
    template = folder / "chat_template.jinja"
    template.write_text(template.read_text().replace("tools", "tools | tojson(indent=4)"))  # as Llama 3's
    rng, tensors = np.random.default_rng(0), {}
    for key, tensor in read_tensors(folder).items():
        shape = [vocab if size == 307 else size for size in tensor.shape]
        shape[0 if re.search("o_proj|down_proj", key) else -1] = width
        if not re.search(r"layers\.[1-9]", key):
            tensors[key] = rng.standard_normal(shape, np.float32) * 0.3
    save_file(tensors, folder / "model.safetensors")
    sizes = {"vocab_size": vocab, "hidden_size": width, "num_hidden_layers": 1, "max_position_embeddings": CONTEXT}
    return edit_config(folder, model_type="mistral", sliding_window=32, **sizes)


def largest_cases():
    """Each case's model, route and body, and the status that it should get."""
    rng = random.Random(0)
    ids = [rng.randrange(3, 300) for _ in range(CONTEXT)]
    names = ["".join(rng.choices(string.ascii_lowercase, k=8)) for _ in range(4500)]
    schema = {"type": "object", "properties": {name: {"type": "string"} for name in names}, "required": names}
    held = {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}
    nested = [json.loads('{"":' * 20 + "0" + "}" * 20)] * 9000  # just under a million characters
    deep = json.loads("[" * 55 + "0," * 490_000 + "0" + "]" * 55)
    call = {"function": {"name": "f", "arguments": '{"a":[' + ("[" * 20 + "]" * 20 + ",") * 24_000 + "0]}"}}
    one_token = {"messages": HELLO, "max_tokens": 1}
    tool = {"name": "f", "parameters": schema}
    unused_tool = {"tools": [{"type": "function", "name": "f", "parameters": {"a": nested}}], "tool_choice": "none"}
    many = {"prompt": ["a"] * 128, "max_tokens": 4}
    endless = {"n": 128, "ignore_eos": True}
    longest_texts = {"max_tokens": -1, "temperature": 0, "logit_bias": {LONG_TOKEN: 100}}
    slow_numbers = {"input": "777777777777777 " * 40, "speed": 0.25, "seed": 0}
    echo = {"echo": True, "max_tokens": 0}
    top = {"messages": HELLO, "logprobs": True, "top_logprobs": 20, "logit_bias": {LONGEST_TOKEN: 100}} | endless
    every_token = {"logit_bias": dict.fromkeys(range(50257), 1.5), "stop_token_ids": list(range(50257)) * 12}
    repeats = {"prompt": list(range(50257)), "no_repeat_ngram_size": 100, "repetition_penalty": 2}
    lexer_states = {"response_format": {"type": "regex", "regex": "[a-z ]*[aeiou][a-z ]{30}X{999}"}}
    blocks = [{"type": "text", "text": "a"}] * (BODY // 32)
    text = "".join(rng.choices(string.ascii_letters + string.digits + ",. ", k=BODY))
    return {
        "chat-logprobs": ("gpt2", CHAT, top, 200),
        "chat-logprobs-streamed": ("gpt2", CHAT, top | {"stream": True}, 200),
        "echo-logprobs": ("gpt2", COMPLETIONS, echo | {"prompt": ids[:95_000], "logprobs": 20}, 200),
        "echo-streamed": ("narrow", COMPLETIONS, echo | {"prompt": ids[:95_000], "logprobs": 20, "stream": True}, 200),
        "echo-128-times": ("narrow", COMPLETIONS, echo | {"prompt": ids[:15_625], "logprobs": 0, "n": 128}, 200),
        "two-million-tokens": ("narrow", COMPLETIONS, endless | {"max_tokens": 15_625, "logprobs": 0}, 200),
        "every-position": ("narrow", COMPLETIONS, endless | longest_texts, 200),
        "echo-text": ("gpt2", COMPLETIONS, echo | {"prompt": [LONGEST_TOKEN] * 30_000, "n": 128}, 200),
        "schema": ("gpt2", COMPLETIONS, many | held, 200),
        "lexer-states": ("gpt2", COMPLETIONS, lexer_states | {"n": 64, "max_tokens": 30}, 200),
        "tools": (
            "gpt2",
            CHAT,
            one_token | {"tools": [{"function": tool}], "n": 128, "truncate_prompt_tokens": 99},
            200,
        ),
        "every-token": ("gpt2", COMPLETIONS, many | every_token | {"seed": 1}, 200),
        "repeats": ("gpt2", COMPLETIONS, endless | repeats, 200),
        "wrong-types": ("gpt2", COMPLETIONS, {"stop_token_ids": [""] * (BODY // 3)}, 400),
        "wrong-tools": ("gpt2", CHAT, {"messages": HELLO, "tools": [0] * (BODY // 2)}, 400),
        "arrays": ("gpt2", COMPLETIONS, {"metadata": [[]] * (BODY // 3)}, 413),
        "nested-options": ("gpt2", CHAT, one_token | {"chat_template_kwargs": {"a": nested}, "metadata": nested}, 200),
        "nested-tools": ("gpt2", RESPONSES, unused_tool | {"input": "a", "max_output_tokens": 1, "stream": True}, 200),
        "deep-tools": ("gpt2", CHAT, one_token | {"tools": [{"function": {"name": "f", "examples": deep}}]}, 400),
        "nested-call": ("gpt2", "/tokenize", {"messages": [{"role": "assistant", "tool_calls": [call]}]}, 200),
        "messages": ("gpt2", RESPONSES, {"input": HELLO * 10_000, "max_output_tokens": 1}, 200),
        "embeddings": ("wide", "/v1/embeddings", {"input": ["a"] * 2048}, 200),
        "ollama-logprobs": (
            "gpt2",
            "/api/chat",
            {
                "messages": HELLO,
                "logprobs": True,
                "top_logprobs": 20,
                "ignore_eos": True,
                "options": {"num_predict": 20_000},
            },
            200,
        ),
        "ollama-embeddings": ("wide", "/api/embed", {"input": ["a"] * 2048}, 200),
        "anthropic-blocks": (
            "gpt2",
            "/v1/messages/count_tokens",
            {"messages": [{"role": "user", "content": blocks}]},
            200,
        ),
        "speech": ("speech", "/v1/audio/speech", slow_numbers | {"response_format": "wav"}, 200),
        "tokenize": ("gpt2", "/tokenize", {"prompt": text}, 200),
        "detokenize": ("gpt2", "/detokenize", {"tokens": [LONGEST_TOKEN] * (BODY // 6)}, 200),
        "infill": ("gpt2", "/infill", {"input_prefix": text, "max_tokens": 1}, 200),
        "editor": ("gpt2", "/v1/engines/any/completions", {"prompt": [text[: BODY // 129]] * 128}, 200),
    }


def measure(folder, route, body, expected):
    """Send one request to a new server. Returns a line of figures, and whether they are within the bounds."""
    content = json.dumps(body, separators=(",", ":"))
    with serve(folder, "--kv-memory", "64MB", "--threads", 1, "--pooling", "mean") as server:
        resting = server.memory("VmRSS")
        with HealthWatch(server) as health, closing(server.connect(timeout=3600)) as connection:
            connection.request("POST", route, content)
            response, size, last = connection.getresponse(), 0, b""
            while piece := response.read(2**20):
                size += len(piece)
                last = (last + piece)[-400:]
        growth = server.memory("VmHWM") - resting
        seconds = sum(psutil.Process(server.process.pid).cpu_times()[:2])
    line = f"{growth / 1e6:6.0f} MB  /health {health.slowest:5.2f} s  reply {size / 1e6:7.1f} MB  CPU {seconds:4.0f} s"
    if response.status != expected or (expected == 200 and b'{"error"' in last):
        return f"{line}  got {response.status}: {last}", False
    return line, growth <= ALLOWED_BYTES and health.slowest <= ALLOWED_SECONDS


def check_largest(work, chosen):
    known = largest_cases()
    folders = {name: make_model(work / name, name) for name in (*MODELS, "speech")}
    for name in chosen or known:
        model, *request = known[name]
        yield name, *measure(folders[model], *request)


def words(count):
    return ["".join(_rng.choices(string.ascii_lowercase, k=8)) for _ in range(count)]


def text(characters):
    return " ".join(words(characters // 9))


def schema(properties):
    names = words(properties)
    return {"type": "object", "properties": {name: {"type": "string"} for name in names}, "required": names}


def tools(count):
    return [{"function": {"name": name, "parameters": schema(2)}} for name in words(count)]


def calls(count):
    pairs = (
        (
            {"type": "function_call", "call_id": name, "name": "f", "arguments": json.dumps({"a": name})},
            {"type": "function_call_output", "call_id": name, "output": name},
        )
        for name in words(count)
    )
    return [*HELLO, *itertools.chain(*pairs)]


def held(kind, **pattern):
    return {"response_format": {"type": kind, **pattern}}


def files(count):
    return [{"filename": name, "text": text(200)} for name in words(count)]


# The usual size, the route, and the body for a size.
GROWTH_CASES = {
    "tools": (3, CHAT, lambda n: {"messages": HELLO, "tools": tools(n), "tool_choice": "required"}),
    "properties of a schema": (40, COMPLETIONS, lambda n: held("json_object", schema=schema(n))),
    "values of an enum": (100, COMPLETIONS, lambda n: held("json_object", schema={"enum": words(n)})),
    "words in a regex": (100, COMPLETIONS, lambda n: held("regex", regex="|".join(words(n)))),
    "messages": (20, CHAT, lambda n: {"messages": [{"role": "user", "content": word} for word in words(n)]}),
    "template options": (500, CHAT, lambda n: {"messages": HELLO, "chat_template_kwargs": {"a": words(n)}}),
    "calls in /v1/responses": (5, RESPONSES, lambda n: {"input": calls(n)}),
    "tokens from /v1/responses": (30, RESPONSES, lambda n: {"input": "a", "max_tokens": n, "stream": True}),
    "tokens without repeats": (30, COMPLETIONS, lambda n: {"max_tokens": n, "no_repeat_ngram_size": 3}),
    "stop_token_ids": (300, COMPLETIONS, lambda n: {"stop_token_ids": list(range(n)), "min_tokens": 4}),
    "tokens from /v1/messages": (30, "/v1/messages", lambda n: {"messages": HELLO, "max_tokens": n, "stream": True}),
    "texts to embed": (20, "/v1/embeddings", lambda n: {"input": words(n)}),
    "characters to embed": (1000, "/v1/embeddings", lambda n: {"input": text(n)}),
    "characters to /tokenize": (30_000, "/tokenize", lambda n: {"prompt": text(n)}),
    "ids to /detokenize": (5000, "/detokenize", lambda n: {"tokens": _rng.choices(range(50_000), k=n)}),
    "characters to /infill": (1000, "/infill", lambda n: {"input_prefix": text(n), "input_suffix": text(n // 4)}),
    "files to /infill": (5, "/infill", lambda n: {"input_extra": files(n)}),
    "characters from an editor": (1000, "/v1/engines/any/completions", lambda n: {"prompt": text(n)}),
}


def cost(server, route, make_body):
    """The CPU seconds that one request takes."""
    process = psutil.Process(server.process.pid)
    short = {} if "tokenize" in route or "embeddings" in route else {"max_tokens": 4, "ignore_eos": True}
    start, seconds, count = sum(process.cpu_times()[:2]), 0, 0
    while seconds < LEAST_SECONDS:
        with closing(server.connect()) as connection:
            connection.request("POST", route, json.dumps(short | make_body()))
            response = connection.getresponse()
            content = response.read()
        if response.status != 200 or b'{"error"' in content:
            sys.exit(f"{route} got {response.status}: {content[-300:]}")
        seconds, count = sum(process.cpu_times()[:2]) - start, count + 1
    return seconds / count


def check_growth(work, chosen):
    with serve(make_model(work / "model", "gpt2"), "--pooling", "mean", "--threads", 1) as server:
        for name in chosen or GROWTH_CASES:
            size, route, body = GROWTH_CASES[name]
            _warm_up, *costs = (cost(server, route, partial(body, size * scale)) for scale in (1, *SCALES))
            ratios = [each / costs[0] for each in costs]
            line = f"{size:6} in {costs[0] * 1000:6.1f} ms" + "".join(f"  x{ratio:5.1f}" for ratio in ratios[1:])
            yield name, line, all(ratio <= SLACK * scale for ratio, scale in zip(ratios, SCALES, strict=True))


def main():
    checks = {"largest": check_largest, "growth": check_growth}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("check", choices=checks)
    parser.add_argument("cases", nargs="*", metavar="CASE", help="by default, all")
    options, failed = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as work:
        for name, line, passed in checks[options.check](Path(work), options.cases):
            print(f"{name:26}{line}", flush=True)
            if not passed:
                failed.append(name)
    if failed:
        sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
