"""Qwen2 and 2.5: Llama with biases on q, k and v. Qwen3: with a norm of each query and key head in their place.

Qwen3-MoE has many small experts, whose weights come from a softmax over all of them.
"""

from dataclasses import replace
from typing import Any, ClassVar

from npgpt.architectures.blocks import Biases, Branch
from npgpt.architectures.config import Config
from npgpt.architectures.llama import Llama, Names
from npgpt.architectures.moe import Mixture, gguf_experts, read_experts
from npgpt.checkpoints.readers.gguf.settings import GGUFSettings


class Qwen2(Llama):
    defaults: ClassVar = {"sliding_window": 4096}
    gguf_adjacent_pairs = False

    def _windows(self, config: Config) -> list[int | None]:
        window = config.optional_size("sliding_window") if config.flag("use_sliding_window", default=False) else None
        first = config.number("max_window_layers", default=28)
        return [window if each else None for each in config.sliding_layers(self.dims.layers, lambda n: n >= first)]

    def _biases(self, config: Config) -> Biases:
        return Biases(qkv=True)


class Qwen3(Qwen2):
    defaults: ClassVar = {**Qwen2.defaults, "head_dim": 128}
    names = Names(qk_norm="norm")

    def _biases(self, config: Config) -> Biases:
        bias = config.flag("attention_bias", default=False)
        return Biases(qkv=bias, out=bias)


class Qwen3MoE(Qwen3):
    defaults: ClassVar = {
        "sliding_window": 4096,
        "num_key_value_heads": 4,
        "intermediate_size": 6144,
        "num_experts": 128,
        "num_experts_per_tok": 8,
    }

    def _windows(self, config: Config) -> list[int | None]:
        return super()._windows(config.over(max_window_layers=0, layer_types=None))  # a window is in every layer

    def _mlp(self, config: Config, n: int) -> Branch:
        if n in config.layer_numbers("mlp_only_layers") or (n + 1) % config.size("decoder_sparse_step", default=1):
            return super()._mlp(config, n)
        inner = config.size("moe_intermediate_size", default=768)
        experts = read_experts(self, config, f"{self.stack}.{n}.mlp", "gate", inner)
        return Mixture(replace(experts, renormalise=config.flag("norm_topk_prob", default=False)))

    @classmethod
    def gguf_config(cls, file: GGUFSettings) -> dict[str, Any]:
        return super().gguf_config(file) | gguf_experts(file) | {"norm_topk_prob": True}
