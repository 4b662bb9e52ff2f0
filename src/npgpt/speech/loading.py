"""Loads a speech model from its files."""

import os

from npgpt.architectures.config import Config
from npgpt.architectures.xtts import XTTS
from npgpt.backends import create_backend
from npgpt.backends.step import page_bytes
from npgpt.binding.spec import ModelSpec, open_spec
from npgpt.checkpoints import locate
from npgpt.checkpoints.source import Source
from npgpt.engine.engine import Engine
from npgpt.engine.pages import count_pages
from npgpt.errors import BadCheckpoint, InvalidRequest
from npgpt.loading.load import load_weights
from npgpt.model import check_load_keywords
from npgpt.speech.config import read_config
from npgpt.speech.model import Components, SpeechModel
from npgpt.speech.vocoder import Convolver, NumpyConvolver
from npgpt.speech.voice import Presets, Voice
from npgpt.speech.weights import find_weights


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
    config = read_config({key: value for each in reversed(sources) for key, value in each.config.items()})
    other_weights = next(filter(None, (find_weights(each, progress) for each in sources)), None)
    if other_weights is None and base is not None:
        raise BadCheckpoint(
            f"the base {sources[-1].name} has no text embeddings or vocoder: name a whole XTTS-v2 folder"
        )
    components = Components(other_weights, sources, architecture) if other_weights else None
    weights = load_weights(ModelSpec(source, architecture), quant, threads=threads, progress=progress)

    dims = architecture.dims
    page_size = page_bytes(dims, dims.layers, weights.quantised)
    pages = count_pages(dims, page_size, kv_memory)
    stepper = create_backend(backend, architecture, weights, pages=pages, threads=threads, progress=progress)
    engine = Engine(stepper, dims, pages, page_size=page_size, positions=architecture.max_codes + 1)
    return SpeechModel(source.name, architecture, config, engine, _convolver(backend, threads), components)


def load_preset(
    name: str | None, *, model: str, base: str | None, revision: str | None, nibble_order: str | None
) -> Voice:
    """Read one of a model's preset voices, by default the first, from the file that `load_speech` would use."""
    sources = [locate(model, revision, nibble_order)]
    if base is not None:
        sources.append(locate(base))
    return Presets(sources, width=None).get(name)


def _open(
    model: str | os.PathLike[str], revision: str | None = None, nibble_order: str | None = None
) -> tuple[Source, XTTS]:
    source, architecture = open_spec(model, revision, nibble_order)
    if not isinstance(architecture, XTTS):
        raise InvalidRequest(f"{source.name} is a text model ({source.config['model_type']}); speech needs XTTS-v2")
    return source, architecture


def _convolver(backend: str, threads: int) -> Convolver:
    if backend == "numpy":
        return NumpyConvolver()
    from npgpt.backends.native import convolver

    return convolver.Convolver(threads)
