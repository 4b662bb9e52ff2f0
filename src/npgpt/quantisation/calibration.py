"""The tokens that a model is calibrated on, and what each of its matrices sees of them."""

from contextlib import closing, suppress
from pathlib import Path

import numpy as np

from npgpt.architectures.base import Architecture
from npgpt.backends.cache_layout import CacheLayout, cache_format, pages_for
from npgpt.backends.native.backend import NativeBackend
from npgpt.backends.native.team import Team
from npgpt.backends.numpy.backend import NumpyBackend
from npgpt.backends.ops import Stage
from npgpt.backends.step import MAX_ROWS, Backend, Need, Span
from npgpt.binding.spec import ModelSpec
from npgpt.errors import InvalidRequest, NpgptError
from npgpt.system.files import read_text
from npgpt.text.tokenizer import Tokenizer, load_tokenizer
from npgpt.weights.projection import Weights

BUILT_IN = Path(__file__).with_name("sample.txt")
_WINDOW_CHARACTERS = 16 * MAX_ROWS  # enough for a sequence in any tokenizer


def sample_ids(spec: ModelSpec, tokens: int, text_file: Path | None = None) -> np.ndarray:
    """[sequences, length]: at most about `tokens` ids, from places spread evenly over the text."""
    architecture = spec.architecture
    dims, positions = architecture.dims, architecture.positions
    length = min(MAX_ROWS, tokens // 8, dims.context, positions.outputs if positions else MAX_ROWS)
    sequences = min(tokens // length, 32)
    tokenizer = load_tokenizer(spec.source.small_files) if architecture.modality == "text" else None
    if text_file:
        if tokenizer is None:
            raise InvalidRequest(f"{spec.source.name} does not read text through a tokenizer: leave out --calibration")
        return _from_text(text_file, tokenizer, dims.vocab, sequences, length)
    if tokenizer is not None:
        with suppress(NpgptError):  # a tokenizer for notes or molecules may not read our text
            return _from_text(BUILT_IN, tokenizer, dims.vocab, sequences, length)
    return np.random.default_rng(0).integers(0, dims.vocab, (sequences, length))


def _from_text(file: Path, tokenizer: Tokenizer, vocab: int, sequences: int, length: int) -> np.ndarray:
    text = read_text(file)
    if len(text) > sequences * _WINDOW_CHARACTERS:
        starts = np.linspace(0, len(text) - _WINDOW_CHARACTERS, sequences).astype(int)
        text = "".join(text[start : start + _WINDOW_CHARACTERS] for start in starts)
    ids = np.array([token for token in tokenizer.encode(text, add_special_tokens=False) if token < vocab])
    if len(ids) < length:
        raise InvalidRequest(f"{file} has {len(ids)} tokens; calibration needs at least {length}")
    starts = np.linspace(0, len(ids) - length, min(sequences, len(ids) // length)).astype(int)
    return ids[starts[:, None] + np.arange(length)]


def run_stage(
    architecture: Architecture, stage: Stage, weights: Weights, inputs: np.ndarray, threads: int, observe: bool = False
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Run a stage on ids [sequences, tokens], or on rows [sequences, tokens, width].

    Returns its hidden states and, with `observe`, what went into each matrix, as [all tokens, inputs].
    """
    sequences, tokens = inputs.shape[:2]
    layout = CacheLayout.of(architecture, cache_format(None, weights.quantised), stage)
    pages = range(pages_for(tokens))
    need = Need.MATRIX_INPUTS if observe else Need.HIDDEN
    backend: Backend
    if stage.blocks:
        backend = NativeBackend(architecture, weights, stage, layout, len(pages), Team(threads))
    else:  # too little work to be worth compiling kernels for
        backend = NumpyBackend(architecture, weights, stage, layout, len(pages))
    hidden, seen = [], dict[str, np.ndarray]()
    with closing(backend):
        for n, rows in enumerate(inputs):
            output = backend.step([Span(rows.tolist() if stage.embed else rows, 0, 0, pages, tokens, need)])
            hidden.append(output.hidden.copy())
            for key, x in (output.matrix_inputs or {}).items():
                if key not in seen:
                    seen[key] = np.empty((sequences * tokens, x.shape[1]), np.float32)
                seen[key][n * tokens : (n + 1) * tokens] = x
    return np.stack(hidden), seen
