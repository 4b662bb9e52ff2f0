"""Fast CPU inference for GPT-family models. Only the names in `__all__` are public."""

import importlib
from typing import TYPE_CHECKING

from npgpt.errors import BadCheckpoint, ContextTooLong, InvalidRequest, NpgptError, Unavailable

if TYPE_CHECKING:
    from npgpt.engine.aio import AsyncStream
    from npgpt.engine.request import Chunk, Generation, Options, TokenLogprob
    from npgpt.engine.streams import Stream
    from npgpt.model import Model, ModelInfo, load
    from npgpt.speech import Audio, SpeechModel, Voice, load_speech
    from npgpt.tasks.perplexity import Perplexity
    from npgpt.text.reply_parser import ToolCall
    from npgpt.text.tokenizer import Tokenizer
    from npgpt.text.tools import Message

__version__ = "0.2.0"
__all__ = [
    "AsyncStream",
    "Audio",
    "BadCheckpoint",
    "Chunk",
    "ContextTooLong",
    "Generation",
    "InvalidRequest",
    "Message",
    "Model",
    "ModelInfo",
    "NpgptError",
    "Options",
    "Perplexity",
    "SpeechModel",
    "Stream",
    "TokenLogprob",
    "Tokenizer",
    "ToolCall",
    "Unavailable",
    "Voice",
    "load",
    "load_speech",
]

_HOMES = {  # imported on first use
    "npgpt.engine.aio": ("AsyncStream",),
    "npgpt.engine.request": ("Chunk", "Generation", "Options", "TokenLogprob"),
    "npgpt.engine.streams": ("Stream",),
    "npgpt.model": ("Model", "ModelInfo", "load"),
    "npgpt.speech": ("Audio", "SpeechModel", "Voice", "load_speech"),
    "npgpt.tasks.perplexity": ("Perplexity",),
    "npgpt.text.reply_parser": ("ToolCall",),
    "npgpt.text.tokenizer": ("Tokenizer",),
    "npgpt.text.tools": ("Message",),
}

if not TYPE_CHECKING:  # a type checker would take any misspelt name for valid

    def __getattr__(name: str) -> object:
        for module, names in _HOMES.items():
            if name in names:
                return getattr(importlib.import_module(module), name)
        raise AttributeError(f"module 'npgpt' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
