"""Sends a server thousands of mixed requests, and fails if its memory grows or a cache page is still held.

    python -m scripts.checks.soak_server [--requests 5000] [-m MODEL] [flags of `npgpt serve`]

Resident memory comes from /metrics, which has it on Linux only.
"""

import argparse
import json
import random
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

from tests.support.server_process import serve

ROUNDS = 10
ALLOWED_GROWTH = 4e6  # bytes, from the second round's end to the last's
WORDS = ("the", "river", "crossed", "日本", "🙂", "seven", "old", "bridges", "and", "12")


def send(server, number):
    """One request of a kind that its number decides. Returns what became of it."""
    rng = random.Random(number)
    prompt = "A shared opening. " * rng.choice((0, 4)) + " ".join(rng.choices(WORDS, k=rng.randint(1, 10)))
    body = {"prompt": prompt, "max_tokens": rng.randint(1, 12), "seed": number, "stream": rng.random() < 0.5}
    kind = rng.choice(("plain", "plain", "choices", "echo", "regex", "chat", "refused", "abandoned"))
    body |= {
        "choices": {"n": 3, "stop": ["e", "th"]},
        "echo": {"echo": True, "logprobs": 2},
        "regex": {"response_format": {"type": "regex", "regex": f"[a-z]{{1,{rng.randint(1, 99)}}}"}},
        "chat": {"prompt": None, "messages": [{"role": "user", "content": prompt}]},
        "refused": {"prompt": [10**9]},
        "abandoned": {"max_tokens": 100, "ignore_eos": True},
    }.get(kind, {})
    with closing(server.connect()) as connection:
        connection.request("POST", "/v1/chat/completions" if kind == "chat" else "/v1/completions", json.dumps(body))
        if kind == "abandoned":
            if body["stream"]:
                with connection.getresponse() as response:
                    response.readline()
            return kind
        response = connection.getresponse()
        content = response.read()
    if response.status != (400 if kind == "refused" else 200) or (kind != "refused" and b'{"error"' in content):
        sys.exit(f"request {number} ({kind}) got {response.status}: {content[-300:]}")
    return kind


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("-m", "--model", default=Path(__file__).parents[2] / "models/tiny/llama", help="a chat model")
    parser.add_argument("--requests", type=int, default=5000)
    parser.add_argument("--kv-memory", default="4MB", help="small, so that the cache fills at once, and is recycled")
    args, flags = parser.parse_known_args()

    kinds, resident = Counter(), []
    with serve(args.model, "--kv-memory", args.kv_memory, *flags) as server, ThreadPoolExecutor(16) as clients:
        for turn in range(ROUNDS):
            kinds.update(clients.map(lambda number: send(server, number), range(turn, args.requests, ROUNDS)))
            server.wait_until_idle()  # raises if a page has leaked
            metrics = server.metrics()
            resident.append(metrics["process_resident_memory_bytes"])
            pages = {name: int(metrics[f"npgpt_kv_pages{name}"]) for name in ("_used", "_cached", "")}
            print(
                f"{kinds.total():6} requests  {resident[-1] / 1e6:7.1f} MB  "
                f"pages: {pages['_used']} in use, {pages['_cached']} cached, of {pages['']}"
            )
        if "Traceback" in server.log():
            sys.exit(server.log())
    growth = resident[-1] - resident[1]
    print(f"{dict(kinds)}\nmemory grew by {growth / 1e6:.1f} MB after the second round")
    if growth > ALLOWED_GROWTH:
        sys.exit(f"that is more than {ALLOWED_GROWTH / 1e6:g} MB")


if __name__ == "__main__":
    main()
