"""Gemma 2: Llama with a norm after each branch, a window in every other layer, and caps on scores and logits."""

from dataclasses import replace
from typing import Any, ClassVar

from npgpt.architectures.config import Config
from npgpt.architectures.llama import Llama, Names
from npgpt.backends.ops import AttentionSpec, SoftCap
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
        full = replace(
            super()._attentions(config)[0],
            scale=config.positive("query_pre_attn_scalar", default=256) ** -0.5,
            soft_cap=_cap(config, "attn_logit_softcapping"),
        )
        local = replace(full, window=config.size("sliding_window", default=4096))
        return [local if sliding else full for sliding in config.sliding_layers(self.dims.layers, lambda n: n % 2 == 0)]

    @classmethod
    def gguf_config(cls, file: GGUFSettings) -> dict[str, Any]:
        return super().gguf_config(file) | {
            "query_pre_attn_scalar": gguf_scalar(file, layers_of_27b=46),
            "final_logit_softcapping": file.get("final_logit_softcapping"),
            "attn_logit_softcapping": file.get("attn_logit_softcapping"),
            "sliding_window": file.get("attention.sliding_window"),
        }


def gguf_scalar(file: GGUFSettings, layers_of_27b: int) -> int:
    """GGUF doesn't record `query_pre_attn_scalar`, which is the head size in all but the 27B."""
    is_27b = file.size("block_count") == layers_of_27b
    return file.size("embedding_length") // file.size("attention.head_count") if is_27b else file.head_size


def _cap(config: Config, name: str) -> float:
    return config.number(name, default=0) and config.positive(name)
