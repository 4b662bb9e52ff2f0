"""Gemma 3: Gemma 2 with normed heads in place of the cap on scores, and five local layers to a global one."""

from dataclasses import replace
from typing import Any, ClassVar

from npgpt.architectures.config import Config
from npgpt.architectures.gemma2 import Gemma, gguf_scalar
from npgpt.architectures.rope import layer_rotary
from npgpt.backends.ops import AttentionSpec
from npgpt.checkpoints.readers.gguf.settings import GGUFSettings


class Gemma3(Gemma):
    defaults: ClassVar = {**Gemma.defaults, "vocab_size": 262208, "rope_theta": 1e6}
    names = Gemma.names._replace(qk_norm="norm")

    def _attentions(self, config: Config) -> list[AttentionSpec]:
        config.require("text_config.final_logit_softcapping")  # transformers skips the cap in a model with vision
        config.require("attn_logit_softcapping")
        dims, period = self.dims, config.size("sliding_window_pattern", default=6)
        scale, size = config.positive("query_pre_attn_scalar", default=256) ** -0.5, dims.head_size
        full = AttentionSpec(dims.heads, dims.kv_heads, size, scale, layer_rotary(config, size, False))
        rotary = layer_rotary(config, size, True, "rope_local_base_freq")
        local = replace(full, rotary=rotary, window=config.size("sliding_window", default=4096))
        return [local if each else full for each in config.sliding_layers(dims.layers, lambda n: (n + 1) % period != 0)]

    @classmethod
    def gguf_config(cls, file: GGUFSettings) -> dict[str, Any]:
        config, window = super().gguf_config(file), file.get("attention.sliding_window")
        if local := file.linear_rope():  # the local layers have the file's gain, but none of its scaling
            config["rope_parameters"] = {"sliding_attention": local}
        return config | {
            "query_pre_attn_scalar": gguf_scalar(file, layers_of_27b=62),
            "final_logit_softcapping": file.get("final_logit_softcapping"),
            "rope_local_base_freq": file.get("rope.freq_base_swa", 1e4),
            "sliding_window": window or None,
            "sliding_window_pattern": file.size("attention.sliding_window_pattern", 6) if window else 1,
        }
