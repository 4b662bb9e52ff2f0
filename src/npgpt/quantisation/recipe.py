"""How a model is to be quantised."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from npgpt.binding import quantised_folder
from npgpt.checkpoints.source import Source

METHOD = 1  # raise it when the same recipe comes to give other weights


@dataclass(frozen=True)
class Recipe:
    quant: str
    thorough: bool = False
    text_file: Path | None = None  # to calibrate on, in place of the built-in text

    @property
    def tokens(self) -> int:
        """About how many to calibrate on."""
        return 8192 if self.thorough else 1024

    @property
    def gptq_span(self) -> int:
        """How many inputs GPTQ treats together, which bounds its memory and time; 0 for rounding to nearest."""
        return 4096 if self.thorough and self.quant == "int4" else 0

    def key(self, source: Source, ids: np.ndarray | None = None) -> str:
        """A hash of all that decides the quantised weights."""
        facts = [source.fingerprint(), dict(source.config), self.quant, self.thorough, quantised_folder.VERSION, METHOD]
        text = json.dumps([facts, None if ids is None else ids.tolist()], default=str)
        return hashlib.sha256(text.encode()).hexdigest()[:20]
