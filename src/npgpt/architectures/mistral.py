"""Mistral: Llama with a sliding window in every layer, or in none. Ministral 3: its queries grow with the position."""

from dataclasses import replace
from typing import Any, ClassVar

from npgpt.architectures.blocks import Biases
from npgpt.architectures.config import Config
from npgpt.architectures.llama import Llama
from npgpt.backends.ops import AttentionSpec
from npgpt.checkpoints.readers.gguf.settings import GGUFSettings

_ORIGINAL, _BETA = "original_max_position_embeddings", "llama_4_scaling_beta"


class Mistral(Llama):
    defaults: ClassVar = {"sliding_window": 4096, "num_key_value_heads": 8}

    def _windows(self, config: Config) -> list[int | None]:
        config.require("layer_types")
        return [config.optional_size("sliding_window")] * self.dims.layers

    def _biases(self, config: Config) -> Biases:
        return Biases()


class Ministral3(Mistral):
    defaults: ClassVar = {
        "num_key_value_heads": 8,
        "head_dim": 128,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "rope_parameters": {"type": "yarn", "factor": 16, _ORIGINAL: 16384, "attention_factor": 1, _BETA: 0.1},
    }

    def _attentions(self, config: Config) -> list[AttentionSpec]:
        section = "rope_scaling" if config.find("rope_scaling")[1] else "rope_parameters"
        beta = config.number(f"{section}.{_BETA}", default=0)
        growth = (beta, config.size(f"{section}.{_ORIGINAL}")) if beta else None
        return [replace(attention, query_growth=growth) for attention in super()._attentions(config)]

    @classmethod
    def gguf_config(cls, file: GGUFSettings) -> dict[str, Any]:
        """Mistral Small's files have this architecture too, and no scaling."""
        config: dict[str, Any] = super().gguf_config(file) | {"rope_parameters": {}}
        if "rope_scaling" in config:
            config["rope_scaling"] |= {
                "mscale": 1,
                "mscale_all_dim": file.get("rope.scaling.yarn_log_multiplier"),
                _BETA: file.get("attention.temperature_scale"),
            }
        return config
