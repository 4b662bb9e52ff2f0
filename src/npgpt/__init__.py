"""Fast CPU inference for GPT-family models. Only the names in `__all__` are public."""

import importlib
from typing import TYPE_CHECKING

from npgpt.errors import BadCheckpoint, ContextTooLong, InvalidRequest, NpgptError, Unavailable

if TYPE_CHECKING:
    from npgpt.engine.request import Chunk, Generation, TokenLogprob
    from npgpt.model import Model, ModelInfo, load
    from npgpt.speech import Audio, SpeechModel, Voice, load_speech

__version__ = "0.1.0"
__all__ = [
    "Audio",
    "BadCheckpoint",
    "Chunk",
    "ContextTooLong",
    "Generation",
    "InvalidRequest",
    "Model",
    "ModelInfo",
    "NpgptError",
    "SpeechModel",
    "TokenLogprob",
    "Unavailable",
    "Voice",
    "load",
    "load_speech",
]

_HOMES = {  # imported on first use
    "npgpt.engine.request": ("Chunk", "Generation", "TokenLogprob"),
    "npgpt.model": ("Model", "ModelInfo", "load"),
    "npgpt.speech": ("Audio", "SpeechModel", "Voice", "load_speech"),
}

if not TYPE_CHECKING:  # a type checker would take any misspelt name for valid

    def __getattr__(name: str) -> object:
        for module, names in _HOMES.items():
            if name in names:
                return getattr(importlib.import_module(module), name)
        raise AttributeError(f"module 'npgpt' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
