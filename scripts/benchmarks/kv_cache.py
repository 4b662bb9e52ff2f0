"""What an int8 KV cache costs: the KL divergence from float32 of INT4 models, with a float16 cache and an int8 one.

python -m scripts.benchmarks.kv_cache TEXT [--windows N]
"""

import argparse

import numpy as np

import npgpt
from npgpt.system.files import read_text
from scripts.benchmarks.quality import divergences
from scripts.benchmarks.speed import MODELS


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text")
    parser.add_argument("--windows", type=int, default=4, help="of 1,024 tokens")
    options = parser.parse_args()
    print("| model | KL, float16 cache | KL, int8 cache | int8's share of the memory |\n|---|--:|--:|--:|")
    for name in "gpt2", "pythia-410m", "SmolLM2-360M":
        with npgpt.load(MODELS[name]) as exact:
            ids = np.array(exact.tokenizer.encode(read_text(options.text))[: options.windows * 1024]).reshape(-1, 1024)
            rounded = {kind: npgpt.load(MODELS[name], quant="int4", kv_cache=kind) for kind in ("float16", "int8")}
            kl = divergences(exact, rounded, ids)
        wide, narrow = (model.runtime.engine.backend.groups[0].page_bytes for model in rounded.values())
        print(f"| {name} | {kl['float16']:.4f} | {kl['int8']:.4f} | {narrow / wide:.0%} |", flush=True)


if __name__ == "__main__":
    main()
