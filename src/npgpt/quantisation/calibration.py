"""The tokens that a model is calibrated on, and what each of its matrices sees of them."""

from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from npgpt.architectures.base import Architecture
from npgpt.backends.cache_layout import CacheLayout, cache_format, pages_for
from npgpt.backends.native.backend import NativeBackend
from npgpt.backends.native.team import Team
from npgpt.backends.numpy.backend import NumpyBackend
from npgpt.backends.ops import ModelDims, Stage
from npgpt.backends.step import MAX_ROWS, Backend, Need, Output, Span, State
from npgpt.binding.memory import HELD_OUT_TOKENS, widest_rows
from npgpt.binding.quantised_folder import HeldOut, HeldOutVectors
from npgpt.binding.spec import ModelSpec
from npgpt.errors import InvalidRequest, NpgptError
from npgpt.quantisation.recipe import Effort, Recipe
from npgpt.system.files import read_text
from npgpt.text.tokenizer import Tokenizer, load_tokenizer
from npgpt.weights.projection import Weights

BUILT_IN = Path(__file__).with_name("sample.txt")
_LEAST_FOR_CACHE = 256  # tokens
_LOGIT_ROWS = 32  # in a step, for a row of logits is large
_MOST_SEQUENCES = 32
_MOST_SIDE_BYTES = 300_000_000  # of side streams, for all the tokens to calibrate on
_ENCODER_CUTS = 8  # an encoder gets so many texts for each sequence: the vectors of short ones suffer most
_LEAST_SEQUENCES = 8  # one in so many, at most, is held out
_MOST_CHARACTERS = 8  # of text that is tokenised, for each token wanted


class Sample(NamedTuple):
    """Ids [sequences, tokens], from different places in a text."""

    calibration: np.ndarray
    held_out: np.ndarray  # empty where the model's predictions for them would mean nothing, or nobody will look
    # the held-out ones end to end, as far as the context allows; empty unless they judge the cache
    for_cache: np.ndarray


def take_sample(spec: ModelSpec, recipe: Recipe, hold_out: bool, encoding: str | None = None) -> Sample:
    """Sequences from places spread evenly over the text. Those to calibrate on don't depend on `hold_out`."""
    architecture = spec.architecture
    dims, positions = architecture.dims, architecture.positions
    context = min(dims.context, positions.outputs if positions else dims.short_context or dims.context)
    cuts = 1 if dims.causal else _ENCODER_CUTS
    length = min(recipe.effort.sequence_length // cuts, context)
    affordable = _MOST_SIDE_BYTES // max(1, 4 * length * (widest_rows(architecture) - dims.width))
    wanted = min(recipe.effort.tokens // length, _MOST_SEQUENCES * cuts, max(1, affordable))
    tokenizer = load_tokenizer(spec.metadata_files) if architecture.modality == "text" else None
    if tokenizer is None and recipe.text_file:
        raise InvalidRequest(f"{spec.name} does not read text through a tokenizer: leave out --calibration")
    if tokenizer is not None:
        try:
            file = recipe.text_file or BUILT_IN
            text = read_text(file, encoding=encoding if recipe.text_file else "utf-8")
            ids, apart = _from_text(text, file, tokenizer, dims, recipe.effort, wanted, length)
            apart = apart if spec.has_head or not dims.causal else apart[:0]
            for_cache = _longest_sequences(apart.ravel()[: recipe.effort.cache_tokens if dims.causal else 0], context)
            return Sample(ids, apart if hold_out else apart[:0], for_cache)
        except NpgptError:  # a tokenizer for notes or molecules may not read our text
            if recipe.text_file:
                raise
    ids = np.random.default_rng(0).integers(0, dims.vocab, (wanted, length))
    if tokenizer is not None:
        _add_special_tokens(ids, tokenizer, dims)
    return Sample(ids, ids[:0], ids[:0])


def _longest_sequences(ids: np.ndarray, context: int) -> np.ndarray:
    """Cut ids into sequences as long as the context allows. Too few to judge the int8 KV cache by give none."""
    length = max(1, min(len(ids), context))
    count = len(ids) // length if len(ids) >= _LEAST_FOR_CACHE else 0
    return ids[: count * length].reshape(count, length)


def _add_special_tokens(sequences: np.ndarray, tokenizer: Tokenizer, dims: ModelDims) -> None:
    """Put the tokenizer's start token first in each sequence and, for an encoder, its end token last."""
    length, around = sequences.shape[1], (tokenizer.prepended, [] if dims.causal else tokenizer.appended)
    start, end = ([token for token in tokens if token < dims.vocab][: length - 1] for tokens in around)
    sequences[:, : len(start)] = start
    sequences[:, length - len(end) :] = end


def _from_text(
    text: str, file: Path, tokenizer: Tokenizer, dims: ModelDims, effort: Effort, wanted: int, length: int
) -> tuple[np.ndarray, np.ndarray]:
    """The sequences to calibrate on, and those that are held out."""
    wanted_apart = min(HELD_OUT_TOKENS // length, wanted)
    piece = _MOST_CHARACTERS * length
    if len(text) > piece * (wanted + wanted_apart):
        text = "".join(text[start : start + piece] for start in _spread(len(text) - piece, wanted + wanted_apart))
    ids = np.array([token for token in tokenizer.encode(text, add_special_tokens=False) if token < dims.vocab])
    if len(ids) < (least := min(effort.least_tokens, length) if dims.causal else effort.least_tokens):
        raise InvalidRequest(f"{file} has {len(ids)} tokens; calibration needs at least {least}")
    length = min(length, max(1, len(ids) // _LEAST_SEQUENCES))
    sequences = ids[: len(ids) // length * length].reshape(-1, length)
    _add_special_tokens(sequences, tokenizer, dims)
    apart = _spread(len(sequences), min(wanted_apart, len(sequences) // _LEAST_SEQUENCES))
    others = np.delete(sequences, apart, axis=0)
    return others[_spread(len(others), wanted)], sequences[apart]


def _spread(size: int, count: int) -> np.ndarray:
    """The middles of at most `count` equal stretches of range(size)."""
    count = min(size, count)
    return (2 * np.arange(count) + 1) * size // (2 * count)


def _steps(
    architecture: Architecture,
    stage: Stage,
    weights: Weights,
    inputs: np.ndarray,
    team: Team,
    need: Need,
    kv_cache: str | None = None,
) -> Iterator[Output]:
    """Yield the output of each step of a stage, on ids [sequences, tokens] or rows [sequences, tokens, width]."""
    pages = pages_for(inputs.shape[1])
    layout = CacheLayout.of(
        architecture, cache_format(kv_cache, weights.quantised, weights.cache_check), stage, kind="full"
    ).with_pages(pages)
    tables, size = [range(pages)], _LOGIT_ROWS if Need.LOGITS in need else MAX_ROWS
    size = size if architecture.dims.causal else inputs.shape[1]
    backend: Backend
    if stage.blocks or Need.LOGITS in need:
        backend = NativeBackend(architecture, weights, stage, layout, team)
    else:  # too little work to be worth compiling kernels for
        backend = NumpyBackend(architecture, weights, stage, layout)
    for sequence in inputs:
        for slot in range(0, len(sequence), size):
            rows = sequence[slot : slot + size]
            span = Span(rows.tolist() if stage.embed else rows, slot, slot, tables, len(rows), need, state=State(0, 0))
            yield backend.step([span])


def run_stage(
    architecture: Architecture,
    stage: Stage,
    weights: Weights,
    inputs: np.ndarray,
    team: Team,
    observed: Collection[str] = (),
    kv_cache: str | None = None,
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Run a stage. Returns its output rows, and what went into the `observed` matrices, as [all tokens, inputs].

    Matrices that meet the same rows get the same array.
    """
    if not inputs.size:
        return inputs, {}
    tokens, done = inputs.shape[0] * inputs.shape[1], 0
    hidden, seen = np.empty(0), dict[str, np.ndarray]()
    need = Need.MATRIX_INPUTS if observed else Need.HIDDEN
    for output in _steps(architecture, stage, weights, inputs, team, need, kv_cache):
        hidden = hidden if done else np.empty((tokens, output.hidden.shape[1]), np.float32)
        rows, shared = slice(done, done + len(output.hidden)), dict[int, np.ndarray]()
        hidden[rows], done = output.hidden, rows.stop
        for key, x in (output.matrix_inputs or {}).items():
            if key in observed:
                if key not in seen:
                    seen[key] = shared.setdefault(id(x), np.empty((tokens, x.shape[1]), np.float32))
                seen[key][rows] = x
    return hidden.reshape(*inputs.shape[:2], -1), seen


def log_probabilities(architecture: Architecture, head: Weights, x: np.ndarray, team: Team) -> Iterator[np.ndarray]:
    """Yield each token's predictions, from the last block's output."""
    for output in _steps(architecture, Stage(head=True), head, x, team, Need.LOGITS):
        assert output.logits is not None
        for logits in output.logits:
            shifted = logits - logits.max()
            yield shifted - np.log(np.exp(shifted).sum())


def compare_predictions(reference: Iterable[np.ndarray], other: Iterable[np.ndarray]) -> HeldOut:
    """Compare two models' log probabilities for the same tokens."""
    tokens, divergence, agreed = 0, 0.0, 0
    for log_p, log_q in zip(reference, other, strict=True):
        tokens += 1
        divergence += float((np.exp(log_p) * (log_p - log_q)).sum())
        agreed += int(log_p.argmax() == log_q.argmax())
    return HeldOut(tokens, max(divergence / tokens, 0.0), agreed / tokens)


def compare_vectors(reference: np.ndarray, other: np.ndarray) -> HeldOutVectors:
    """Compare two encoders' final rows [texts, tokens, width], by the mean of each text's."""
    ours, theirs = (rows.mean(1, dtype=np.float64) for rows in (other, reference))
    cosines = np.vecdot(ours, theirs) / np.sqrt(np.vecdot(ours, ours) * np.vecdot(theirs, theirs))
    return HeldOutVectors(len(cosines), float(cosines.mean()), float(cosines.min()))
