"""Measures bulk jobs and pipelines on two one-CPU Ray nodes, and estimates what the two big models would reach.

    python -m scripts.benchmarks.cluster --bandwidth GB_PER_SECOND

It moves itself into a network namespace with only loopback, so a Hub model must already be in the cache.
"""

import argparse
import json
import os
import random
import statistics
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from unittest import mock

import npgpt
from npgpt import cluster
from npgpt.architectures import build_architecture
from npgpt.backends.cache_layout import PAGE, CacheLayout
from npgpt.backends.ops import Stage
from npgpt.binding.memory import packed_bytes
from npgpt.bulk.job import run_job
from npgpt.cluster import workers
from npgpt.cluster.connection import connect
from npgpt.cluster.pipeline import split_layers
from npgpt.loading.options import LoadOptions
from npgpt.weights.format import FLOAT16
from tests.support import loopback
from tests.support.random_checkpoint import GEOMETRIES

PROMPT_TOKENS, NEW_TOKENS = 32, 32
OPTIONS = {"temperature": 0, "ignore_eos": True}
BIG_MODELS = {"Falcon-40B": "falcon-40b", "NeoX, 80 layers": "neox-80"}
CONTEXT = 2048


def random_prompts(count, vocab):
    chance = random.Random(0)
    return [chance.choices(range(vocab), k=PROMPT_TOKENS) for _ in range(count)]


def rows_for(model, seconds):
    """As many as one thread answers in that time, in whole blocks for each of two workers."""
    began = time.monotonic()
    model.generate_batch(random_prompts(32, model.info.vocab), max_tokens=NEW_TOKENS, **OPTIONS)
    return 128 * max(1, round(32 * seconds / (time.monotonic() - began) / 128))


def timed_job(input, output, options, count):
    """When a worker first got rows, and when the last result was written. The nodes share this machine's clock."""
    log, written = output.with_suffix(".log"), []

    class Timed(workers.Worker):
        def __call__(self, batch):
            with log.open("a") as file:
                print(time.monotonic(), file=file)
            return super().__call__(batch)

    def answer(*job):
        for result in workers.Workers(None, count)(*job):
            yield result
            written.append(time.monotonic())

    with mock.patch.object(workers, "Worker", Timed):
        run_job(input, output, options, {"max_tokens": NEW_TOKENS, **OPTIONS}, answer)
    return min(map(float, log.read_text().split())), written[-1]


def measure_bulk(options, prompts, folder):
    # A process's first job is slower by a second or so, which would count against one worker and flatter two.
    (first := folder / "first.jsonl").write_text(json.dumps({"prompt": prompts[0]}))
    timed_job(first, folder / "warm.jsonl", options, 1)
    (input := folder / "in.jsonl").write_text("".join(json.dumps({"prompt": ids}) + "\n" for ids in prompts))
    print(f"\n{len(prompts)} rows of {PROMPT_TOKENS} prompt tokens and {NEW_TOKENS} new ones\n")
    print("| one-thread workers | start-up, s | job, s | new tokens/s | speed-up |\n|---|---|---|---|---|")
    seconds, outputs = [], []
    for count in (1, 2):
        began, output = time.monotonic(), folder / f"{count}.jsonl"
        working, ended = timed_job(input, output, options, count)
        seconds.append(ended - working)
        outputs.append(sorted(output.read_text().splitlines()))
        rate, gain = len(prompts) * NEW_TOKENS / seconds[-1], seconds[0] / seconds[-1]
        print(f"| {count} | {working - began:.1f} | {seconds[-1]:.1f} | {rate:.0f} | {gain:.2f} x |", flush=True)
    if outputs[0] != outputs[1]:
        sys.exit("the outputs of one worker and of two differ")


def token_seconds(model):
    """The median time between the tokens of one stream. With speculation, they would come several at once."""
    stream = model.stream(random_prompts(1, model.info.vocab)[0], max_tokens=100, **OPTIONS)
    times = [time.monotonic() for _ in stream]
    return statistics.median(later - earlier for earlier, later in pairwise(times[10:]))


def measure_hops(options, alone):
    """Returns what a stage adds to a token: the most that it did at any number of stages."""
    print(f"\n| stages | ms a token | ms a hop |\n|---|---|---|\n| one process | {alone * 1e3:.1f} | |")
    hops = []
    for stages in (2, 3):
        with cluster.load(options.model, stages=stages, quant=options.quant, threads=1, speculate=False) as model:
            seconds = token_seconds(model)
        hops.append((seconds - alone) / stages)
        print(f"| {stages} | {seconds * 1e3:.1f} | {hops[-1] * 1e3:.1f} |", flush=True)
    return max(hops)


def print_estimates(hop, bandwidth, network):
    """One stream's token reads every weight once, a stage after another, and makes a hop for each stage."""
    print(f"\nESTIMATE in INT4, from {hop * 1e3:.1f} ms a hop, {bandwidth:g} GB/s of memory and {network:g} Gbit/s\n")
    print(f"| model | machines | largest stage, GB | its cache for {CONTEXT} tokens, GB | hops, ms | tokens/s |")
    print("|---|---|---|---|---|---|")
    for name, key in BIG_MODELS.items():
        architecture = build_architecture(GEOMETRIES[key][1] | {"max_position_embeddings": CONTEXT})
        dims = architecture.dims
        looked_up = (
            0 if architecture.output is architecture.tokens else packed_bytes(architecture, "int4", Stage(embed=True))
        )
        reading = (packed_bytes(architecture, "int4") - looked_up) / (bandwidth * 1e9)
        for machines in (2, 4, 8):
            stages = [Stage.of_blocks(blocks, dims) for blocks in split_layers(architecture, machines)]
            weights = max(packed_bytes(architecture, "int4", stage) for stage in stages)
            cache = max(CacheLayout.of(architecture, FLOAT16, stage).page_bytes for stage in stages) * CONTEXT / PAGE
            floats = 2 * (machines - 1) * dims.width + dims.vocab  # a row goes by way of the driver
            hops = machines * hop + floats * 32 / (network * 1e9)
            figures = f"{weights / 1e9:.1f} | {cache / 1e9:.2f} | {hops * 1e3:.0f} | {1 / (reading + hops):.2f}"
            print(f"| {name} | {machines} | {figures} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--bandwidth", type=float, required=True, help="GB/s at which one machine reads weights")
    parser.add_argument("--network", type=float, default=1, help="Gbit/s between machines, for the estimate")
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--quant", default="int4", choices=["int8", "int4"])
    parser.add_argument("--seconds", type=float, default=30, help="about how long one worker's job should take")
    arguments = parser.parse_args()
    if not loopback.is_isolated():
        if reason := loopback.why_not():
            sys.exit(f"can't make a network namespace with only loopback: {reason}")
        os.environ.update(HF_HUB_OFFLINE="1", OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
        command = loopback.isolated(sys.executable, "-m", __spec__.name, *sys.argv[1:])
        os.execvp(command[0], command)

    options = LoadOptions(arguments.model, quant=arguments.quant, threads=1)
    with npgpt.load(options.model, quant=options.quant, threads=1, speculate=False) as model:  # fills the caches too
        alone, prompts = token_seconds(model), random_prompts(rows_for(model, arguments.seconds), model.info.vocab)
    began = time.monotonic()
    with loopback.two_nodes() as nodes, connect(nodes.address), tempfile.TemporaryDirectory() as folder:
        print(f"{options.model}, {options.quant}; two nodes started in {time.monotonic() - began:.1f} s")
        measure_bulk(options, prompts, Path(folder))
        hop = measure_hops(options, alone)
    print_estimates(hop, arguments.bandwidth, arguments.network)


if __name__ == "__main__":
    main()
