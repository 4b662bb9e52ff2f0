"""Check that a mixture's chosen experts vary from token to token in the decode workload, as in a trained model's.

    python -m scripts.benchmarks.experts MODEL [--quant int4] [--gguf FILE]

An engine that chose the same few would read them from the CPU's cache, and seem faster than it is. npgpt is watched in
its last layer; llama.cpp, on FILE, in every layer.
"""

import argparse
import json
import subprocess
import sys

import numpy as np

import npgpt
from npgpt.backends.stages import list_stage
from npgpt.evaluation.benchmark import started
from scripts.benchmarks.environments import command
from scripts.benchmarks.peers.worker import DECODE, PROMPT

LEAST_USED = 0.75  # of a layer's experts, over the workload
MOST_REPEATED = 3  # times the share of a token's experts that the token before it would have had by chance


def npgpt_choices(model):
    """[1, tokens, chosen]: the last layer's experts, which the plan still holds after each step."""
    (routing,) = model.runtime.engine.backend._ops._routings.values()  # noqa: SLF001
    chosen = list_stage(model.runtime.spec.architecture).mixtures[-1].chosen
    (stream,) = started(model, 1, PROMPT, DECODE)
    return [[routing.row_experts[:chosen].tolist() for _ in stream]]


def check_experts_vary(name, quant=None, gguf=None):
    with npgpt.load(name, quant=quant, speculate=False) as model:
        count, choices = model.runtime.spec.architecture.dims.experts, {"npgpt": npgpt_choices(model)}
    if gguf:
        choices["llama.cpp"] = json.loads(subprocess.check_output([*command("llama.cpp"), "experts", gguf]))
    for engine, layers in choices.items():
        ids = np.array(layers)
        used = min(len(np.unique(layer)) for layer in ids)
        repeated = (ids[:, 1:, :, None] == ids[:, :-1, None, :]).any(-1).mean((1, 2)).max()
        chance = ids.shape[-1] / count
        print(
            f"{engine}: {ids.shape[1]} tokens use at least {used} of {count} experts, and at most {repeated:.0%} of a "
            f"token's were the last token's too ({chance:.0%} by chance)",
            file=sys.stderr,
        )
        if used < LEAST_USED * count or repeated > MOST_REPEATED * chance:
            sys.exit(f"{engine}'s experts vary too little for its speed to count")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--quant")
    parser.add_argument("--gguf", metavar="FILE")
    options = parser.parse_args()
    check_experts_vary(options.model, options.quant, options.gguf)
