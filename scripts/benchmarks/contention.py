"""Decode with a busy process on one core, beside one thread on a quiet machine.

python -m scripts.benchmarks.contention [MODEL]
"""

import subprocess
import sys
from statistics import median

import npgpt
from npgpt.evaluation import benchmark

BUSY = {"free to move": "while True: pass", "pinned": "import os; os.sched_setaffinity(0, [0])\nwhile True: pass"}


def rate(model):
    return benchmark.decode_rate(benchmark.started(model, 1, 16, 128), 128)


def main(name="openai-community/gpt2"):
    plain = {"quant": "int4", "speculate": False}
    with npgpt.load(name, threads=1, **plain) as alone, npgpt.load(name, **plain) as team:
        for label, program in BUSY.items():
            quiet, disturbed = [], []
            for _ in range(5):
                quiet.append(rate(alone))
                with subprocess.Popen([sys.executable, "-c", program]) as busy:
                    try:
                        disturbed.append(rate(team))
                    finally:
                        busy.kill()
            one, all_threads = median(quiet), median(disturbed)
            print(f"busy, {label}: {all_threads:.0f} tokens/s, {all_threads / one:.0%} of one thread's {one:.0f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
