"""Has a release store quantised folders, bulk jobs and a voice, which tests/release then opens with today's code.

    git worktree add /tmp/release COMMIT
    PYTHONPATH=/tmp/release/src python -m scripts.goldens.record_release COMMIT [--without JOB...]

It also adds the seeded tokens of each tiny model that has none yet. Jobs with flags that the release lacks are left out
with --without.
"""

import argparse
import json
import shutil
import tempfile
from contextlib import chdir
from pathlib import Path

import numpy as np

import npgpt
from tests.release import samples
from tests.speech import recipe

TINY = samples.MODELS / "tiny"


def record_folders(release):
    for precision, name in samples.PRECISIONS.items():
        with chdir(TINY):
            samples.run("quantize", name, "-o", release / precision, "--quant", precision, "--fast")
        with npgpt.load(release / precision, backend="numpy") as model:
            np.save(release / f"{precision}.npy", model.logits(samples.IDS)[samples.ROWS])


def record_jobs(release, names):
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        samples.copy_models(release, Path(scratch))
        for name in names:
            samples.run_job(name)
            state = Path(f"{name}.jsonl.state.json").read_text()
            for placeholder, fingerprint in samples.fingerprints(Path(scratch)).items():
                state = state.replace(fingerprint, placeholder)
            (release / f"{name}.jsonl.state.json").write_text(state)
            shutil.copy(f"{name}.jsonl", release)


def record_tokens(path):
    tokens = json.loads(path.read_text())
    for golden in sorted(TINY.glob("*/golden.npz")):
        if (name := golden.parent.name) not in tokens and not name.startswith("xtts"):
            tokens[name] = samples.seeded_tokens(name, np.load(golden)["prompt"].tolist())
    path.write_text("{\n" + ",\n".join(f'"{name}": {json.dumps(each)}' for name, each in tokens.items()) + "\n}\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("commit")
    parser.add_argument("--without", nargs="+", default=[], choices=samples.JOBS)
    options = parser.parse_args()
    release = samples.STORED / options.commit
    release.mkdir()
    record_folders(release)
    record_jobs(release, [name for name in samples.JOBS if name not in options.without])
    npgpt.Voice(recipe.noise("latents", (32, 4)), recipe.noise("speaker", (512,))).save(release / "sample.voice")
    record_tokens(samples.STORED / "seeded_tokens.json")


if __name__ == "__main__":
    main()
