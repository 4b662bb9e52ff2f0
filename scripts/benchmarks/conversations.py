"""How long a client waits for its prompt to be read, through npgpt's server and llama.cpp's.

    python -m scripts.benchmarks.conversations [WORKLOAD...] [--rounds N] [--llama-server PATH --gguf FILE]
    python -m scripts.benchmarks.conversations memory -m models/tiny/llama --scale 0.05 --flags="--kv-memory 32MB"

The servers take turns, and each is started anew for each round. npgpt has its defaults, and llama.cpp the slots that
suit the workload. Prompts are the ids of random words. A figure is the median of the rounds, with their range.
"""

import argparse
import json
import random
import re
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from http.client import HTTPConnection
from statistics import mean, median

import psutil

from npgpt.loading.load import open_text_model
from npgpt.loading.options import LoadOptions
from npgpt.system.host import default_threads
from npgpt.text.tokenizer import load_tokenizer
from scripts.benchmarks.server import SAMPLING, llama_server, stream_all
from tests.support.server_process import serve


def post(port, path, body):
    with closing(HTTPConnection("127.0.0.1", port, timeout=3600)) as connection:
        connection.request("POST", path, json.dumps(body), {"Content-Type": "application/json"})
        reply = connection.getresponse()
        if reply.status != 200:
            raise RuntimeError(reply.read().decode())
        return json.load(reply)


def first_token(port, prompt):
    """The seconds to a prompt's first token, and the share of it that was cached."""
    start = time.perf_counter()
    usage = post(port, "/v1/completions", {"prompt": prompt, "max_tokens": 1, **SAMPLING})["usage"]
    return time.perf_counter() - start, usage["prompt_tokens_details"]["cached_tokens"] / len(prompt)


class Npgpt:
    name = "npgpt"

    def __init__(self, args):
        self.args = args

    @contextmanager
    def start(self, slots, context, folder=None):
        args = self.args
        flags = ["--quant", args.quant, "--threads", args.threads, *args.flags.split()]
        with serve(args.model, *flags, *(["--prefix-dir", folder] if folder else [])) as self.server:
            first_token(self.server.port, [100] * 20)
            yield self.server.port
            self.server.process.terminate()
            self.server.process.wait()

    def slot(self, port, action):
        """npgpt saves and restores prefixes by itself."""


class LlamaCpp(Npgpt):
    name = "llama.cpp"

    @contextmanager
    def start(self, slots, context, folder=None):
        with llama_server(self.args, slots, context + 256, *(["--slot-save-path", folder] if folder else [])) as port:
            first_token(port, [100] * 20)
            yield port

    def slot(self, port, action):
        post(port, f"/slots/0?action={action}", {"filename": "prefix"})


def turns(server, ids):
    """Four conversations take four turns each, in rotation. A turn adds 45 tokens, and writes 24."""
    histories, waits, shares, total = [ids(1500) for _ in range(4)], [], [], 0
    with server.start(4, len(histories[0]) + 4 * 69) as port:
        for history in histories * 4:
            seconds, (times,), (cached,) = stream_all(port, [history], 24)
            total += seconds
            waits.append(times[0])
            shares.append(cached / len(history))
            history += ids(45)
    first, later = median(waits[:4]), median(waits[4:])
    return {
        "a first turn's first token, s": first,
        "a later turn's, s": later,
        "later / first": later / first,
        "least share of a later prompt reused": min(shares[4:]),
        "all sixteen turns, s": total,
    }


def overtaking(server, ids):
    """A long prompt alone, and another with a short question sent 0.5 s after it."""
    with server.start(2, len(ids(4000))) as port, ThreadPoolExecutor(1) as pool:
        alone, _ = first_token(port, ids(4000))
        long = pool.submit(first_token, port, ids(4000))
        time.sleep(min(0.5, alone / 4))
        short, _ = first_token(port, ids(30))
        beside, _ = long.result()
    return {"the short question, s": short, "the long prompt alone, s": alone, "beside it / alone": beside / alone}


def disk(server, ids):
    """A prefix is computed, and read from disk by a server that has been restarted. The system has the files cached."""
    prefix = ids(3000)
    with tempfile.TemporaryDirectory() as folder:
        with server.start(1, len(prefix), folder) as port:
            computed, _ = first_token(port, prefix + ids(8))
            server.slot(port, "save")
        with server.start(1, len(prefix), folder) as port:
            start = time.perf_counter()
            server.slot(port, "restore")
            _, share = first_token(port, prefix + ids(8))
            read = time.perf_counter() - start
    return {"computed, s": computed, "from disk, s": read, "computed / from disk": computed / read, "reused": share}


def shared(server, ids):
    """One request, and sixteen at once that have one new prefix. Each has 8 tokens of its own."""
    prefix = ids(1500)
    # llama.cpp's slots would each compute the prefix, so it does best with one.
    with server.start(1, len(prefix)) as port, ThreadPoolExecutor(16) as pool:
        one, _ = first_token(port, ids(1500) + ids(8))
        waits = [wait for wait, _ in pool.map(partial(first_token, port), [prefix + ids(8) for _ in range(16)])]
    return {"one, s": one, "the last of sixteen, s": max(waits), "last / one": max(waits) / one, "mean, s": mean(waits)}


def memory(server, ids):
    """The server's resident size, over conversations of two turns."""
    sizes, count = {}, server.args.conversations
    with server.start(1, 0) as port:
        process = psutil.Process(server.server.process.pid)
        for number in range(1, count + 1):
            first_token(port, opening := ids(1500))
            first_token(port, opening + ids(45))
            if number % max(1, count // 10) == 0:
                sizes[f"MB after {number:,}"] = process.memory_info().rss / 1e6
    return sizes


WORKLOADS = {each.__name__: each for each in (turns, overtaking, disk, shared, memory)}


def cell(values):
    return f"{median(values):.3f}" + (f" ({min(values):.3f}-{max(values):.3f})" if len(values) > 1 else "")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", help=f"of {', '.join(WORKLOADS)}; by default all but the last")
    parser.add_argument("-m", "--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--quant", choices=("int8", "int4"), default="int4")
    parser.add_argument("--threads", type=int, default=default_threads())
    parser.add_argument("--flags", default="", help="more of npgpt's")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--scale", type=float, default=1, help="of every prompt's length")
    parser.add_argument("--conversations", type=int, default=5000, help="in the memory workload")
    parser.add_argument("--llama-server", metavar="PATH")
    parser.add_argument("--gguf", metavar="FILE")
    parser.add_argument("--llama-flags", default="", help='more of its flags, as in --llama-flags="-fa off"')
    args = parser.parse_args()
    if (args.llama_server is None) != (args.gguf is None) or set(args.workloads) - set(WORKLOADS):
        parser.error(f"--llama-server and --gguf go together, and the workloads are {', '.join(WORKLOADS)}")
    tokenizer = load_tokenizer(open_text_model(LoadOptions(args.model)).metadata_files)
    # Only words: after random bytes a model writes broken characters, on which llama.cpp's server fails.
    vocab = [token for token in range(tokenizer.vocab_size) if re.fullmatch(rb" [a-z]+", tokenizer.token_bytes(token))]

    def ids(rng, count):
        return rng.choices(vocab, k=max(1, round(count * args.scale)))

    for name in args.workloads or list(WORKLOADS)[:-1]:
        servers = [Npgpt(args), *([LlamaCpp(args)] if args.llama_server and name != "memory" else [])]
        results = {server.name: [] for server in servers}
        for number in range(args.rounds):
            for server in reversed(servers) if number % 2 else servers:
                results[server.name].append(WORKLOADS[name](server, partial(ids, random.Random(number))))
        print(f"\n| {name} |", " | ".join(results), "|\n|---|" + "--:|" * len(results))
        for figure in results["npgpt"][0]:
            cells = (cell([each[figure] for each in rounds]) for rounds in results.values())
            print(f"| {figure} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
