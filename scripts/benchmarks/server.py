"""The server's throughput against the engine's own, its prefix cache, and its latency beside llama.cpp's server.

    python -m scripts.benchmarks.server [-m MODEL] [--quant int4] [--llama-server PATH --gguf FILE] [--json]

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
import time
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection

import numpy as np

import npgpt
from npgpt.system.host import default_threads
from tests.support.server_process import running, serve, wait_until

CLIENTS, PROMPT, SUFFIX = 16, 32, 8
SAMPLING = {"temperature": 0, "ignore_eos": True}


class Client(asyncio.Protocol):
    """One streamed completion. Records when each of its events arrived."""

    def __init__(self, body):
        content = json.dumps(body | SAMPLING | {"stream": True, "stream_options": {"include_usage": True}}).encode()
        head = "POST /v1/completions HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Type: application/json\r\nConnection: close"
        self._request = f"{head}\r\nContent-Length: {len(content)}\r\n\r\n".encode() + content
        self._tokens, self._received = body["max_tokens"], []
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
        if b'"completion_tokens":%d,' % self._tokens not in reply.replace(b": ", b":"):
            raise RuntimeError(f"the reply doesn't have {self._tokens} tokens: {reply[-500:]}")
        return [moment for moment, data in self._received for _ in range(data.count(b'"text":'))]

    def cached_tokens(self):
        return int(re.search(rb'"cached_tokens": ?(\d+)', b"".join(data for _, data in self._received))[1])


def stream_all(port, prompts, tokens):
    """The seconds that all of them took together, each one's event times, and its cached tokens."""

    async def main():
        clients = [Client({"prompt": prompt, "max_tokens": tokens}) for prompt in prompts]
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

    def prefix_round(self, port):
        """The time to the first token after a new prefix, then after the same prefix with another ending."""
        prefix = self.ids(self.prefix)
        return [stream_all(port, [prefix + self.ids(SUFFIX)], 1)[1][0][0] for _ in range(2)]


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
    with npgpt.load(args.model, quant=args.quant, threads=args.threads, backend=args.backend) as model:
        work, warm_up = Workload(model.info, args.tokens), Workload(model.info, 3)
        with serve(args.model, *flags) as server:
            warm_up.engine_round(model)
            warm_up.server_round(server.port)
            # In turns, so that a change in the machine's speed falls on both.
            rounds = [(work.engine_round(model), work.server_round(server.port)) for _ in range(args.rounds)]
            prefixes = [work.prefix_round(server.port) for _ in range(args.rounds)]
        results = {"npgpt": summary([served for _, served in rounds], prefixes)}
        results["npgpt"]["engine_tokens_per_s"] = round(statistics.median(alone for alone, _ in rounds), 1)
        results["npgpt"]["share_of_engine"] = round(statistics.median(served[0] / alone for alone, served in rounds), 3)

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
