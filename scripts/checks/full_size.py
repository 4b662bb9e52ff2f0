"""Load a full-size checkpoint of random weights with --quant int4, generate, and report the cost.

    python -m scripts.checks.full_size codegen-16b --folder DIR
    python -m scripts.checks.full_size neox-80 --layers 51 --reflink --folder DIR_ON_XFS

It fails if a tensor reads back wrong, or if peak memory is more than 3 GB over the quantised size.
"""

import argparse
import json
import math
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np

import npgpt
from npgpt.checkpoints.locating import locate
from npgpt.system.host import peak_memory
from tests.support.random_checkpoint import GEOMETRIES, RandomCheckpoint

GB, GIB = 10**9, 1 << 30
ALLOWANCE = 3 * GB
PROMPT_TOKENS, NEW_TOKENS = 64, 17


def check_reading(checkpoint, folder):
    """Compare the first, middle and last row of every tensor with what was written."""
    tensors, offsets, filled = locate(folder).tensors(), [], Counter()
    for name, shape in checkpoint.shapes.items():
        length = math.prod(shape[1:])
        for row in (0, shape[0] // 2, shape[0] - 1):
            written = checkpoint.values(name, row * length, (row + 1) * length)
            if not np.array_equal(tensors[name].rows(row, row + 1).ravel(), written):
                sys.exit(f"row {row} of {name} reads back wrong")
        offsets.append(filled[checkpoint.shards[name]])  # a shard holds its tensors in this order
        filled[checkpoint.shards[name]] += 2 * math.prod(shape)
    return {f"tensors_past_{size}_gib": sum(offset >= size * GIB for offset in offsets) for size in (2, 4)}


def measure(folder, backend):
    """Runs in a process of its own, so that the peak is the model's alone."""
    started = time.perf_counter()
    with npgpt.load(folder, quant="int4", backend=backend, progress=sys.stderr.isatty()) as model:
        loaded = time.perf_counter()
        if not np.isfinite(model.logits([1, 2, 3])).all():  # this also compiles the kernels, and maps the weights
            sys.exit("the logits are not finite")
        times = [time.perf_counter()]
        prompt = list(range(100, 100 + PROMPT_TOKENS))
        times += [time.perf_counter() for _ in model.stream(prompt, max_tokens=NEW_TOKENS, ignore_eos=True, seed=0)]
        figures = {
            "load_s": loaded - started,
            "quantised_gb": model.runtime.engine.backend.weights.nbytes / GB,
            "peak_gb": peak_memory() / GB,
            "prefill_tokens_per_s": PROMPT_TOKENS / (times[1] - times[0]),
            "decode_tokens_per_s": (len(times) - 2) / (times[-1] - times[1]),
        }
    print(json.dumps({name: round(value, 3) for name, value in figures.items()}))


def run(arguments, work):
    checkpoint, folder = RandomCheckpoint(arguments.geometry, arguments.layers, arguments.narrow), work / "checkpoint"
    parameters = sum(map(math.prod, checkpoint.shapes.values()))
    needed = parameters * (0.7 + (0.1 if arguments.reflink else 2))  # the quantised copy, and the shards
    if (free := shutil.disk_usage(work).free) < needed:
        sys.exit(f"this needs {needed / GB:.0f} GB of disk, and {free / GB:.0f} GB is free: see --layers and --reflink")
    started = time.perf_counter()
    checkpoint.write(folder, arguments.reflink)
    report = {"geometry": arguments.geometry, "layers": checkpoint.config["num_hidden_layers"]}
    report |= {"published_gb": round(2 * parameters / GB, 2), "write_s": round(time.perf_counter() - started)}
    report |= check_reading(checkpoint, folder)
    print(json.dumps(report), file=sys.stderr, flush=True)
    command = [sys.executable, "-m", __spec__.name, arguments.geometry]
    command += ["--backend", arguments.backend, "--measure", folder]
    child = subprocess.run(command, env=os.environ | {"NPGPT_CACHE": str(work / "cache")}, stdout=subprocess.PIPE)
    if child.returncode:
        sys.exit(f"loading or generating failed with status {child.returncode}")
    return report | json.loads(child.stdout)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("geometry", choices=GEOMETRIES)
    parser.add_argument("--layers", type=int, help="keep only the first so many")
    parser.add_argument("--narrow", type=int, default=1, choices=[1, 2, 4, 8], help="divide the width, for a quick try")
    parser.add_argument("--folder", type=Path, help="where to make the working folder; it must be on a disk")
    parser.add_argument("--reflink", action="store_true", help="let the shards share blocks, on XFS or Btrfs")
    parser.add_argument("--keep", action="store_true", help="keep the checkpoint and its quantised cache")
    parser.add_argument("--backend", default="native")
    parser.add_argument("--measure", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        return measure(arguments.measure, arguments.backend)
    if arguments.folder:
        arguments.folder.mkdir(parents=True, exist_ok=True)
    work = Path(tempfile.mkdtemp(prefix=f"{arguments.geometry}-", dir=arguments.folder))
    try:
        report = run(arguments, work)
    finally:
        if arguments.keep:
            print(
                f"kept: NPGPT_CACHE={work / 'cache'} npgpt bench --quant int4 -m {work / 'checkpoint'}", file=sys.stderr
            )
        else:
            shutil.rmtree(work)
    print(json.dumps(report))
    over = report["peak_gb"] - report["quantised_gb"]
    return f"peak memory is {over:.1f} GB over the quantised size" if over * GB > ALLOWANCE else None


if __name__ == "__main__":
    sys.exit(main())
