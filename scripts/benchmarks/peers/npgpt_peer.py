"""npgpt as a worker for the benchmark, end to end through its public API, so that any commit of it can be timed.

Usage: npgpt_peer.py speed MODEL int4|int8|exact THREADS
"""

import inspect
import sys
import time
from functools import cache

import numpy as np
import worker

import npgpt


def prompt(tokens):
    """Random ids, new each time, so that no cached prefix helps."""
    return np.random.default_rng().integers(100, 20_000, tokens).tolist()


def started(model, sequences, length, tokens):
    options = {"max_tokens": 1 + tokens, "ignore_eos": True, "temperature": 0}
    streams = [model.stream(prompt(length), **options) for _ in range(sequences)]
    for stream in streams:
        next(stream)
    return streams


def decode_rate(streams, tokens):
    before, start = sum(len(stream.result().tokens) for stream in streams), time.perf_counter()
    for _ in range(tokens):
        for stream in streams:
            next(stream)
    seconds = time.perf_counter() - start
    return (sum(len(stream.result().tokens) for stream in streams) - before) / seconds


def speed(name, kind, threads):
    @cache
    def load(**keywords):
        """Keywords that an older commit lacks are left out."""
        keywords |= {"quant": None if kind == "exact" else kind, "threads": int(threads), "speculate": False}
        known = inspect.signature(npgpt.load).parameters
        return npgpt.load(name, **{key: value for key, value in keywords.items() if key in known})

    @cache
    def far_on(workload):
        model = load(kv_cache="int8") if workload == "long-int8" else load(kv_cache=None)
        return started(model, 1, worker.long_start(model.info.context_length), worker.LONG_ROUNDS * worker.LONG_DECODE)

    @cache
    def conversation():
        load().generate(ids := prompt(worker.PREFILLS["prefill"]), max_tokens=1)
        return ids

    def rate(workload, _):
        model = load()
        if workload == "turn":
            ids = conversation()
            ids += prompt(worker.TURN)
            start = time.perf_counter()
            model.generate(ids, max_tokens=1, temperature=0)
            return worker.TURN / (time.perf_counter() - start)
        if workload in worker.PREFILLS:
            ids, start = prompt(worker.PREFILLS[workload]), time.perf_counter()
            model.generate(ids, max_tokens=1, temperature=0)
            return len(ids) / (time.perf_counter() - start)
        if workload.startswith("long"):
            return decode_rate(far_on(workload), worker.LONG_DECODE)
        sequences, tokens = (1, worker.DECODE) if workload == "decode" else (worker.BATCH, worker.BATCH_DECODE)
        return decode_rate(started(model, sequences, worker.PROMPT, tokens), tokens)

    load().generate([0], max_tokens=2)
    worker.answer(["default"], f"npgpt {npgpt.__version__}", rate)


if __name__ == "__main__":
    speed(*sys.argv[2:])
