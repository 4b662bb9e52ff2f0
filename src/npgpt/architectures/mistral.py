"""Mistral: Llama with a sliding window in every layer, or in none."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from npgpt.architectures.config import Config
from npgpt.architectures.llama import Biases, Llama
from npgpt.backends.ops import AttentionSpec


class Mistral(Llama):
    defaults: ClassVar[Mapping[str, Any]] = {"sliding_window": 4096, "num_key_value_heads": 8}

    def _attentions(self, config: Config) -> list[AttentionSpec]:
        config.require("layer_types")
        return [
            replace(attention, window=config.optional_size("sliding_window"))
            for attention in super()._attentions(config)
        ]

    def _biases(self, config: Config) -> Biases:
        return Biases()
