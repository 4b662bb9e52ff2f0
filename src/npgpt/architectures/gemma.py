"""Gemma 2: Llama with a norm after each branch, a window in every other layer, and caps on scores and logits.

Gemma 3 has normed heads in place of the cap on scores, and five local layers to a global one.
"""

from dataclasses import replace
from typing import Any, ClassVar

from npgpt.architectures.base import GGUFWeights
from npgpt.architectures.config import Config
from npgpt.architectures.encoder import Encoder
from npgpt.architectures.llama import Llama, Names
from npgpt.architectures.rope import layer_rotary
from npgpt.backends.ops import AttentionSpec, SoftCap, Vector
from npgpt.checkpoints.readers.gguf.settings import GGUFSettings


class Gemma(Llama):
    """What every generation has."""

    defaults: ClassVar = {
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 131072,
        "hidden_activation": "gelu_pytorch_tanh",
        "tie_word_embeddings": True,
    }
    activation_setting = "hidden_activation"
    norm_offset = 1
    gguf_adjacent_pairs = False
    names = Names(
        after_mixer="post_attention_layernorm",
        before_mlp="pre_feedforward_layernorm",
        after_mlp="post_feedforward_layernorm",
    )

    def _build(self, config: Config) -> None:
        config.require("use_bidirectional_attention", not self.causal, "vision")
        self.embedding_gain = self.dims.width**0.5
        limit = _cap(config, "final_logit_softcapping")
        self.logit_cap = SoftCap(limit) if limit else None
        super()._build(config)


class Gemma2(Gemma):
    defaults: ClassVar = {
        **Gemma.defaults,
        "max_position_embeddings": 8192,
        "attn_logit_softcapping": 50,
        "final_logit_softcapping": 30,
    }

    def _attentions(self, config: Config) -> list[AttentionSpec]:
        scale = config.positive("query_pre_attn_scalar", default=256) ** -0.5
        full = self._spec(scale=scale, rotary=self._rotary(config), soft_cap=_cap(config, "attn_logit_softcapping"))
        local = replace(full, window=config.size("sliding_window", default=4096))
        return [local if sliding else full for sliding in config.sliding_layers(self.dims.layers, lambda n: n % 2 == 0)]

    @classmethod
    def gguf_config(cls, file: GGUFSettings) -> dict[str, Any]:
        return super().gguf_config(file) | {
            "query_pre_attn_scalar": _gguf_scalar(file, layers_of_27b=46),
            "final_logit_softcapping": file.get("final_logit_softcapping"),
            "attn_logit_softcapping": file.get("attn_logit_softcapping"),
            "sliding_window": file.get("attention.sliding_window"),
        }


class Gemma3(Gemma):
    defaults: ClassVar = {**Gemma.defaults, "vocab_size": 262208, "rope_theta": 1e6}
    names = Gemma.names._replace(qk_norm="norm")

    def _attentions(self, config: Config) -> list[AttentionSpec]:
        config.require("text_config.final_logit_softcapping")  # transformers skips the cap in a model with vision
        config.require("attn_logit_softcapping")
        dims, period = self.dims, config.size("sliding_window_pattern", default=6)
        scale = config.positive("query_pre_attn_scalar", default=256) ** -0.5
        full = self._spec(scale=scale, rotary=layer_rotary(config, dims.head_size, False))
        rotary = layer_rotary(config, dims.head_size, True, "rope_local_base_freq")
        local = replace(full, rotary=rotary, window=config.size("sliding_window", default=4096))
        return [local if each else full for each in config.sliding_layers(dims.layers, lambda n: (n + 1) % period != 0)]

    @classmethod
    def gguf_config(cls, file: GGUFSettings) -> dict[str, Any]:
        config, window = super().gguf_config(file), file.get("attention.sliding_window")
        if local := file.linear_rope():  # the local layers have the file's gain, but none of its scaling
            config["rope_parameters"] = {"sliding_attention": local}
        return config | {
            "query_pre_attn_scalar": _gguf_scalar(file, layers_of_27b=62),
            "final_logit_softcapping": file.get("final_logit_softcapping"),
            "rope_local_base_freq": file.get("rope.freq_base_swa", 1e4),
            "sliding_window": window or None,
            "sliding_window_pattern": file.size("attention.sliding_window_pattern", 6) if window else 1,
        }


class EmbeddingGemma(Encoder, Gemma3):
    """Gemma 3 as an encoder. A local layer sees half of its window on each side."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.output = self.tokens

    def _attentions(self, config: Config) -> list[AttentionSpec]:
        return [replace(each, window=each.window and each.window // 2 + 1) for each in super()._attentions(config)]

    @classmethod
    def gguf_config(cls, file: GGUFSettings) -> dict[str, Any]:
        family = {"model_type": "gemma3_text", "use_bidirectional_attention": True}
        return Gemma3.gguf_config(file) | super().gguf_config(file) | family

    def gguf_ends(self) -> GGUFWeights:
        return super().gguf_ends() | {f"dense_{n}": Vector(f"{n}_Dense.linear", 0) for n in (2, 3)}


def _gguf_scalar(file: GGUFSettings, layers_of_27b: int) -> int:
    """GGUF doesn't record `query_pre_attn_scalar`, which is the head size in all but the 27B."""
    is_27b = file.size("block_count") == layers_of_27b
    return file.size("embedding_length") // file.size("attention.head_count") if is_27b else file.head_size


def _cap(config: Config, name: str) -> float:
    return config.number(name, default=0) and config.positive(name)
