"""The time that the engine spends in Python for each token, on a backend that does no work.

python -m scripts.benchmarks.engine [--tokens N]
"""

import argparse
import time

import numpy as np

from npgpt.backends.cache_layout import CacheGroup
from npgpt.backends.native.draw import NativeDraw
from npgpt.backends.ops import ModelDims
from npgpt.backends.step import Output
from npgpt.engine.engine import Engine
from npgpt.engine.request import Request, Sampling
from npgpt.engine.scheduler import MAX_OUTPUTS

GPT2 = ModelDims(layers=12, width=768, heads=12, kv_heads=12, head_size=64, vocab=50257, context=1024)
CASES = {
    "greedy": Sampling(temperature=0),
    "defaults": Sampling(seed=0),
    "top_k=50": Sampling(seed=0, top_k=50),
    "penalty": Sampling(seed=0, repetition_penalty=1.2),
}


class IdleBackend:
    """Its logits follow Zipf's law, as a language model's roughly do."""

    groups, budget = (CacheGroup("full", page_bytes=1 << 20, pages=1024),), 1 << 30

    def __init__(self):
        row = -1.1 * np.log(np.random.default_rng(0).permutation(GPT2.vocab) + 1, dtype=np.float32)
        self.output = Output(np.zeros((MAX_OUTPUTS, GPT2.width), np.float32), np.tile(row, (MAX_OUTPUTS, 1)))

    def step(self, spans, pause=None):
        return self.output

    def release(self, group, pages):
        pass

    def close(self):
        pass


def microseconds_a_token(sampling, sequences, tokens):
    engine = Engine(IdleBackend(), GPT2, NativeDraw(GPT2.vocab))
    start = time.perf_counter()
    outs = engine.run([Request([1], tokens, sampling)] * sequences)
    return (time.perf_counter() - start) * 1e6 / sum(len(out.tokens) for out in outs)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=500)
    tokens = parser.parse_args().tokens
    print("| sampling | µs a token, 1 sequence | 16 sequences |\n|---|---|---|")
    for name, sampling in CASES.items():
        times = [min(microseconds_a_token(sampling, count, tokens) for _ in range(3)) for count in (1, 16)]
        print(f"| {name} | {times[0]:.0f} | {times[1]:.0f} |")


if __name__ == "__main__":
    main()
