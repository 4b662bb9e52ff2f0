"""Records what a release promises, for tests/release: its public interface, and results that must not change.

    git worktree add /tmp/release COMMIT
    PYTHONPATH=/tmp/release/src python -m scripts.goldens.record_release

The interface is added to what earlier releases recorded. The other files are written only where they are missing.
"""

import json
import tempfile
from pathlib import Path

import numpy as np

import npgpt
from tests.release import observe
from tests.support.tiny import TEXT_MODELS, TINY, golden


def record_bulk_job(folder):
    """The state and the whole output of a finished job."""
    with tempfile.TemporaryDirectory() as scratch:
        output = Path(scratch, "out.jsonl")
        observe.run_bulk_job(TINY / "gpt2", output)
        state = json.loads(Path(f"{output}.state.json").read_text())
        state["model"]["name"] = "gpt2"
        (folder / "out.jsonl.state.json").write_text(json.dumps(state, indent=2) + "\n")
        (folder / "out.jsonl").write_bytes(output.read_bytes())


def main():
    known = observe.INTERFACE.read_text().splitlines() if observe.INTERFACE.exists() else []
    observe.INTERFACE.write_text("\n".join(sorted({*known, *observe.interface()})) + "\n")
    if not observe.TOKENS.exists():
        lines = [f"{json.dumps(name)}: {json.dumps(observe.seeded_tokens(name))}" for name in TEXT_MODELS]
        observe.TOKENS.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    if not observe.LOGITS.exists():
        with npgpt.load(observe.QUANTISED_FOLDER) as model:
            np.save(observe.LOGITS, model.logits(golden("gpt2").ids)[::4])
    if not (observe.BULK_JOB / "out.jsonl").exists():
        record_bulk_job(observe.BULK_JOB)


if __name__ == "__main__":
    main()
