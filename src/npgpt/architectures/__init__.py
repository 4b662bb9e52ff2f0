"""One file a family: its config, its tensor names and its forward pass."""

from collections.abc import Mapping
from typing import Any

from npgpt.architectures.base import Architecture
from npgpt.architectures.config import Config
from npgpt.architectures.gpt2 import GPT2
from npgpt.architectures.gpt_neox import GPTNeoX
from npgpt.errors import NpgptError

FAMILIES: dict[str, type[Architecture]] = {
    "gpt2": GPT2,
    "gpt_neox": GPTNeoX,
}


def describe(config: Mapping[str, Any]) -> Architecture:
    family = config.get("model_type")
    if not isinstance(family, str) or family not in FAMILIES:
        raise NpgptError(f"unknown architecture {family!r:.80} (model_type); npgpt runs {', '.join(FAMILIES)}")
    return FAMILIES[family](Config(config))
