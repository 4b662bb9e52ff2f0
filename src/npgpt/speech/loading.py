"""Putting a speech model together from its files."""

import os

from npgpt.architectures.config import Config
from npgpt.architectures.xtts import XTTS
from npgpt.backends import create_backend
from npgpt.backends.step import page_bytes
from npgpt.binding.spec import ModelSpec, open_spec
from npgpt.checkpoints.source import Source
from npgpt.engine.engine import Engine
from npgpt.engine.pages import count_pages
from npgpt.errors import NpgptError
from npgpt.loading.load import load_weights
from npgpt.model import check_load_keywords
from npgpt.speech.kit import Kit, find_parts
from npgpt.speech.model import SpeechModel
from npgpt.speech.settings import read_settings
from npgpt.speech.streams import Convolver, NumpyConvolver


def load_speech(
    model: str | os.PathLike[str],
    *,
    base: str | os.PathLike[str] | None = None,
    quant: str | None = None,
    revision: str | None = None,
    nibble_order: str | None = None,
    threads: int | None = None,
    backend: str = "native",
    kv_memory: int | str | None = None,
    progress: bool = False,
) -> SpeechModel:
    """Load XTTS-v2 from a folder or a Hub id. If `model` holds only the GPT, `base` supplies the rest."""
    threads = check_load_keywords(quant, threads, backend, kv_memory)
    source, architecture = _open(model, revision, nibble_order)
    sources = [source]
    if base is not None:
        base_source, whole = _open(base)
        sources.append(base_source)
        unstated = {"num_attention_heads": whole.dims.heads, "max_text_tokens": whole.max_text}  # by an INT4 map
        architecture = XTTS(Config(unstated | dict(source.config)))
    settings = read_settings({key: value for each in reversed(sources) for key, value in each.config.items()})
    parts = next(filter(None, (find_parts(each, progress) for each in sources)), None)
    if parts is None and base is not None:
        raise NpgptError(f"the base {sources[-1].name} has no text embeddings or vocoder: name a whole XTTS-v2 folder")
    kit = Kit(parts, sources, architecture) if parts else None
    weights = load_weights(ModelSpec(source, architecture), quant, threads=threads, progress=progress)

    dims = architecture.dims
    page_size = page_bytes(dims, dims.layers, weights.quantised)
    pages = count_pages(dims, page_size, kv_memory)
    stepper = create_backend(backend, architecture, weights, pages=pages, threads=threads, progress=progress)
    engine = Engine(stepper, dims, pages, page_size=page_size, positions=architecture.max_codes + 1)
    return SpeechModel(source.name, architecture, settings, engine, _convolver(backend, threads), kit)


def _open(
    model: str | os.PathLike[str], revision: str | None = None, nibble_order: str | None = None
) -> tuple[Source, XTTS]:
    source, architecture = open_spec(model, revision, nibble_order)
    if not isinstance(architecture, XTTS):
        raise NpgptError(f"{source.name} is a text model ({source.config['model_type']}); speech needs XTTS-v2")
    return source, architecture


def _convolver(backend: str, threads: int) -> Convolver:
    if backend == "numpy":
        return NumpyConvolver()
    from npgpt.backends.native import convolver

    return convolver.Convolver(threads)
