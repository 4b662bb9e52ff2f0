"""The tokens that a model is calibrated on."""

from contextlib import suppress
from pathlib import Path

import numpy as np

from npgpt.backends.step import MAX_ROWS
from npgpt.errors import NpgptError
from npgpt.files import read_text
from npgpt.loading.blueprint import Blueprint
from npgpt.text.tokenizer import Tokenizer, load_tokenizer

BUILT_IN = Path(__file__).with_name("sample.txt")
_WINDOW_CHARACTERS = 16 * MAX_ROWS  # enough for a sequence in any tokenizer


def sample_ids(blueprint: Blueprint, tokens: int, text_file: Path | None = None) -> np.ndarray:
    """[sequences, length]: at most about `tokens` ids, from places spread evenly over the text."""
    architecture = blueprint.architecture
    geometry, positions = architecture.geometry, architecture.positions
    length = min(MAX_ROWS, tokens // 8, geometry.context, positions.outputs if positions else MAX_ROWS)
    sequences = min(tokens // length, 32)
    speech = blueprint.source.config.get("model_type") == "xtts"  # its ids are audio codes
    tokenizer = None if speech else load_tokenizer(blueprint.source.small_files())
    if text_file:
        if tokenizer is None:
            raise NpgptError(f"{blueprint.source.name} does not read text through a tokenizer: leave out --calibration")
        return _from_text(text_file, tokenizer, geometry.vocab, sequences, length)
    if tokenizer is not None:
        with suppress(NpgptError):  # a tokenizer for notes or molecules may not read our text
            return _from_text(BUILT_IN, tokenizer, geometry.vocab, sequences, length)
    return np.random.default_rng(0).integers(0, geometry.vocab, (sequences, length))


def _from_text(file: Path, tokenizer: Tokenizer, vocab: int, sequences: int, length: int) -> np.ndarray:
    text = read_text(file)
    if len(text) > sequences * _WINDOW_CHARACTERS:
        starts = np.linspace(0, len(text) - _WINDOW_CHARACTERS, sequences).astype(int)
        text = "".join(text[start : start + _WINDOW_CHARACTERS] for start in starts)
    ids = np.array([token for token in tokenizer.encode(text, add_special_tokens=False) if token < vocab])
    if len(ids) < length:
        raise NpgptError(f"{file} has {len(ids)} tokens; calibration needs at least {length}")
    starts = np.linspace(0, len(ids) - length, min(sequences, len(ids) // length)).astype(int)
    return ids[starts[:, None] + np.arange(length)]
