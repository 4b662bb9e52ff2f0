"""npgpt beside llama.cpp, OpenVINO and an older commit of itself, in interleaved runs on the same cores.

    python -m scripts.benchmarks.speed                            prints the table
    python -m scripts.benchmarks.speed --against COMMIT --peers   compares with that commit alone
    python -m scripts.benchmarks.speed --write                    writes it to the docs
    python -m scripts.benchmarks.speed wider                      int8 and 16-bit weights
    python -m scripts.benchmarks.speed families                   random weights at the sizes of newer models
    python -m scripts.benchmarks.speed hybrids                    Qwen3.5, Gemma 4 and LFM2 likewise, with memory
    python -m scripts.benchmarks.speed gguf                       npgpt and llama.cpp on the same GGUF files

Each peer first tries all its settings on a workload, and keeps its fastest. Then the engines take turns.
"""

import argparse
import json
import os
import platform
import re
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from npgpt.kernels.sets import chosen_set
from npgpt.system.host import default_threads
from scripts.benchmarks.environments import DOCS, command, older_source, write_between_marks
from scripts.benchmarks.experts import check_experts_vary
from scripts.benchmarks.models import MODELS, model_files
from scripts.benchmarks.random_codes import GEOMETRIES
from scripts.benchmarks.random_models import CONFIGS
from tests.support.server_process import process_memory

PEERS = {  # what each calls a weight format
    "llama.cpp": {"int4": "Q4_0", "int8": "Q8_0", "16-bit": "F16"},
    "OpenVINO": {"int4": "int4", "int8": "int8", "16-bit": "fp16"},
}
RANDOM_MODELS = CONFIGS | GEOMETRIES
GGUF_TYPES = "Q4_0", "Q4_K_M", "IQ4_XS", "Q8_0"  # in these cases, both engines read the same file
SUITES = {
    "peers": [f"{model}:int4" for model in ("gpt2", "SmolLM2-360M", "SmolLM2-1.7B")],
    "wider": ["SmolLM2-360M:int8", "SmolLM2-360M:16-bit"],
    "families": [f"{model}:int4" for model in ("Qwen3-0.6B", "Llama-3.2-1B", "Gemma-3-1B", "Qwen3-30B-A3B-12")],
    "hybrids": [f"{model}:int4" for model in GEOMETRIES],
    "gguf": [f"SmolLM2-{size}:{kind}" for size in ("360M", "1.7B") for kind in GGUF_TYPES],
}
WORKLOADS = {
    "prefill": "prefill of 512",
    "turn": "a later turn of 48",
    "decode": "decode",
    "batch": "16 sequences at once",
    "long-prefill": "prefill of 4,096",
    "long": "long decode",
    "long-int8": "long decode, int8 cache",
    "memory": "peak memory, MB",  # of the workloads before it
}
MAIN_WORKLOADS = "prefill", "decode", "batch"
USUAL_WORKLOADS = {
    "peers": ["prefill", "turn", "decode", "batch", "long-prefill", "long"],
    "hybrids": ["prefill", "decode", "memory"],
}
LONG_CONTEXT_ONLY = "long-prefill", "long-int8"
SHORT_CONTEXT = {"gpt2", "pythia-410m"}
TOO_LARGE_FOR_LONG = {"SmolLM2-1.7B"}  # all the engines' long caches together outgrow 24 GiB
MOST_GROWING_ROUNDS = 8  # of a workload that adds to one sequence: a short context has room for no more


def model_arguments(engine, model, width):
    """What tells an engine's script which weights to run."""
    if engine == "llama.cpp":
        return model_files(model, [PEERS[engine].get(width, width)])
    if engine in PEERS:
        return MODELS[model], PEERS[engine][width]
    if width in GGUF_TYPES or model in RANDOM_MODELS:
        return *model_files(model, [width]), "exact"
    return MODELS[model], width.replace("16-bit", "exact")


class Worker:
    def __init__(self, stack, engine, model, width, threads):
        """An `engine` that is neither a peer nor "npgpt" is a commit."""
        source = {}
        if engine not in (*PEERS, "npgpt"):  # with a cache of its own, or each would evict the other's weights
            folder = older_source(engine)
            source = {"PYTHONPATH": str(folder), "NPGPT_CACHE": str(folder.with_name("cache"))}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
        arguments = [*command(engine), "speed", *model_arguments(engine, model, width), str(threads)]
        self._process = stack.enter_context(subprocess.Popen(arguments, env=os.environ | source, **pipes))
        hello = json.loads(self._process.stdout.readline())
        self._settings, self.version = hello["settings"], hello["version"]

    def rate(self, workload, setting):
        time.sleep(0.05)  # the last engine's threads stop spinning
        print(workload, setting, file=self._process.stdin)
        return json.loads(self._process.stdout.readline())

    def peak_memory(self):
        """In MB, with the pages of mapped files that it has read. It needs Linux."""
        return process_memory(self._process, "VmHWM") / 1e6

    def best_setting(self, workload, tries):
        tries = 1 if workload == "long-prefill" else tries  # that one is long enough to warm itself up
        return max(self._settings, key=lambda setting: max(self.rate(workload, setting) for _ in range(tries)))


def measure(case, engines, options):
    model, width = case.split(":")
    if model in RANDOM_MODELS:
        ours, *theirs = model_files(model, [width, PEERS["llama.cpp"][width]] if "llama.cpp" in engines else [width])
        if "num_experts" in RANDOM_MODELS[model] and options.check_experts:
            check_experts_vary(ours, None, *theirs)
    with ExitStack() as stack:
        workers = {engine: Worker(stack, engine, model, width, options.threads) for engine in engines}
        for workload in WORKLOADS:
            if workload not in options.workloads or (workload in LONG_CONTEXT_ONLY and model in SHORT_CONTEXT):
                continue
            if workload.startswith("long") and model in TOO_LARGE_FOR_LONG:
                continue
            versions = [worker.version for engine, worker in workers.items() if engine in PEERS]
            result = {"case": case, "workload": workload, "threads": options.threads, "versions": versions}
            if workload == "memory":
                yield result | {"rates": {engine: [worker.peak_memory()] for engine, worker in workers.items()}}
                continue
            settings = {engine: worker.best_setting(workload, options.tries) for engine, worker in workers.items()}
            rates = {engine: [] for engine in engines}
            growing = workload in ("turn", "long", "long-int8")
            for _ in range(min(options.rounds, MOST_GROWING_ROUNDS) if growing else options.rounds):
                for engine, worker in workers.items():
                    rates[engine].append(worker.rate(workload, settings[engine]))
            yield result | {"rates": rates, "settings": settings}


def ratio(result, others):
    """npgpt's speed over the fastest of these engines': the median over the rounds, each against its own."""
    rates = result["rates"]
    fastest = max((rates[engine] for engine in rates if engine in others), key=median)
    return median(ours / theirs for ours, theirs in zip(rates["npgpt"], fastest, strict=True))


def table_row(result, comparisons):
    cells = [f"{median(rates):.1f} ({min(rates):.0f}–{max(rates):.0f})" for rates in result["rates"].values()]
    if result["workload"] == "memory":
        cells = [f"{size:,.0f}" for (size,) in result["rates"].values()]
    ratios = [f"**{ratio(result, others):.2f}**" for others in comparisons.values()]
    return "| " + " | ".join([*result["case"].split(":"), WORKLOADS[result["workload"]], *cells, *ratios]) + " |"


def processor():
    from llvmlite.binding import get_host_cpu_name

    described = Path("/proc/cpuinfo").read_text() if Path("/proc/cpuinfo").exists() else ""
    name = re.search(r"model name\s*: (.*)", described)
    return f"{name[1] if name else platform.processor()} ({get_host_cpu_name()}, {chosen_set().name} kernels)"


def main(arguments):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suite", nargs="?", choices=list(SUITES), default="peers")
    suite = next((each for each in arguments if each in SUITES), "peers")
    peers = list(PEERS) if suite in ("peers", "wider") else ["llama.cpp"]
    workloads = USUAL_WORKLOADS.get(suite, MAIN_WORKLOADS)
    parser.add_argument("--cases", nargs="+", metavar="MODEL:WEIGHTS", default=SUITES[suite])
    parser.add_argument("--workloads", nargs="+", choices=list(WORKLOADS), default=workloads)
    parser.add_argument("--peers", nargs="*", choices=peers, default=peers)
    parser.add_argument("--against", metavar="COMMIT", help="add a column for this commit of npgpt")
    parser.add_argument("--threads", type=int, default=default_threads())
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tries", type=int, default=2, help="of each of a peer's settings, to find its fastest")
    parser.add_argument("--check-experts", action=argparse.BooleanOptionalAction, default=True, help="that they vary")
    parser.add_argument("--write", action="store_true")
    options = parser.parse_args(arguments)
    older = [options.against] if options.against else []
    engines = ["npgpt", *older, *options.peers]
    comparisons = {f"over {commit}": older for commit in older} | ({"over peers": PEERS} if options.peers else {})
    columns = [*engines, *comparisons]
    lines = [f"| model | weights | workload | {' | '.join(columns)} |", "|---|---|---|" + "--:|" * len(columns)]
    print(*lines, sep="\n")
    results = []
    for case in options.cases:
        for result in measure(case, engines, options):
            results.append(result)
            lines.append(table_row(result, comparisons))
            print(lines[-1], flush=True)
            print("settings:", result.get("settings"), file=sys.stderr)
    lines += [
        "",
        f"Tokens a second: the median of {options.rounds} rounds, and their range. {options.threads} threads on",
        f"{'; '.join([processor(), *results[0]['versions']])}.",
    ]
    print(*lines[-3:], sep="\n")
    if options.write:
        write_between_marks(DOCS / "performance.md", suite, "\n".join(lines))
    return results


if __name__ == "__main__":
    main(sys.argv[1:])
