"""How a model is to be quantised."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from npgpt.binding import quantised_folder
from npgpt.binding.memory import HELD_OUT_TOKENS
from npgpt.binding.spec import ModelSpec
from npgpt.checkpoints.store import CHAT_TEMPLATE_FILES, TOKENIZER_FILES
from npgpt.text.tokenizer_files import tokenizer_origin

METHODS = {"int8": 3, "int4": 4}  # raise one when its recipes come to give other weights, or another default KV cache


class Effort(NamedTuple):
    tokens: int  # to calibrate on, at most
    sequence_length: int
    least_tokens: int  # that a text must have
    smoothing: float  # the power of each input's spread that moves into the weights, whose errors it then magnifies
    gptq_span: int = 0  # inputs that GPTQ treats together, which bounds its memory and time; 0 for rounding to nearest
    trials: int = 4  # scales that each group of INT4 weights tries
    optional_steps: bool = False  # whether to try those that help some models and harm others
    cache_tokens: int = 0  # held-out tokens, at most, on which the int8 KV cache is judged


_EFFORTS = {
    ("int8", False): Effort(1024, sequence_length=128, least_tokens=128, smoothing=0.5),
    ("int8", True): Effort(8192, sequence_length=512, least_tokens=256, smoothing=0.5),
    ("int4", False): Effort(
        1024, sequence_length=128, least_tokens=128, smoothing=0.42, gptq_span=128, cache_tokens=384
    ),
    ("int4", True): Effort(
        16384,
        sequence_length=512,
        least_tokens=256,
        smoothing=0.42,
        gptq_span=4096,
        trials=16,
        optional_steps=True,
        cache_tokens=HELD_OUT_TOKENS,
    ),
}


@dataclass(frozen=True)
class Recipe:
    quant: str
    thorough: bool = False
    text_file: Path | None = None  # to calibrate on, in place of the built-in text

    @property
    def effort(self) -> Effort:
        return _EFFORTS[self.quant, self.thorough]

    def key(self, spec: ModelSpec, *ids: np.ndarray) -> str:
        """A hash of all that decides the quantised weights."""
        versions = quantised_folder.VERSION, METHODS[self.quant]
        facts = [spec.fingerprint(), dict(spec.config), self.quant, self.thorough, *versions]
        tokenizer = {
            name: hashlib.sha256(data).hexdigest()
            for name, data in sorted(used_files(spec).items())
            if name in TOKENIZER_FILES and name not in CHAT_TEMPLATE_FILES
        }
        text = json.dumps([facts, tokenizer, [each.tolist() for each in ids]], default=str)
        return hashlib.sha256(text.encode()).hexdigest()[:20]


def used_files(spec: ModelSpec) -> dict[str, bytes]:
    """A model's metadata files, without those that its tokenizer has no use for."""
    origin = tokenizer_origin(spec.metadata_files)
    spare = {"vocab.json": (), None: ("merges.txt",)}.get(origin, ("vocab.json", "merges.txt"))
    if spec.config.get("model_type") == "xtts":  # whose vocab.json is a whole tokenizer
        spare = ("merges.txt",)
    return {name: data for name, data in spec.metadata_files.items() if name not in spare}
