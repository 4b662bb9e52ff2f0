"""The server's throughput against the engine's own, in each dialect; its prefix cache; its latency beside llama.cpp's
server; and the longest pause in a stream while another model loads, and reads a long prompt.

    python -m scripts.benchmarks.server [-m MODEL] [--other MODEL] [--quant int4] [--llama-server PATH --gguf FILE]

`python -m scripts.benchmarks.models MODEL Q4_0` makes the GGUF file.
The clients share the machine with the server, so they are bare sockets that count events and parse nothing.
"""

import argparse
import asyncio
import json
import random
import re
import socket
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path

import numpy as np

import npgpt
from npgpt.system.host import default_threads
from tests.support.server_process import running, serve, wait_until

CLIENTS, PROMPT, SUFFIX = 16, 32, 8
SAMPLING = {"temperature": 0, "ignore_eos": True}

ROUTES = {"openai": "/v1/chat/completions", "anthropic": "/v1/messages", "ollama": "/api/chat"}
LETTERS = "abcdefghijklmnopqrstuvwxyz"


class Client(asyncio.Protocol):
    """One streamed completion, or a chat in a dialect. Records when each of its events arrived."""

    def __init__(self, prompt, tokens, dialect=None):
        body = SAMPLING | {"stream": True} | {"messages" if dialect else "prompt": prompt}
        if dialect == "ollama":
            body["options"] = {"num_predict": tokens, "temperature": body.pop("temperature")}
        else:
            body |= {"max_tokens": tokens} | (
                {} if dialect == "anthropic" else {"stream_options": {"include_usage": True}}
            )
        content, path = json.dumps(body).encode(), ROUTES.get(dialect, "/v1/completions")
        head = f"POST {path} HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Type: application/json\r\nConnection: close"
        self._request = f"{head}\r\nContent-Length: {len(content)}\r\n\r\n".encode() + content
        self._tokens, self._received = tokens, []
        self.done = asyncio.get_running_loop().create_future()

    def connection_made(self, transport):
        self._start = time.perf_counter()
        transport.write(self._request)

    def data_received(self, data):
        self._received.append((time.perf_counter() - self._start, data))

    def connection_lost(self, _):
        self.done.set_result(None)

    def times(self):
        reply = b"".join(data for _, data in self._received)
        if not re.search(rb'"(completion_tokens|output_tokens|eval_count)": ?%d\b' % self._tokens, reply):
            raise RuntimeError(f"the reply doesn't have {self._tokens} tokens: {reply[-500:]}")
        return [moment for moment, data in self._received for _ in range(data.count(b'"text":'))]

    def cached_tokens(self):
        found = re.search(rb'"cached_tokens": ?(\d+)', b"".join(data for _, data in self._received))
        return found and int(found[1])


def stream_all(port, prompts, tokens, dialect=None):
    """The seconds that all of them took together, each one's event times, and its cached tokens."""

    async def main():
        clients = [Client(prompt, tokens, dialect) for prompt in prompts]
        start = time.perf_counter()
        for client in clients:
            await asyncio.get_running_loop().create_connection(lambda client=client: client, "127.0.0.1", port)
        await asyncio.gather(*(client.done for client in clients))
        seconds = time.perf_counter() - start
        return seconds, [client.times() for client in clients], [client.cached_tokens() for client in clients]

    return asyncio.run(main())


class Workload:
    """Prompts are random ids, and new each time, so no cache helps unless that is what is measured."""

    def __init__(self, info, tokens):
        self._rng, self._vocab = random.Random(tokens), min(info.vocab, 30_000)
        self.tokens, self.prefix = tokens, min(900, info.context_length - 2 * SUFFIX)

    def ids(self, count):
        return self._rng.choices(range(256, self._vocab), k=count)

    def engine_round(self, model):
        prompts, start = [self.ids(PROMPT) for _ in range(CLIENTS)], time.perf_counter()
        outputs = model.generate_batch(prompts, max_tokens=self.tokens, **SAMPLING)
        return sum(len(output.tokens) for output in outputs) / (time.perf_counter() - start)

    def server_round(self, port):
        seconds, times, _ = stream_all(port, [self.ids(PROMPT) for _ in range(CLIENTS)], self.tokens)
        return CLIENTS * self.tokens / seconds, times

    def chats(self):
        return [[{"role": "user", "content": " ".join(self._rng.choices(LETTERS, k=PROMPT))}] for _ in range(CLIENTS)]

    def dialect_round(self, model, port, dialect):
        """A dialect's share of the engine's own throughput, on chats."""
        start = time.perf_counter()
        model.chat_batch(self.chats(), max_tokens=self.tokens, **SAMPLING)
        return (time.perf_counter() - start) / stream_all(port, self.chats(), self.tokens, dialect)[0]

    def prefix_round(self, port):
        """The time to the first token after a new prefix, then after the same prefix with another ending."""
        prefix = self.ids(self.prefix)
        return [stream_all(port, [prefix + self.ids(SUFFIX)], 1)[1][0][0] for _ in range(2)]


def longest_pause(server, path, body):
    """The seconds that a request takes, and the longest wait for a token in the first model's streams meanwhile."""

    def send():
        with closing(server.connect(900)) as connection:
            connection.request("POST", path, json.dumps(body))
            if (response := connection.getresponse()).status != 200:
                raise RuntimeError(response.read())

    streamed = SAMPLING | {"prompt": "Once", "max_tokens": 150, "stream": True, "logprobs": 0}  # each token is an event
    times = [time.perf_counter()]
    with ThreadPoolExecutor(1) as thread:
        other = thread.submit(send)
        while not other.done():
            with closing(server.connect()) as connection:
                connection.request("POST", "/v1/completions", json.dumps(streamed))
                with connection.getresponse() as lines:
                    for line in lines:
                        times += [time.perf_counter()] if line.startswith(b"data:") else []
                        if other.done():
                            break
        other.result()
    return round(times[-1] - times[0], 2), round(float(np.diff(times).max()), 3)


def pauses(args, flags, work):
    with serve(args.model, "-m", args.other, *flags) as server:
        load = longest_pause(server, "/api/generate", {"model": args.other})
        body = {"model": args.other, "prompt": work.ids(args.long_prompt), "max_tokens": 1, "truncate": True}
        prompt = longest_pause(server, "/v1/completions", body)
    names = ("other_load_s", "longest_pause_beside_load_s", "other_prompt_s", "longest_pause_beside_prompt_s")
    return dict(zip(names, (*load, *prompt), strict=True))


def summary(server_rounds, prefix_rounds):
    streams = [times for _, batch in server_rounds for times in batch]
    samples = {
        "first_token_ms": [times[0] for times in streams],
        "per_token_ms": [np.diff(times).mean() for times in streams],
        "between_arrivals_ms": np.concatenate([np.diff(np.unique(times)) for times in streams]),
        "request_ms": [times[-1] for times in streams],
    }
    cold, cached = np.median(prefix_rounds, axis=0).tolist()
    return {
        "tokens_per_s": round(statistics.median(rate for rate, _ in server_rounds), 1),
        **{
            f"{name}_p{rank}": round(1e3 * float(np.percentile(values, rank)), 1)
            for name, values in samples.items()
            for rank in (50, 90, 99)
        },
        "new_prefix_first_token_ms": round(1e3 * cold, 1),
        "cached_prefix_first_token_ms": round(1e3 * cached, 1),
        "prefix_speedup": round(cold / cached, 1),
    }


@contextmanager
def plain_template():
    """A chat template that any model can take, and that adds no tokens."""
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "chat.jinja")).write_text("{{ messages[0].content }}")
        yield path


@contextmanager
def llama_server(args, slots=CLIENTS, context=1024, *flags):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [args.llama_server, "-m", args.gguf, "--offline"]
    command += ["--host", "127.0.0.1", "--port", port, "--threads", args.threads, "--threads-http", CLIENTS + 2]
    command += ["--parallel", slots, "--ctx-size", slots * context, *flags, *args.llama_flags.split()]
    with running(command) as (process, log):

        def ready():
            if process.poll() is not None:
                raise RuntimeError(f"llama.cpp's server exited:\n{log.read_text()[-2000:]}")
            with suppress(OSError), closing(HTTPConnection("127.0.0.1", port, timeout=10)) as connection:
                connection.request("GET", "/health")
                return connection.getresponse().status == 200

        wait_until(ready, "llama.cpp's server to start")
        yield port


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("-m", "--model", default="openai-community/gpt2")
    parser.add_argument("--other", default="HuggingFaceTB/SmolLM2-360M-Instruct", help="the second model")
    parser.add_argument("--long-prompt", type=int, default=2000, help="the tokens that it reads")
    parser.add_argument("--quant", choices=("int8", "int4"))
    parser.add_argument("--backend", default="native")
    parser.add_argument("--threads", type=int, default=default_threads())
    parser.add_argument("--tokens", type=int, default=96, help="that each client asks for")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--llama-server", metavar="PATH")
    parser.add_argument("--gguf", metavar="FILE")
    parser.add_argument("--llama-flags", default="", help='more of its flags, as in --llama-flags="-fa off"')
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    if (args.llama_server is None) != (args.gguf is None):
        parser.error("--llama-server and --gguf go together")

    flags = ["--backend", args.backend, "--threads", args.threads, *(["--quant", args.quant] if args.quant else [])]
    keywords = {"quant": args.quant, "threads": args.threads, "backend": args.backend}
    with plain_template() as template, npgpt.load(args.model, chat_template=template, **keywords) as model:
        work, warm_up = Workload(model.info, args.tokens), Workload(model.info, 3)
        with serve(args.model, "--chat-template", template, *flags) as server:
            warm_up.engine_round(model)
            warm_up.server_round(server.port)
            # In turns, so that a change in the machine's speed falls on both.
            rounds = [(work.engine_round(model), work.server_round(server.port)) for _ in range(args.rounds)]
            prefixes = [work.prefix_round(server.port) for _ in range(args.rounds)]
            shares = {name: [work.dialect_round(model, server.port, name) for _ in rounds] for name in ROUTES}
        results = {"npgpt": summary([served for _, served in rounds], prefixes)}
        results["npgpt"]["engine_tokens_per_s"] = round(statistics.median(alone for alone, _ in rounds), 1)
        results["npgpt"]["share_of_engine"] = round(statistics.median(served[0] / alone for alone, served in rounds), 3)
    results["npgpt"] |= {f"{name}_share_of_engine": round(statistics.median(shares[name]), 3) for name in ROUTES}
    results["npgpt"] |= pauses(args, flags, work)

    if args.llama_server:
        with llama_server(args) as port:
            warm_up.server_round(port)
            served = [work.server_round(port) for _ in range(args.rounds)]
            results["llama.cpp"] = summary(served, [work.prefix_round(port) for _ in range(args.rounds)])

    if args.json:
        print(json.dumps(results))
        return
    print(
        f"{CLIENTS} clients, {PROMPT} + {work.tokens} tokens each; a prefix of {work.prefix}; {args.threads} threads\n"
    )
    print("| |", " | ".join(results), "|\n|---|" + "---:|" * len(results))
    for name in results["npgpt"]:
        print(f"| {name} |", " | ".join(str(result.get(name, "")) for result in results.values()), "|")


if __name__ == "__main__":
    main()
