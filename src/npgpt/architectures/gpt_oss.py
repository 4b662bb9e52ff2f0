"""gpt-oss: attention sinks, a short window in every other layer, and experts with biases and a clamped SwiGLU."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from npgpt.architectures.config import Config
from npgpt.architectures.llama import Biases
from npgpt.architectures.moe import MixtureLlama
from npgpt.backends.ops import AttentionSpec, Experts, Linear, Vector
from npgpt.checkpoints.readers.gguf.settings import GGUFSettings

_YARN = {"rope_type": "yarn", "factor": 32, "truncate": False, "original_max_position_embeddings": 4096}


class GPTOSS(MixtureLlama):
    interleaved_experts = True
    defaults: ClassVar[Mapping[str, Any]] = {
        "head_dim": 64,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 150000,
        "rope_parameters": _YARN,
        "num_experts": 128,
        "num_experts_per_tok": 4,
    }

    def rename(self, published: str) -> str | None:
        return super().rename(f"{published}.weight" if published.endswith(".sinks") else published)

    def _attentions(self, config: Config) -> list[AttentionSpec]:
        window = config.size("sliding_window", default=128)
        sliding = config.sliding_layers(self.dims.layers, lambda n: n % 2 == 0)
        return [
            replace(
                attention,
                window=window if sliding[n] else None,
                sinks=Vector(f"layers.{n}.self_attn.sinks", attention.heads),
            )
            for n, attention in enumerate(super()._attentions(config))
        ]

    def _biases(self, config: Config) -> Biases:
        bias = config.flag("attention_bias", default=True)
        return Biases(qkv=bias, out=bias)

    def _mixture(self, config: Config, n: int) -> Experts:
        config.require("swiglu_alpha", 1.702)
        experts = self._experts(config, n, "router", config.size("intermediate_size"), bias=True)
        return replace(experts, limit=config.positive("swiglu_limit", default=7))

    @classmethod
    def gguf_config(cls, file: GGUFSettings) -> dict[str, Any]:
        config = super().gguf_config(file)
        return config | {
            "model_type": "gpt_oss",
            "intermediate_size": file.size("expert_feed_forward_length"),
            "sliding_window": file.size("attention.sliding_window"),
            "rope_scaling": {"truncate": False} | config.get("rope_scaling", {}),  # the first files don't record it
        }

    def gguf_block(self, index: int) -> dict[str, Linear | Vector]:
        layer = self.layers[index]
        assert layer.attention.sinks
        return super().gguf_block(index) | {"post_attention_norm": layer.mlp_norm, "attn_sinks": layer.attention.sinks}
