"""What int8 activations cost other programs' codes: the KL divergence from the same file with activations="float32".

python -m scripts.benchmarks.activations TEXT [--windows N] [--cases MODEL:TYPE...]
"""

import argparse

import numpy as np

import npgpt
from npgpt.system.files import read_text
from scripts.benchmarks.models import model_files
from scripts.benchmarks.quality import divergences
from scripts.benchmarks.speed import GGUF_TYPES

CASES = [f"{model}:{kind}" for model in ("gpt2", "pythia-410m", "SmolLM2-360M", "SmolLM2-1.7B") for kind in GGUF_TYPES]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text")
    parser.add_argument("--windows", type=int, default=2, help="of 512 tokens")
    parser.add_argument("--cases", nargs="+", default=CASES)
    options = parser.parse_args()
    text = read_text(options.text)[: 8 * 512 * options.windows]
    print("| model | file | KL | weights, over the file's size |\n|---|---|--:|--:|")
    for model, kind in (case.split(":") for case in options.cases):
        (path,) = model_files(model, [kind])
        with npgpt.load(path, activations="float32") as exact, npgpt.load(path) as rounded:
            ids = np.array(exact.tokenizer.encode(text)[: options.windows * 512]).reshape(-1, 512)
            kl = divergences(exact, {kind: rounded}, ids)[kind]
            share = rounded.runtime.engine.backend.weight_bytes / path.stat().st_size
        print(f"| {model} | {kind} | {kl:.4f} | {share:.2f} |", flush=True)


if __name__ == "__main__":
    main()
