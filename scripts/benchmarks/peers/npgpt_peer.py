"""npgpt as a worker for the benchmark, end to end through its public API.

Usage: npgpt_peer.py speed MODEL int4|int8|exact THREADS
"""

import sys
from functools import cache

import worker

import npgpt
from npgpt.evaluation import benchmark


def speed(name, kind, threads):
    model = npgpt.load(name, quant=None if kind == "exact" else kind, threads=int(threads))

    @cache
    def nearly_full():
        tokens = worker.LONG_ROUNDS * worker.LONG_DECODE
        return benchmark.started(model, 1, model.info.context_length - tokens - 1, tokens)

    workloads = {
        "prefill": lambda: benchmark.prefill_rate(model, worker.PREFILL),
        "decode": lambda: benchmark.decode_rate(
            benchmark.started(model, 1, worker.PROMPT, worker.DECODE), worker.DECODE
        ),
        "batch": lambda: benchmark.decode_rate(
            benchmark.started(model, worker.BATCH, worker.PROMPT, worker.BATCH_DECODE), worker.BATCH_DECODE
        ),
        "long": lambda: benchmark.decode_rate(nearly_full(), worker.LONG_DECODE),
    }
    worker.answer(["default"], f"npgpt {npgpt.__version__}", lambda workload, _: workloads[workload]())


if __name__ == "__main__":
    speed(*sys.argv[2:])
