"""All that is known of a model before any weight is downloaded or read."""

import os
from typing import NamedTuple

from npgpt.architectures import build_architecture
from npgpt.architectures.base import Architecture
from npgpt.binding.gguf import translate
from npgpt.checkpoints.gguf.source import GGUFSource
from npgpt.checkpoints.locating import locate
from npgpt.checkpoints.source import Source


class ModelSpec(NamedTuple):
    source: Source
    architecture: Architecture


def open_source(model: str | os.PathLike[str], revision: str | None = None, nibble_order: str | None = None) -> Source:
    """Find a model, with its config and its tensors in transformers' terms."""
    source = locate(model, revision=revision, nibble_order=nibble_order)
    if isinstance(source, GGUFSource):
        translate(source)
    return source


def open_spec(model: str | os.PathLike[str], revision: str | None = None, nibble_order: str | None = None) -> ModelSpec:
    """Find a model, read its config and build its architecture."""
    source = open_source(model, revision, nibble_order)
    return ModelSpec(source, build_architecture(source.config))
