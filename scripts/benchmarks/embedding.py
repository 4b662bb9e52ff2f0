"""Compare the speed of `embed` with that of prefill, on the same texts. `classify` runs as "last" does.

python -m scripts.benchmarks.embedding [MODEL] [--quant int8|int4] [--tokens N]
"""

import argparse
import time

import numpy as np

import npgpt

TOKENS = 2048  # in each call
ROUNDS = 3


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--quant", choices=["int8", "int4"])
    parser.add_argument("--tokens", type=int, default=256, help="in each text")
    arguments = parser.parse_args()
    rng = np.random.default_rng(0)
    with npgpt.load(arguments.model, quant=arguments.quant) as model:
        calls = {
            "prefill": lambda texts: model.generate_batch(texts, max_tokens=1, temperature=0),
            "embed, last": lambda texts: model.embed(texts, "last"),
            "embed, mean": lambda texts: model.embed(texts, "mean"),
        }
        speeds = dict.fromkeys(calls, 0.0)
        for _ in range(ROUNDS):
            for name, call in calls.items():
                texts = rng.integers(0, model.info.vocab, (max(1, TOKENS // arguments.tokens), arguments.tokens))
                start = time.perf_counter()
                call(texts)  # new ids each time, so the prefix cache holds none
                speeds[name] = max(speeds[name], texts.size / (time.perf_counter() - start))
    for name, speed in speeds.items():
        print(f"{name:12} {speed:8.0f} tokens/s  {speed / speeds['prefill']:.2f} of prefill")


if __name__ == "__main__":
    main()
