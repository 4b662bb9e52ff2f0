"""What the peers' workers share: the workloads, and answering the benchmark over stdin and stdout.

A worker reads lines of `WORKLOAD SETTING` and answers each with tokens a second. The peers are timed on their forward
pass alone: unlike npgpt, they pay nothing for scheduling, sampling or decoding text.
"""

import json
import sys
import time

import numpy as np

PROMPT, DECODE, BATCH, BATCH_DECODE = 16, 64, 16, 16
PREFILLS = {"prefill": 512, "long-prefill": 4096}
TURN = 48  # the tokens that a later turn adds, to a cached conversation of at least 512
LONG_DECODE, LONG_ROUNDS = 12, 10  # a round's tokens, and the rounds that the end of the context has room for


def long_start(context):
    """Where the long workloads start to decode: after 4,096 tokens, or as late as the context allows."""
    return min(4096, context - LONG_ROUNDS * LONG_DECODE - 1)


def answer(settings, version, rate):
    print(json.dumps({"settings": list(settings), "version": version}), flush=True)
    for line in sys.stdin:
        print(json.dumps(rate(*line.split())), flush=True)


class Steps:
    """Times `step(ids, position)`, which runs int32 [sequences, tokens] from that position (0 empties the cache)."""

    def __init__(self, step, context):
        self._step, self._context = step, context
        self._cached = 0  # the tokens of one sequence that the cache holds
        self._ids = np.random.default_rng(0).integers(100, 20_000, (BATCH, context), dtype=np.int32)

    def rate(self, workload):
        if workload in PREFILLS:
            self._cached = 0
            return self._read(PREFILLS[workload])
        if workload == "turn":
            self._fill(PREFILLS["prefill"])
            return self._read(TURN)
        if workload.startswith("long"):
            self._fill(long_start(self._context))
            self._cached += LONG_DECODE
            return self._decode(1, self._cached - LONG_DECODE, LONG_DECODE)
        sequences, tokens = (1, DECODE) if workload == "decode" else (BATCH, BATCH_DECODE)
        self._cached = 0
        self._step(self._ids[:sequences, :PROMPT], 0)
        return self._decode(sequences, PROMPT, tokens)

    def _read(self, tokens):
        start = time.perf_counter()
        self._step(self._ids[:1, self._cached : self._cached + tokens], self._cached)
        self._cached += tokens
        return tokens / (time.perf_counter() - start)

    def _fill(self, length):
        while self._cached < length:
            self._read(min(512, length - self._cached))

    def _decode(self, sequences, first, tokens):
        start = time.perf_counter()
        for position in range(first, first + tokens):
            self._step(self._ids[:sequences, position : position + 1], position)
        return sequences * tokens / (time.perf_counter() - start)
