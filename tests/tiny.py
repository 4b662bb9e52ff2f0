"""The tiny checkpoints in models/tiny, and what transformers computes from them (see scripts/make_golden.py)."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

MODELS = Path(__file__).parent.parent / "models"
TINY = MODELS / "tiny"
TEXT_MODELS = sorted(path.parent.name for path in TINY.glob("*/golden.npz") if not path.parent.name.startswith("xtts"))


class Golden(NamedTuple):
    prompt: list[int]
    greedy: list[int]  # the continuation of the prompt; it holds no special token
    rows: list[int]  # the places in `ids` whose outputs are recorded
    logits: np.ndarray  # [rows, vocab]
    hidden_states: np.ndarray  # [layers + 1, rows, width]

    @property
    def ids(self):
        return self.prompt + self.greedy


def golden(name):
    with np.load(TINY / name / "golden.npz") as file:
        return Golden(*(file[key].tolist() for key in Golden._fields[:3]), file["logits"], file["hidden_states"])
