"""Llama and SmolLM: RMSNorm, rotary on whole heads, grouped key-value heads and a gated MLP.

Its many variants override the methods that describe a layer.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from npgpt.architectures.base import Architecture, Layer, linear, separate_qkv
from npgpt.architectures.config import Config
from npgpt.architectures.rope import whole_rotary
from npgpt.backends.ops import AttentionSpec, Linear, Norm, Ops, Rotary, Tensor, Vector
from npgpt.checkpoints.readers.gguf.settings import GGUFSettings


@dataclass(frozen=True)
class GatedLayer(Layer):
    gate: Linear


class Biases(NamedTuple):
    qkv: bool = False
    out: bool = False
    mlp: bool = False


class Llama(Architecture):
    prefix = "model."
    defaults: ClassVar[Mapping[str, Any]] = {}  # a variant's, for settings that its config leaves out
    activation_setting: ClassVar[str] = "hidden_act"
    gguf_adjacent_pairs = True

    layers: list[GatedLayer]

    def __init__(self, config: Config) -> None:
        config = config.with_defaults(self.defaults)
        config.require("rope_interleaved", False)
        self.dims = config.dims(
            kv_heads=config.optional_size("num_key_value_heads"), head_size=config.optional_size("head_dim")
        )
        self.activation = config.activation(self.activation_setting, default="silu")
        self.tokens, self.output = self._vocabulary(config, "embed_tokens", tied=False)
        self.layers = [self._layer(config, n, attention) for n, attention in enumerate(self._attentions(config))]
        self.final_norm = self._norm(config, "norm")

    def block(self, ops: Ops, x: Tensor, index: int) -> Tensor:
        layer = self.layers[index]
        attended = self._attend(ops, ops.linear(ops.norm(x, layer.attention_norm), layer.qkv), index)
        x = ops.linear(attended, layer.out, add=x)
        h = ops.norm(x, layer.mlp_norm)
        hidden = ops.linear(h, layer.gate, activation=self.activation, times=ops.linear(h, layer.up))
        return ops.linear(hidden, layer.down, add=x)

    def _layer(self, config: Config, n: int, attention: AttentionSpec) -> GatedLayer:
        width, inner, biases = self.dims.width, config.size("intermediate_size"), self._biases(config)
        queries, keys = attention.heads * attention.head_size, attention.kv_heads * attention.head_size
        return GatedLayer(
            attention_norm=self._norm(config, f"layers.{n}.input_layernorm"),
            qkv=separate_qkv(f"layers.{n}.self_attn", queries, keys, width, bias=biases.qkv),
            attention=attention,
            out=linear(f"layers.{n}.self_attn.o_proj", width, queries, bias=biases.out),
            mlp_norm=self._norm(config, f"layers.{n}.post_attention_layernorm"),
            up=linear(f"layers.{n}.mlp.up_proj", inner, width, bias=biases.mlp),
            gate=linear(f"layers.{n}.mlp.gate_proj", inner, width, bias=biases.mlp),
            down=linear(f"layers.{n}.mlp.down_proj", width, inner, bias=biases.mlp),
        )

    def _attentions(self, config: Config) -> list[AttentionSpec]:
        dims = self.dims
        attention = AttentionSpec(dims.heads, dims.kv_heads, dims.head_size, dims.head_size**-0.5, self._rotary(config))
        return [attention] * dims.layers

    def _rotary(self, config: Config) -> Rotary | None:
        return whole_rotary(config, self.dims.head_size)

    def _biases(self, config: Config) -> Biases:
        attention = config.flag("attention_bias", default=False)
        return Biases(qkv=attention, out=attention, mlp=config.flag("mlp_bias", default=False))

    def _norm(self, config: Config, name: str, width: int | None = None) -> Norm:
        return Norm(name, width or self.dims.width, config.number("rms_norm_eps", default=1e-6), rms=True)

    def _qk_norms(self, config: Config, n: int) -> tuple[Norm, Norm]:
        queries, keys = (self._norm(config, f"layers.{n}.self_attn.{part}_norm", self.dims.head_size) for part in "qk")
        return queries, keys

    @classmethod
    def gguf_config(cls, file: GGUFSettings) -> dict[str, Any]:
        return {
            "model_type": "llama",
            "intermediate_size": file.size("feed_forward_length"),
            "rms_norm_eps": file.get("attention.layer_norm_rms_epsilon", 1e-6),
            "num_key_value_heads": file.kv_heads,
            "head_dim": file.head_size,
            "attention_bias": file.has("blk.0.attn_output.bias"),
            "mlp_bias": file.has("blk.0.ffn_up.bias"),
            **file.rope(),
        }

    def gguf_block(self, index: int) -> dict[str, Linear | Vector]:
        return super().gguf_block(index) | {"ffn_gate": self.layers[index].gate}
