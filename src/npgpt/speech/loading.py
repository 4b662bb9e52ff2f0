"""Loads a speech model from its files."""

import os
from dataclasses import replace
from typing import Literal

from npgpt.architectures.config import Config
from npgpt.architectures.xtts import XTTS
from npgpt.backends.native.convolver import NativeConvolver
from npgpt.binding.spec import ModelSpec, open_spec
from npgpt.errors import BadCheckpoint, InvalidRequest
from npgpt.loading.load import build_engine
from npgpt.loading.options import LoadOptions
from npgpt.speech.config import SpeechConfig
from npgpt.speech.model import Components, SpeechModel
from npgpt.speech.vocoder import NumpyConvolver
from npgpt.speech.weights import find_weights
from npgpt.system.progress import Listener, takes_listener


@takes_listener
def load_speech(
    model: str | os.PathLike[str],
    *,
    base: str | os.PathLike[str] | None = None,
    quant: Literal["int8", "int4"] | None = None,
    revision: str | None = None,
    nibble_order: str | None = None,
    threads: int | None = None,
    backend: Literal["native", "numpy"] = "native",
    kv_memory: int | str | None = None,
    kv_cache: Literal["float32", "float16", "int8"] | None = None,
    activations: Literal["auto", "float32"] = "auto",
    progress: bool | Listener = False,
) -> SpeechModel:
    """Load XTTS-v2 from a folder or a Hub id. If `model` holds only the GPT, `base` supplies the rest."""
    options = LoadOptions(
        model,
        quant=quant,
        revision=revision,
        threads=threads,
        backend=backend,
        kv_memory=kv_memory,
        nibble_order=nibble_order,
        progress=bool(progress),
        kv_cache=kv_cache,
        speculate=False,
        activations=activations,
    )
    spec, architecture = _open(model, revision, nibble_order)
    sources = [spec.source]
    if base is not None:
        base_spec, whole = _open(base)
        sources.append(base_spec.source)
        unstated = {"num_attention_heads": whole.dims.heads, "max_text_tokens": whole.max_text}  # by an INT4 map
        architecture = XTTS(Config(unstated | dict(spec.config)))
    config = SpeechConfig({key: value for each in reversed(sources) for key, value in each.config.items()})
    other_weights = next(filter(None, (find_weights(each, options.progress) for each in sources)), None)
    if other_weights is None and base is not None:
        raise BadCheckpoint(
            f"the base {sources[-1].name} has no text embeddings or vocoder: name a whole XTTS-v2 folder"
        )
    components = Components(other_weights, sources, architecture) if other_weights else None
    engine = build_engine(replace(spec, architecture=architecture), options)
    convolver = NumpyConvolver() if backend == "numpy" else NativeConvolver(options.thread_count, options.progress)
    return SpeechModel(spec.name, architecture, config, engine, convolver, components)


def _open(
    model: str | os.PathLike[str], revision: str | None = None, nibble_order: str | None = None
) -> tuple[ModelSpec, XTTS]:
    spec = open_spec(model, revision, nibble_order)
    if not isinstance(spec.architecture, XTTS):
        raise InvalidRequest(f"{spec.name} is a text model ({spec.config['model_type']}); speech needs XTTS-v2")
    return spec, spec.architecture
