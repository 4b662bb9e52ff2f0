"""The tokens that a model is calibrated on, and what each of its matrices sees of them."""

from collections.abc import Collection, Iterator
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import numpy as np

from npgpt.architectures.base import Architecture
from npgpt.backends.cache_layout import CacheLayout, cache_format, pages_for
from npgpt.backends.native.backend import NativeBackend
from npgpt.backends.native.team import Team
from npgpt.backends.numpy.backend import NumpyBackend
from npgpt.backends.ops import Stage
from npgpt.backends.step import MAX_ROWS, Backend, Need, Output, Span
from npgpt.binding.spec import ModelSpec
from npgpt.errors import InvalidRequest, NpgptError
from npgpt.quantisation.recipe import Effort, Recipe
from npgpt.system.files import read_text
from npgpt.text.tokenizer import Tokenizer, load_tokenizer
from npgpt.weights.projection import Weights

BUILT_IN = Path(__file__).with_name("sample.txt")
_HELD_OUT_TOKENS = 2048
_MOST_SEQUENCES = 32
_LEAST_SEQUENCES = 8  # one in so many, at most, is held out
_MOST_CHARACTERS = 8  # of text that is tokenised, for each token wanted


class Sample(NamedTuple):
    """Ids [sequences, tokens], from different places in a text."""

    calibration: np.ndarray
    held_out: np.ndarray  # empty where the model's predictions for them would mean nothing, or nobody will look


def take_sample(spec: ModelSpec, recipe: Recipe, hold_out: bool, encoding: str | None = None) -> Sample:
    """Sequences from places spread evenly over the text. Those to calibrate on don't depend on `hold_out`."""
    architecture = spec.architecture
    dims, positions = architecture.dims, architecture.positions
    context = positions.outputs if positions else dims.short_context or dims.context
    length = min(recipe.effort.sequence_length, dims.context, context)
    tokenizer = load_tokenizer(spec.metadata_files) if architecture.modality == "text" else None
    if tokenizer is None and recipe.text_file:
        raise InvalidRequest(f"{spec.name} does not read text through a tokenizer: leave out --calibration")
    if tokenizer is not None:
        try:
            file = recipe.text_file or BUILT_IN
            text = read_text(file, encoding=encoding if recipe.text_file else "utf-8")
            sample = _from_text(text, file, tokenizer, dims.vocab, recipe.effort, length)
            return sample if hold_out and spec.has_head else sample._replace(held_out=sample.held_out[:0])
        except NpgptError:  # a tokenizer for notes or molecules may not read our text
            if recipe.text_file:
                raise
    ids = np.random.default_rng(0).integers(
        0, dims.vocab, (min(recipe.effort.tokens // length, _MOST_SEQUENCES), length)
    )
    if tokenizer is not None:
        _start_each(ids, tokenizer, dims.vocab)
    return Sample(ids, ids[:0])


def _start_each(sequences: np.ndarray, tokenizer: Tokenizer, vocab: int) -> None:
    """Put the tokenizer's start token first in each sequence, as every prompt has it."""
    start = [token for token in tokenizer.prepended if token < vocab][: sequences.shape[1] - 1]
    sequences[:, : len(start)] = start


def _from_text(text: str, file: Path, tokenizer: Tokenizer, vocab: int, effort: Effort, length: int) -> Sample:
    wanted = min(effort.tokens // length, _MOST_SEQUENCES)
    wanted_apart = min(_HELD_OUT_TOKENS // length, wanted)
    piece = _MOST_CHARACTERS * length
    if len(text) > piece * (wanted + wanted_apart):
        text = "".join(text[start : start + piece] for start in _spread(len(text) - piece, wanted + wanted_apart))
    ids = np.array([token for token in tokenizer.encode(text, add_special_tokens=False) if token < vocab])
    if len(ids) < (least := min(effort.least_tokens, length)):
        raise InvalidRequest(f"{file} has {len(ids)} tokens; calibration needs at least {least}")
    length = min(length, max(1, len(ids) // _LEAST_SEQUENCES))
    sequences = ids[: len(ids) // length * length].reshape(-1, length)
    _start_each(sequences, tokenizer, vocab)
    apart = _spread(len(sequences), min(wanted_apart, len(sequences) // _LEAST_SEQUENCES))
    others = np.delete(sequences, apart, axis=0)
    return Sample(others[_spread(len(others), wanted)], sequences[apart])


def _spread(size: int, count: int) -> np.ndarray:
    """The middles of at most `count` equal stretches of range(size)."""
    count = min(size, count)
    return (2 * np.arange(count) + 1) * size // (2 * count)


def steps(
    architecture: Architecture, stage: Stage, weights: Weights, inputs: np.ndarray, threads: int, need: Need
) -> Iterator[Output]:
    """Yield the output of each step of a stage, on ids [sequences, tokens] or rows [sequences, tokens, width]."""
    pages = pages_for(inputs.shape[1])
    layout = CacheLayout.of(architecture, cache_format(None, weights.quantised), stage, kind="full").with_pages(pages)
    tables = [range(pages)]
    backend: Backend
    if stage.blocks or Need.LOGITS in need:
        backend = NativeBackend(architecture, weights, stage, layout, Team(threads))
    else:  # too little work to be worth compiling kernels for
        backend = NumpyBackend(architecture, weights, stage, layout)
    with closing(backend):
        for sequence in inputs:
            for slot in range(0, len(sequence), MAX_ROWS):
                rows = sequence[slot : slot + MAX_ROWS]
                yield backend.step([Span(rows.tolist() if stage.embed else rows, slot, slot, tables, len(rows), need)])


def run_stage(
    architecture: Architecture,
    stage: Stage,
    weights: Weights,
    inputs: np.ndarray,
    threads: int,
    observed: Collection[str] = (),
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Run a stage. Returns its hidden states, and what went into the `observed` matrices, as [all tokens, inputs].

    Matrices that meet the same rows get the same array.
    """
    if not inputs.size:
        return inputs, {}
    tokens, done = inputs.shape[0] * inputs.shape[1], 0
    hidden, seen = np.empty((tokens, architecture.dims.width), np.float32), dict[str, np.ndarray]()
    for output in steps(architecture, stage, weights, inputs, threads, Need.MATRIX_INPUTS if observed else Need.HIDDEN):
        rows, shared = slice(done, done + len(output.hidden)), dict[int, np.ndarray]()
        hidden[rows], done = output.hidden, rows.stop
        for key, x in (output.matrix_inputs or {}).items():
            if key in observed:
                if key not in seen:
                    seen[key] = shared.setdefault(id(x), np.empty((tokens, x.shape[1]), np.float32))
                seen[key][rows] = x
    return hidden.reshape(*inputs.shape[:2], -1), seen
