"""npgpt's embeddings beside sentence-transformers and ONNX Runtime, in interleaved runs on the same cores.

    python -m scripts.benchmarks.encoders wikitext-2-test.txt [--passages 2000]

A passage is a line of the file, so headings and paragraphs are mixed. Each peer first tries its batch sizes and
graphs, and keeps its fastest. Then the engines take turns.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import numpy as np

from npgpt.system.host import default_threads
from scripts.benchmarks.environments import command

ENGINES = [
    ("npgpt", "float"),
    ("npgpt", "int8"),
    ("sentence-transformers", "float"),
    ("onnxruntime", "float"),
    ("onnxruntime", "int8"),
]
QUIET = {"ORT_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "TQDM_DISABLE": "1"}
FIRST_VECTOR = """
import re, sys, npgpt
npgpt.load(sys.argv[1], quant=sys.argv[2] or None).embed(["A first text."])
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1], flush=True)
"""


class Worker:
    def __init__(self, stack, engine, kind, options, file):
        python = sys.executable if engine == "npgpt" else options.peer_python or command("encoders")[0]
        script = Path(__file__).with_name("peers") / "encoder_peer.py"
        arguments = [python, script, engine, kind, str(options.threads), options.model, options.onnx, file]
        log = stack.enter_context(open(file.with_name(f"{engine}-{kind}.log"), "w+"))  # noqa: SIM115
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log, "text": True, "bufsize": 1}
        self._process = stack.enter_context(subprocess.Popen(arguments, env=os.environ | QUIET, **pipes))
        self._log = Path(log.name)
        hello = self._read()
        self.settings, self.name = hello["settings"], f"{engine} {hello['version']}, {kind}"

    def ask(self, workload, setting):
        time.sleep(0.05)  # the last engine's threads stop spinning
        print(workload, setting, file=self._process.stdin)
        return self._read()

    def fastest(self, workload, settings, tries):
        return min(settings, key=lambda setting: min(self.ask(workload, setting) for _ in range(tries)))

    def _read(self):
        return json.loads(self._process.stdout.readline() or sys.exit(self._log.read_text()))


def first_vector(model, quant):
    """The seconds from a process's start to its first vector, and its peak memory in MB. It needs Linux."""
    start = time.perf_counter()
    with subprocess.Popen([sys.executable, "-c", FIRST_VECTOR, model, quant], stdout=subprocess.PIPE) as process:
        kilobytes = int(process.stdout.readline())
        return time.perf_counter() - start, kilobytes * 1024e-6


def compare(workers, passages, rounds):
    settings = {
        worker: {
            "passages": worker.fastest("trial", worker.settings, min(rounds, 2)),
            "query": worker.fastest("query", [each for each in worker.settings if each.endswith(("=1", "default"))], 1),
        }
        for worker in workers
    }
    times = {(worker, workload): [] for workload in ("passages", "query") for worker in workers}
    for _ in range(rounds):
        for (worker, workload), each in times.items():
            each.append(worker.ask(workload, settings[worker][workload]))
    vectors = [np.array(worker.ask("vectors", settings[worker]["passages"])) for worker in workers]
    print("| engine | setting | passages/s | a query, ms | least cosine with npgpt's exact |\n|---|---|---|---|---|")
    for worker, own in zip(workers, vectors, strict=True):
        rate, query = passages / median(times[worker, "passages"]), 1000 * median(times[worker, "query"])
        cosine = (own * vectors[0]).sum(1).min()
        print(f"| {worker.name} | {settings[worker]['passages']} | {rate:.0f} | {query:.2f} | {cosine:.4f} |")
    if len(workers) == len(ENGINES):
        exact, int8, *floats, their_int8 = (median(times[worker, "passages"]) for worker in workers)
        print(f"\nOver the faster float path: exact {min(floats) / exact:.2f}x, int8 {min(floats) / int8:.2f}x.")
        print(f"Over ONNX Runtime's int8: {their_int8 / int8:.2f}x.")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("--passages", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=default_threads())
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2", help="one that pools by the mean")
    parser.add_argument("--onnx", default="Xenova/all-MiniLM-L6-v2", help="its export, which has onnx/model.onnx")
    parser.add_argument("--peer-python", help="has sentence-transformers, onnx and onnxruntime; or else one is set up")
    parser.add_argument("--alone", action="store_true", help="leave the peers out")
    options = parser.parse_args()
    passages = [line.strip() for line in options.text.read_text("utf-8").splitlines() if line.strip()]
    passages = passages[: options.passages]
    print(f"{len(passages)} passages of {np.mean([len(each) for each in passages]):.0f} characters on average\n")
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        file = Path(folder, "passages.json")
        file.write_text(json.dumps(passages))
        engines = ENGINES[:2] if options.alone else ENGINES
        compare([Worker(stack, *engine, options, file) for engine in engines], len(passages), options.rounds)
    for quant in ("", "int8"):
        seconds, memory = np.median([first_vector(options.model, quant) for _ in range(options.rounds)], axis=0)
        print(f"A warm process's first vector, {quant or 'exact'}: {seconds:.2f} s, {memory:.0f} MB")


if __name__ == "__main__":
    main()
