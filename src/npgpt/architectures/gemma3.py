"""Gemma 3's text model: Llama with normed heads, a norm after each branch, and five local layers to a global one."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from npgpt.architectures.config import Config
from npgpt.architectures.llama import GatedLayer, Llama
from npgpt.architectures.rope import whole_rotary
from npgpt.backends.ops import AttentionSpec, Linear, Norm, Ops, SoftCap, Tensor, Vector
from npgpt.checkpoints.readers.gguf.settings import GGUFSettings

_VISION = "vision_tower.", "multi_modal_projector."


class Gemma3(Llama):
    activation_setting = "hidden_activation"
    gguf_adjacent_pairs = False
    defaults: ClassVar[Mapping[str, Any]] = {  # the published configs with vision leave these out
        "vocab_size": 262208,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 131072,
        "hidden_activation": "gelu_pytorch_tanh",
        "tie_word_embeddings": True,
        "rope_theta": 1e6,
    }

    def __init__(self, config: Config) -> None:
        config.require("text_config.final_logit_softcapping")  # transformers skips the cap in a model with vision
        config = config.section("text_config")
        config.require("use_bidirectional_attention", not self.causal)
        config.require("attn_logit_softcapping")
        super().__init__(config)
        limit = config.number("final_logit_softcapping", default=0)
        self.logit_cap = SoftCap(config.positive("final_logit_softcapping")) if limit else None
        self.branch_norms = [
            [self._norm(config, f"layers.{n}.post_{branch}_layernorm") for branch in ("attention", "feedforward")]
            for n in range(self.dims.layers)
        ]

    def rename(self, published: str) -> str | None:
        name = published.removeprefix(self.prefix)
        return None if name.startswith(_VISION) else super().rename(name.removeprefix("language_model."))

    def embed(self, ops: Ops) -> Tensor:
        return ops.embed(self.tokens, gain=self.dims.width**0.5)

    def block(self, ops: Ops, x: Tensor, index: int) -> Tensor:
        layer, (after_attention, after_mlp) = self.layers[index], self.branch_norms[index]
        attended = self._attend(ops, ops.linear(ops.norm(x, layer.attention_norm), layer.qkv), index)
        x = ops.norm(ops.linear(attended, layer.out), after_attention, add=x)
        h = ops.norm(x, layer.mlp_norm)
        hidden = ops.linear(h, layer.gate, activation=self.activation, times=ops.linear(h, layer.up))
        return ops.norm(ops.linear(hidden, layer.down), after_mlp, add=x)

    def head(self, ops: Ops, x: Tensor) -> tuple[Tensor, Tensor | None]:
        hidden = ops.norm(x, self.final_norm)
        return hidden, ops.linear(hidden, self.output, activation=self.logit_cap)

    def _layer(self, config: Config, n: int, attention: AttentionSpec) -> GatedLayer:
        mlp_norm = self._norm(config, f"layers.{n}.pre_feedforward_layernorm")
        return replace(super()._layer(config, n, attention), mlp_norm=mlp_norm)

    def _attentions(self, config: Config) -> list[AttentionSpec]:
        dims, period = self.dims, config.size("sliding_window_pattern", default=6)
        scale, size = config.positive("query_pre_attn_scalar", default=256) ** -0.5, dims.head_size
        full = AttentionSpec(
            dims.heads, dims.kv_heads, size, scale, whole_rotary(config, size, "rope_parameters.full_attention")
        )
        unscaled = Config(
            {
                "rope_theta": config.find("rope_local_base_freq")[1],
                "rope_parameters": config.find("rope_parameters.sliding_attention")[1],
            }
        )
        local = replace(full, rotary=whole_rotary(unscaled, size), window=config.size("sliding_window", default=4096))
        sliding = config.sliding_layers(dims.layers, lambda n: (n + 1) % period != 0)
        return [replace(local if sliding[n] else full, qk_norms=self._qk_norms(config, n)) for n in range(dims.layers)]

    def _norm(self, config: Config, name: str, width: int | None = None) -> Norm:
        return replace(super()._norm(config, name, width), offset=1)

    @classmethod
    def gguf_config(cls, file: GGUFSettings) -> dict[str, Any]:
        is_27b = file.size("block_count") == 62  # GGUF doesn't record the scale, which differs in that size alone
        scalar = file.size("embedding_length") // file.size("attention.head_count") if is_27b else file.head_size
        window = file.get("attention.sliding_window")
        config = super().gguf_config(file)
        if local := file.linear_rope():  # the local layers have the file's gain, but none of its scaling
            config["rope_parameters"] = {"sliding_attention": local}
        return config | {
            "model_type": "gemma3_text",
            "query_pre_attn_scalar": scalar,
            "final_logit_softcapping": file.get("final_logit_softcapping"),
            "rope_local_base_freq": file.get("rope.freq_base_swa", 1e4),
            "sliding_window": window or None,
            "sliding_window_pattern": file.size("attention.sliding_window_pattern", 6) if window else 1,
        }

    def gguf_block(self, index: int) -> dict[str, Linear | Vector]:
        after_attention, after_mlp = self.branch_norms[index]
        return super().gguf_block(index) | {"post_attention_norm": after_attention, "post_ffw_norm": after_mlp}
