"""One file a family: its config, its tensor names and its forward pass."""

from collections.abc import Mapping
from typing import Any

from npgpt.architectures.base import Architecture
from npgpt.architectures.codegen import CodeGen
from npgpt.architectures.config import Config
from npgpt.architectures.falcon import Falcon
from npgpt.architectures.gpt2 import GPT2
from npgpt.architectures.gpt_bigcode import GPTBigCode
from npgpt.architectures.gpt_neo import GPTNeo
from npgpt.architectures.gpt_neox import GPTNeoX
from npgpt.architectures.gptj import GPTJ
from npgpt.architectures.llama import Llama
from npgpt.architectures.xtts import XTTS
from npgpt.errors import BadCheckpoint

FAMILIES: dict[str, type[Architecture]] = {  # by model_type
    "gpt2": GPT2,
    "gpt_neo": GPTNeo,
    "gpt_bigcode": GPTBigCode,
    "gptj": GPTJ,
    "codegen": CodeGen,
    "gpt_neox": GPTNeoX,
    "falcon": Falcon,
    "RefinedWeb": Falcon,
    "RefinedWebModel": Falcon,
    "llama": Llama,
    "xtts": XTTS,
}


def build_architecture(values: Mapping[str, Any]) -> Architecture:
    """Build the family that a config.json names."""
    family = values.get("model_type")
    if not isinstance(family, str) or family not in FAMILIES:
        raise BadCheckpoint(f"unknown architecture {family!r:.80} (model_type); npgpt runs {', '.join(FAMILIES)}")
    config = Config(values)
    config.require("add_cross_attention", False)
    config.require("is_causal", True)
    config.require("pruned_heads", {})
    return FAMILIES[family](config)
