"""Loads a speech model from its files."""

import os
from dataclasses import dataclass, replace

from npgpt.architectures.config import Config
from npgpt.architectures.xtts import XTTS
from npgpt.backends.native.convolver import NativeConvolver
from npgpt.binding.spec import ModelSpec
from npgpt.errors import BadCheckpoint, InvalidRequest
from npgpt.loading.load import build_engine, open_model
from npgpt.loading.options import LoadOptions, SharedKeywords, with_signature
from npgpt.speech.config import SpeechConfig
from npgpt.speech.model import Components, SpeechModel
from npgpt.speech.vocoder import NumpyConvolver
from npgpt.speech.weights import find_weights


@dataclass(frozen=True, kw_only=True)
class SpeechKeywords(SharedKeywords):
    base: str | os.PathLike[str] | None = None


@with_signature(SpeechKeywords)
def load_speech(keywords: SpeechKeywords) -> SpeechModel:
    """Load XTTS-v2 from a folder or a Hub id. If `model` holds only the GPT, `base` supplies the rest."""
    options, base = replace(LoadOptions.of(keywords), speculate=False), keywords.base
    spec, architecture = _open(options)
    sources = [spec.source]
    if base is not None:
        base_spec, whole = _open(LoadOptions(base))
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
    is_native = options.backend == "native"
    convolver = NativeConvolver(options.thread_count, options.progress) if is_native else NumpyConvolver()
    return SpeechModel(spec.name, architecture, config, engine, convolver, components)


def _open(options: LoadOptions) -> tuple[ModelSpec, XTTS]:
    spec = open_model(options)
    if not isinstance(spec.architecture, XTTS):
        raise InvalidRequest(f"{spec.name} is a text model ({spec.config['model_type']}); speech needs XTTS-v2")
    return spec, spec.architecture
