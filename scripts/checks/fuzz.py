"""Coverage-guided fuzzing of npgpt's parsers, under caps on memory and time. Needs `pip install atheris`.

    python -m scripts.checks.fuzz [TARGET...] [--seconds 20] [--backend numpy]

Each target runs in a process of its own. An input that crashes, hangs, takes too much memory or raises anything but an
NpgptError is kept in the --findings folder; `--replay FILE` runs it again.
"""

import argparse
import importlib
import logging
import os
import pkgutil
import random
import re
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import atheris

MEMORY_MB = 2048
SECONDS_AN_INPUT = 10
WATCHED = ("system", "checkpoints", "architectures", "binding", "loading", "inspection", "bulk", "speech")


def fuzz(name, options):
    with atheris.instrument_imports(include=["npgpt"], enable_loader_override=False):
        for module in pkgutil.walk_packages(importlib.import_module("npgpt").__path__, "npgpt."):
            if module.name.split(".")[1] in WATCHED:
                importlib.import_module(module.name)
    from tests.checkpoints.targets import make_target, mutated

    def mutate(data, limit, seed):
        generator = random.Random(seed)
        return mutated(bytes(data), generator)[:limit] if generator.random() < 0.6 else atheris.Mutate(data, limit)

    logging.disable()
    model, corpus = Path(tempfile.mkdtemp()), Path(tempfile.mkdtemp())
    target = make_target(name, model, options.backend)
    if not target.works(target.seed):
        sys.exit("the undamaged input does not work")
    (corpus / "seed").write_bytes(target.seed)
    resource.setrlimit(resource.RLIMIT_DATA, (2 * MEMORY_MB << 20,) * 2)  # memory that is claimed but not yet touched
    flags = {
        "max_total_time": options.seconds,
        "timeout": SECONDS_AN_INPUT,
        "rss_limit_mb": MEMORY_MB,
        "max_len": len(target.seed) + 8192,
        "artifact_prefix": options.findings / f"{name}-",
        "print_final_stats": 1,
    }
    arguments = [sys.argv[0], *(f"-{key}={value}" for key, value in flags.items()), options.replay or str(corpus)]
    atheris.Setup(arguments, target.works, custom_mutator=mutate)
    atheris.Fuzz()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("targets", nargs="*")
    parser.add_argument("--seconds", type=int, default=20)
    parser.add_argument("--backend", default="numpy")
    parser.add_argument("--findings", type=Path, default=Path(tempfile.gettempdir()) / "npgpt-findings")
    parser.add_argument("--replay")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        return fuzz(options.child, options)
    from tests.checkpoints.targets import TARGETS

    options.findings.mkdir(exist_ok=True)
    failed = False
    for name in options.targets or TARGETS:
        with tempfile.TemporaryDirectory() as scratch:  # libFuzzer ends its process with no cleaning up
            command = [sys.executable, "-m", __spec__.name, *sys.argv[1:], f"--findings={options.findings}"]
            environment = os.environ | {"TMPDIR": scratch, "HF_HUB_OFFLINE": "1"}
            run = subprocess.run([*command, f"--child={name}"], env=environment, capture_output=True, errors="replace")
        if run.returncode:
            failed = True
            print(f"{name}: FAILED\n{run.stdout[-3000:]}{run.stderr[-1000:]}", flush=True)
        else:
            inputs = re.search(r"number_of_executed_units: (\d+)", run.stderr)
            print(f"{name}: nothing found in {inputs[1] if inputs else 1} inputs", flush=True)
    return failed


if __name__ == "__main__":
    sys.exit(main())
