"""Llama and SmolLM: RMSNorm, rotary on whole heads, grouped key-value heads and a gated MLP."""

from dataclasses import dataclass

from npgpt.architectures.base import Architecture, Layer, linear, separate_qkv
from npgpt.architectures.config import Config
from npgpt.backends.ops import AttentionSpec, Linear, Norm, Ops, Tensor


@dataclass(frozen=True)
class GatedLayer(Layer):
    gate: Linear


class Llama(Architecture):
    prefix = "model."

    def __init__(self, config: Config) -> None:
        config.require("rope_interleaved", False)
        self.dims = config.dims(
            kv_heads=config.optional_size("num_key_value_heads"), head_size=config.optional_size("head_dim")
        )
        width, size = self.dims.width, self.dims.head_size
        heads, kv_heads = self.dims.heads, self.dims.kv_heads
        inner = config.size("intermediate_size")
        epsilon = config.number("rms_norm_eps", default=1e-6)
        bias, mlp_bias = config.flag("attention_bias", default=False), config.flag("mlp_bias", default=False)
        attention = AttentionSpec(heads, kv_heads, size, size**-0.5, config.whole_rotary(size))

        self.activation = config.activation("hidden_act", default="silu")
        self.tokens, self.output = self._vocabulary(config, "embed_tokens", tied=False)
        self.layers = [
            GatedLayer(
                attention_norm=Norm(f"layers.{n}.input_layernorm", width, epsilon, rms=True),
                qkv=separate_qkv(f"layers.{n}.self_attn", heads * size, kv_heads * size, width, bias=bias),
                heads=attention,
                out=linear(f"layers.{n}.self_attn.o_proj", width, heads * size, bias=bias),
                mlp_norm=Norm(f"layers.{n}.post_attention_layernorm", width, epsilon, rms=True),
                up=linear(f"layers.{n}.mlp.up_proj", inner, width, bias=mlp_bias),
                gate=linear(f"layers.{n}.mlp.gate_proj", inner, width, bias=mlp_bias),
                down=linear(f"layers.{n}.mlp.down_proj", width, inner, bias=mlp_bias),
            )
            for n in range(self.dims.layers)
        ]
        self.final_norm = Norm("norm", width, epsilon, rms=True)

    def block(self, ops: Ops, x: Tensor, index: int) -> Tensor:
        layer = self.layers[index]
        attended = ops.attention(ops.linear(ops.norm(x, layer.attention_norm), layer.qkv), layer.heads)
        x = ops.linear(attended, layer.out, add=x)
        h = ops.norm(x, layer.mlp_norm)
        hidden = ops.linear(h, layer.gate, activation=self.activation, times=ops.linear(h, layer.up))
        return ops.linear(hidden, layer.down, add=x)
