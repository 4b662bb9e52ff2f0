"""Speed with named adapters, in turns with the same INT4 model that has none. They are random, and on all matrices.

python -m scripts.benchmarks.adapters [MODEL] [--rank 16] [--dtype float32]
"""

import argparse
import json
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np
from safetensors.numpy import save_file

import npgpt
from npgpt.backends.ops import Stage
from npgpt.backends.stages import matrices_used
from npgpt.binding.spec import open_spec
from npgpt.evaluation.benchmark import decode_rate

NAMES = ("a", "b", "c", "d")
CASES = {  # each sequence's adapter
    "16 sequences, four adapters": NAMES * 4,
    "16 sequences, no adapter": (None,) * 16,
    "one sequence, one adapter": NAMES[:1],
    "one sequence, no adapter": (None,),
}
RANDOM = np.random.default_rng(0)


def write_adapter(network, folder, rank, dtype):
    tensors = {}
    for linear in matrices_used(network, Stage(range(network.dims.layers))):
        for rows in linear.ranges:
            for part, shape in (("A", (rank, linear.inputs)), ("B", (rows.total, rank))):
                tensors[f"{rows.name}.lora_{part}.weight"] = RANDOM.normal(0, 0.01, shape).astype(dtype)
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": rank, "lora_alpha": rank}))
    return folder


def rates(model, adapters, prompt, tokens):
    """Tokens a second: of prefill, and of decode."""
    options, start = {"max_tokens": 1 + tokens, "ignore_eos": True, "temperature": 0}, time.perf_counter()
    prompts = RANDOM.integers(0, model.info.vocab, (len(adapters), prompt // len(adapters))).tolist()
    streams = [model.stream(ids, adapter=name, **options) for ids, name in zip(prompts, adapters, strict=True)]
    for stream in streams:
        next(stream)
    return prompt / (time.perf_counter() - start), decode_rate(streams, tokens)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--dtype", choices=("float16", "float32"), default="float16", help="of the adapters' files")
    for name, default in {"rank": 16, "rounds": 5, "prompt": 256, "tokens": 32, "threads": None}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    network = open_spec(options.model).architecture
    keywords = {"quant": "int4", "speculate": False, "threads": options.threads}
    with tempfile.TemporaryDirectory() as root, npgpt.load(options.model, **keywords) as base:
        folders = {name: write_adapter(network, Path(root, name), options.rank, options.dtype) for name in NAMES}
        with npgpt.load(options.model, adapters=folders, **keywords) as adapted:
            print(
                "| case | prefill, tokens/s | of the base's | decode, tokens/s | of the base's |\n|---|---|---|---|---|"
            )
            for case, adapters in CASES.items():
                turns = (adapted, adapters), (base, [None] * len(adapters))
                rounds = [
                    [rates(*each, options.prompt, options.tokens) for each in turns] for _ in range(options.rounds)
                ]
                pairs = np.transpose(rounds)  # [prefill, decode][adapted, base][round]
                cells = [f"{median(ours):.0f} | {median(ours / theirs):.0%}" for ours, theirs in pairs]
                print(f"| {case} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
