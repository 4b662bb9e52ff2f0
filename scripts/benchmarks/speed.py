"""npgpt beside llama.cpp and OpenVINO, in interleaved runs on the same cores.

    python -m scripts.benchmarks.speed            prints the table
    python -m scripts.benchmarks.speed --write    also puts it and its plot in the docs (needs matplotlib)

Each peer first tries all its settings on a workload, and keeps its fastest. Then the engines take turns.
"""

import argparse
import json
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
from scripts.benchmarks.environments import DOCS, command, write_between_marks

MODELS = {"gpt2": "openai-community/gpt2", "pythia-410m": "EleutherAI/pythia-410m"}
ENGINES = "npgpt", "llama.cpp", "OpenVINO"
FORMATS = {"int4": ("int4", "Q4_0", "int4"), "int8": ("int8", "Q8_0", "int8"), "16-bit": ("exact", "F16", "fp16")}
CASES = [f"{model}:{width}" for model in MODELS for width in FORMATS if (model, width) != ("gpt2", "16-bit")]
WORKLOADS = {"decode": "decode", "prefill": "prefill of 512", "batch": "decode of 16", "long": "decode at full context"}


class Worker:
    def __init__(self, stack, engine, *arguments):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
        self._process = stack.enter_context(subprocess.Popen([*command(engine), "speed", *arguments], **pipes))
        hello = json.loads(self._process.stdout.readline())
        self._settings, self.version = hello["settings"], hello["version"]

    def rate(self, workload, setting):
        time.sleep(0.05)  # the last engine's threads stop spinning
        print(workload, setting, file=self._process.stdin)
        return json.loads(self._process.stdout.readline())

    def best_setting(self, workload):
        return max(self._settings, key=lambda setting: max(self.rate(workload, setting) for _ in range(2)))


def measure(case, workloads, threads, rounds):
    model, width = case.split(":")
    with ExitStack() as stack:
        workers = {
            engine: Worker(stack, engine, MODELS[model], kind, str(threads))
            for engine, kind in zip(ENGINES, FORMATS[width], strict=True)
        }
        for workload in workloads:
            settings = {engine: worker.best_setting(workload) for engine, worker in workers.items()}
            rates = {engine: [] for engine in ENGINES}
            for _ in range(rounds):
                for engine, worker in workers.items():
                    rates[engine].append(worker.rate(workload, settings[engine]))
            versions = [worker.version for worker in workers.values()]
            yield {"case": case, "workload": workload, "rates": rates, "settings": settings, "versions": versions}


def ratio(result):
    ours, *peers = (median(result["rates"][engine]) for engine in ENGINES)
    return ours / max(peers)


def table_row(result):
    cells = [f"{median(rates):.1f} ({min(rates):.0f}–{max(rates):.0f})" for rates in result["rates"].values()]
    return (
        "| "
        + " | ".join([*result["case"].split(":"), WORKLOADS[result["workload"]], *cells])
        + f" | **{ratio(result):.2f}** |"
    )


def processor():
    from llvmlite.binding import get_host_cpu_name

    described = Path("/proc/cpuinfo").read_text() if Path("/proc/cpuinfo").exists() else ""
    name = re.search(r"model name\s*: (.*)", described)
    return f"{name[1] if name else platform.processor()} ({get_host_cpu_name()}, {chosen_set().name} kernels)"


def plot(results, path):
    import matplotlib.pyplot as plt

    figure, panels = plt.subplots(1, len(WORKLOADS), figsize=(11, 3.4), sharey=True, layout="constrained")
    for panel, (workload, title) in zip(panels, WORKLOADS.items(), strict=True):
        shown = [result for result in results if result["workload"] == workload]
        for offset, (engine, colour) in enumerate(zip(ENGINES, ("#1f6fb2", "#8a8a8a", "#c9c9c9"), strict=True)):
            best_peers = [median(result["rates"]["npgpt"]) / ratio(result) for result in shown]
            lengths = [median(result["rates"][engine]) / best for result, best in zip(shown, best_peers, strict=True)]
            bars = panel.barh(
                [n + 0.27 * (offset - 1) for n in range(len(shown))], lengths, 0.25, color=colour, label=engine
            )
            if engine == "npgpt":
                panel.bar_label(bars, fmt="%.2f×", padding=2, fontsize=9)
        panel.set_yticks(range(len(shown)), [result["case"].replace(":", " ") for result in shown])
        panel.set(title=title, xlim=(0, 1.25 * max(map(ratio, results))), ylim=(len(shown) - 0.5, -0.5))
        panel.axvline(1, color="black", linewidth=0.6)
        panel.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("speed, as a multiple of the faster peer's", fontsize=10)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--workloads", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS))
    parser.add_argument("--threads", type=int, default=default_threads())
    parser.add_argument("--rounds", type=int, choices=range(1, 9), default=5)
    parser.add_argument("--write", action="store_true")
    options = parser.parse_args()
    lines = ["| model | weights | workload | " + " | ".join(ENGINES) + " | ratio |", "|---|---|---|--:|--:|--:|--:|"]
    print(*lines, sep="\n")
    results = []
    for case in options.cases:
        for result in measure(
            case, [each for each in WORKLOADS if each in options.workloads], options.threads, options.rounds
        ):
            results.append(result)
            lines.append(table_row(result))
            print(lines[-1], flush=True)
            print("settings:", result["settings"], file=sys.stderr)
    lines += [
        "",
        f"Tokens a second: the median of {options.rounds} rounds, and their range. {options.threads} threads on",
        f"{processor()}; {', '.join(results[0]['versions'])}.",
    ]
    print(*lines[-3:], sep="\n")
    if options.write:
        write_between_marks(DOCS / "performance.md", "peers", "\n".join(lines))
        plot(results, DOCS / "speed.png")


if __name__ == "__main__":
    main()
