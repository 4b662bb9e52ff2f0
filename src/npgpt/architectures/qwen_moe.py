"""Qwen3-MoE: Qwen3's attention, and many small experts whose weights come from a softmax over all of them."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from npgpt.architectures.config import Config
from npgpt.architectures.llama import Biases
from npgpt.architectures.moe import MixtureLlama
from npgpt.backends.ops import AttentionSpec, Experts
from npgpt.checkpoints.readers.gguf.settings import GGUFSettings
from npgpt.errors import BadCheckpoint


class Qwen3MoE(MixtureLlama):
    defaults: ClassVar[Mapping[str, Any]] = {
        "sliding_window": 4096,
        "num_key_value_heads": 4,
        "intermediate_size": 6144,
        "num_experts": 128,
        "num_experts_per_tok": 8,
    }

    def _attentions(self, config: Config) -> list[AttentionSpec]:
        window = config.optional_size("sliding_window") if config.flag("use_sliding_window", default=False) else None
        return [
            replace(attention, window=window, qk_norms=self._qk_norms(config, n))
            for n, attention in enumerate(super()._attentions(config))
        ]

    def _biases(self, config: Config) -> Biases:
        bias = config.flag("attention_bias", default=False)
        return Biases(qkv=bias, out=bias)

    def _mixture(self, config: Config, n: int) -> Experts | None:
        dense = config.find("mlp_only_layers", default=[])[1]
        if not isinstance(dense, list):
            raise BadCheckpoint(f"config.json: mlp_only_layers is {dense!r:.80}; it must be a list of layers")
        if n in dense or (n + 1) % config.size("decoder_sparse_step", default=1):
            return None
        experts = self._experts(config, n, "gate", config.size("moe_intermediate_size", default=768))
        return replace(experts, renormalise=config.flag("norm_topk_prob", default=False))

    @classmethod
    def gguf_config(cls, file: GGUFSettings) -> dict[str, Any]:
        inner = file.size("expert_feed_forward_length")
        return super().gguf_config(file) | {
            "model_type": "qwen3_moe",
            "moe_intermediate_size": inner,
            "norm_topk_prob": True,
        }
