"""Sends a server thousands of mixed requests from 16 clients, and then sends a second server each of them alone.

    python -m scripts.checks.soak_server [--requests 20000] [flags of `npgpt serve`]
    python -m scripts.checks.soak_server --room-for-two --requests 2000

The first has two tiny chat models, one with two adapters and itself as its draft model; an embedder and a reranker;
three dialects, three keys and the disk cache. The second has three chat models of random weights, and memory for two.
It fails if a reply differs, memory grows or passes its budget, a cache page is still held, or /health takes over a
second. The second server doesn't speculate. It reads memory from /proc, so it needs Linux.
"""

import argparse
import hashlib
import json
import os
import random
import re
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from itertools import accumulate
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from npgpt.binding.names import expected_shapes
from npgpt.binding.spec import open_spec
from npgpt.loading.options import LoadOptions
from npgpt.server.served import Served
from tests.support.encoders import ENCODERS, embedder
from tests.support.server_process import HealthWatch, serve
from tests.support.tiny import TINY, copy_with_tools, edit_config

ALLOWED_GROWTH = 4e6  # bytes, from the second round's end to the last's
ALLOWED_SECONDS = 1
WORDS = ("the", "river", "crossed", "日本", "🙂", "seven", "old", "bridges", "and", "12")
COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
UNANSWERED = ("leaves", "never reads")
# Its reply, of 8 MB, is more than the system's buffers hold, so the server has to drop its client.
UNREAD = {"prompt": [5] * 120, "n": 128, "echo": True, "logprobs": 20, "max_tokens": 0}
# Each of glibc's arenas keeps the most that its threads ever held, which looks like a leak for some rounds.
ONE_ARENA = {"MALLOC_ARENA_MAX": "1"}
VARYING = re.compile(
    rb'[0-9a-f]{32}|"(created|created_at|cached_tokens|max_model_len|\w+_duration|\w*input_tokens)": ?(\d+|"[^"]*")'
    rb'|: keep-alive\n\n|event: ping\n.*\n\n|\{"model".*"(content|response)":""\}?,"done":false\}\n'  # signs of life
)
KEYS = ("one", "two", "three")
PROCESS_BYTES = 200_000_000  # beside the models, at most
TASK_MODELS = {"embeddings": "embedder", "ollama embed": "embedder", "rerank": "reranker"}


def make_request(number, models, longest):
    """The kind, route and body of the request with this number. Most replies have up to `longest` tokens."""
    rng = random.Random(number)
    text = "A shared opening. " * rng.choice((0, 4)) + " ".join(rng.choices(WORDS, k=rng.randint(1, 10)))
    sampling = {"max_tokens": rng.randint(1, longest), "temperature": rng.choice((0, 1)), "seed": number}
    sampling["stream"] = rng.random() < 0.5
    prompt, chat = sampling | {"prompt": text}, sampling | {"messages": [{"role": "user", "content": text}]}
    schema = {"type": "object", "properties": {"n": {"enum": [number, text[-3:]]}}, "required": ["n"]}
    tools = {"tools": [{"function": {"name": "add", "parameters": schema}}], "max_tokens": 80}
    endless = prompt | {"max_tokens": 100, "ignore_eos": True}
    ollama = {"stream": sampling["stream"], "options": {"num_predict": sampling["max_tokens"], "seed": number}}
    anthropic_tool = {"tools": [{"name": "add", "input_schema": schema}], "tool_choice": {"type": "any"}}
    kinds = {
        "plain": (COMPLETIONS, prompt),
        "choices": (COMPLETIONS, prompt | {"n": 3, "stop": ["e", "th"], "repetition_penalty": 1.2}),
        "echo": (COMPLETIONS, prompt | {"echo": True, "logprobs": 2}),
        "regex": (COMPLETIONS, prompt | {"response_format": {"type": "regex", "regex": f"[a-z]{{1,{number + 1}}}"}}),
        "schema": (COMPLETIONS, prompt | {"n": 2, "response_format": {"type": "json_object", "schema": schema}}),
        "chat": (CHAT, chat | {"logprobs": True}),
        "tools": (CHAT, chat | tools | {"tool_choice": "required", "parallel_tool_calls": False}),
        "responses": ("/v1/responses", sampling | {"input": text, "reasoning": {"effort": "high"}}),
        "editor": ("/v1/engines/any/completions", prompt),
        "embeddings": ("/v1/embeddings", {"input": [text, text[:5]], "truncate": True}),
        "anthropic": ("/v1/messages", chat),
        "anthropic tools": ("/v1/messages", chat | anthropic_tool | {"max_tokens": 80}),
        "ollama": ("/api/chat", ollama | {"messages": chat["messages"], "think": "high"}),
        "ollama schema": ("/api/generate", ollama | {"prompt": text, "format": schema}),
        "ollama embed": ("/api/embed", {"input": text, "dimensions": 8}),
        "rerank": ("/v1/rerank", {"query": text[:9], "documents": [text, "", text[3:]]}),
        "tokenize": ("/tokenize", {"prompt": text}),
        "refused": (COMPLETIONS, prompt | {"prompt": [10**9]}),
        "leaves": (COMPLETIONS, endless),
        "never reads": (COMPLETIONS, prompt),
    }
    kind = rng.choice([kind for kind in kinds if kind != "rerank" or "reranker" in models])
    route, body = kinds[kind]
    model = rng.choice([name for name in models if name not in TASK_MODELS.values()])
    return kind, route, body | {"model": TASK_MODELS[kind] if TASK_MODELS.get(kind) in models else model}


def key_header(number):
    return {"Authorization": f"Bearer {KEYS[number % len(KEYS)]}"}


def ask(server, number, request):
    """Send a request. Returns a digest of its reply, without ids and times, if its client waits for one."""
    kind, route, body = request
    with closing(server.connect()) as connection:
        connection.request("POST", route, json.dumps(body), key_header(number))
        if kind == "leaves":
            if body["stream"]:
                with connection.getresponse() as response:
                    response.readline()
            return None
        response = connection.getresponse()
        content = response.read()
    if response.status != (400 if kind == "refused" else 200) or (kind != "refused" and b'{"error"' in content):
        sys.exit(f"request {number} ({kind}) got {response.status}: {content[-300:]}")
    events = VARYING.sub(b"", content).split(b"\n\n")
    events.sort(key=lambda event: re.findall(rb'"choices":\[\{"index":(\d+)', event))  # choices may interleave
    return hashlib.sha256(b"".join(events)).digest()


def run_round(server, requests, numbers, stream_unread):
    """Send these requests together, beside one whose client must be dropped. Returns each one's digest."""
    with ExitStack() as silent, ThreadPoolExecutor(16) as clients:

        def never_read(route, body, number=0):
            silent.enter_context(closing(server.send_and_never_read(route, body, key_header(number))))

        def send(number):
            kind, route, body = request = requests[number]
            return never_read(route, body, number) if kind == "never reads" else ask(server, number, request)

        if stream_unread is not None:
            never_read(COMPLETIONS, UNREAD | {"stream": stream_unread})
        digests = dict(zip(numbers, clients.map(send, numbers), strict=True))
        server.wait_until_idle(
            key_header(0)
        )  # with the silent clients still there; raises if a place or a page has leaked
    return digests


def soak(server, requests, rounds, budget):
    """Returns each request's digest, and what went wrong. With a `budget` for its memory, models come and go."""
    digests, resident = {}, []
    with HealthWatch(server) as health:
        for turn in range(rounds):
            digests |= run_round(
                server, requests, range(turn, len(requests), rounds), None if budget else turn % 2 == 0
            )
            metrics = Counter(server.metrics(key_header(0)))
            resident.append(server.memory("RssAnon"))  # mapped files' pages come and go, and would hide a leak
            used, cached, pages = (int(metrics[f"npgpt_kv_pages{name}"]) for name in ("_used", "_cached", ""))
            line = f"{len(digests):6} requests  {resident[-1] / 1e6:6.1f} MB  /health {health.slowest:.2f} s"
            print(f"{line}  pages: {used} in use, {cached} cached, of {pages}", flush=True)
    log = server.log()
    faults = {f"/health took more than {ALLOWED_SECONDS} s": health.slowest > ALLOWED_SECONDS, log: "Traceback" in log}
    if budget:
        peak = server.memory("VmHWM")
        most = max(accumulate(-1 if gone else 1 for gone in re.findall("info: (un)?loaded", log)))
        print(
            f"{log.count('info: loaded')} loads; at most {most} models, and {peak / 1e6:.0f} of {budget / 1e6:.0f} MB"
        )
        faults |= {"memory passed its budget": peak > budget, f"{most} models were loaded at once": most != 2}
    else:
        growth, dropped = resident[-1] - resident[1], log.count("dropped a client")
        drafted, accepted, disk = (
            int(metrics[f"npgpt_{name}_tokens_total"]) for name in ("drafted", "accepted", "disk")
        )
        print(f"memory grew by {growth / 1e6:.1f} MB after the second round; {dropped} clients were dropped")
        print(f"{accepted} of {drafted} drafted tokens were right; {disk} tokens came from disk", flush=True)
        faults |= {
            f"memory grew by more than {ALLOWED_GROWTH / 1e6:g} MB": growth > ALLOWED_GROWTH,
            f"{rounds} clients should have been dropped": dropped != rounds,
            "nothing was drafted": not drafted,
            "nothing came from disk": not disk,
        }
    return digests, [fault for fault, happened in faults.items() if happened]


def random_model(folder, seed, layers, width=64):
    """A chat model with the tiny Llama's tokenizer. At a width of 1024, a layer has 50 MB."""
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "head_dim": width // 4, "num_hidden_layers": layers}
    edit_config(copy_with_tools(folder), **sizes)
    rng, shapes = np.random.default_rng(seed), expected_shapes(open_spec(folder).architecture)
    tensors = {
        name: (rng.random(shape, np.float32) - 0.5) * (6 / width**0.5) + (len(shape) == 1)
        for name, shape in shapes.items()
    }
    save_file(tensors, folder / "model.safetensors")
    return folder


def tiny_mix(work):
    """Returns the models' names, the flags that serve them, and those that only the first server has."""
    first, adapters = copy_with_tools(work / "first"), TINY.parent / "adapters"
    (work / "reranker").symlink_to(ENCODERS / "bert")
    others = (random_model(work / "second", 0, 2), embedder(work / "embedder"), work / "reranker")
    flags = [f"--model={each}" for each in (first, *others)] + [
        f"--lora={name}={adapters / name}" for name in ("lora", "patterns")
    ]
    own = ["--draft", first, "--prefix-dir", work / "prefixes", "--prefix-memory", "100kB"]
    return ["first", "lora", "patterns", *(each.name for each in others)], flags, own


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--requests", type=int, default=20_000)
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--room-for-two", action="store_true")
    parser.add_argument("--layers", type=int, default=2, help="of each of those three models, at 50 MB a layer")
    parser.add_argument("--kv-memory", help="[default: so small that the cache fills at once, and is recycled]")
    args, flags = parser.parse_known_args()

    with tempfile.TemporaryDirectory() as work:
        kv_memory, own = args.kv_memory or ("20MB" if args.room_for_two else "4MB"), []
        budget = limit = None
        environment = {**ONE_ARENA, **os.environ, "NPGPT_API_KEY": "\n".join(KEYS)}
        if args.room_for_two:
            names = ["a", "b", "c"]
            folders = [random_model(Path(work, name), seed, args.layers, 1024) for seed, name in enumerate(names)]
            sample = Served(("a",), LoadOptions(folders[0], kv_memory=kv_memory))
            sample.describe(None)
            budget = 2 * sample.memory + PROCESS_BYTES
            limit = min(budget, 2.75 * sample.card.weight_bytes + PROCESS_BYTES)  # a small third model must not fit
            served = [*(f"--model={each}" for each in folders), "--pooling=mean"]
        else:
            names, served, own = tiny_mix(Path(work))
        requests = [make_request(number, names, 8 if budget else 24) for number in range(args.requests)]
        print(dict(Counter(kind for kind, _, _ in requests)))
        flags += [*served, "--kv-memory", kv_memory, "--max-queue", 1024]
        with serve(None, *flags, *own, env=environment | ({"NPGPT_MEMORY": str(budget)} if budget else {})) as server:
            digests, faults = soak(server, requests, args.rounds, limit)
        answered = [number for number, request in enumerate(requests) if request[0] not in UNANSWERED]
        with serve(None, *flags, "--no-speculate", env=environment) as server:
            different = [number for number in answered if ask(server, number, requests[number]) != digests[number]]
    print(f"{len(answered) - len(different)} of {len(answered)} replies equal their lone runs")
    if different:
        faults.append(f"replies differ, first those to {[(number, requests[number][0]) for number in different[:10]]}")
    if faults:
        sys.exit("\n".join(faults))


if __name__ == "__main__":
    main()
