"""gpt-oss: attention sinks, a short window in every other layer, and experts with biases and a clamped SwiGLU."""

from dataclasses import replace
from typing import Any, ClassVar

from npgpt.architectures.blocks import Attention, Biases
from npgpt.architectures.config import Config
from npgpt.architectures.llama import Llama
from npgpt.architectures.moe import Mixture, gguf_experts, read_experts
from npgpt.backends.ops import AttentionSpec, Vector
from npgpt.checkpoints.readers.gguf.settings import GGUFSettings

_YARN = {"rope_type": "yarn", "factor": 32, "truncate": False, "original_max_position_embeddings": 4096}


class GPTOSS(Llama):
    bare_tensors = (".sinks",)
    gguf_adjacent_pairs = False
    gguf_mlp_norm = "post_attention_norm"
    interleaved_experts = True
    defaults: ClassVar = {
        "head_dim": 64,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 150000,
        "rope_parameters": _YARN,
        "num_experts": 128,
        "num_experts_per_tok": 4,
    }

    def _windows(self, config: Config) -> list[int | None]:
        window = config.size("sliding_window", default=128)
        return [window if each else None for each in config.sliding_layers(self.dims.layers, lambda n: n % 2 == 0)]

    def _attention(self, config: Config, n: int, spec: AttentionSpec) -> Attention:
        return super()._attention(config, n, replace(spec, sinks=Vector(f"layers.{n}.self_attn.sinks", spec.heads)))

    def _biases(self, config: Config) -> Biases:
        bias = config.flag("attention_bias", default=True)
        return Biases(qkv=bias, out=bias)

    def _mlp(self, config: Config, n: int) -> Mixture:
        config.require("swiglu_alpha", 1.702)
        experts = read_experts(self, config, f"layers.{n}.mlp", "router", config.size("intermediate_size"), bias=True)
        return Mixture(replace(experts, limit=config.positive("swiglu_limit", default=7)))

    @classmethod
    def gguf_config(cls, file: GGUFSettings) -> dict[str, Any]:
        config = super().gguf_config(file)
        return config | {
            **gguf_experts(file, "intermediate_size"),
            "sliding_window": file.size("attention.sliding_window"),
            "rope_scaling": {"truncate": False} | config.get("rope_scaling", {}),  # the first files don't record it
        }
