"""Phi-1.5 and Phi-2: one LayerNorm for attention and the MLP beside it, partial rotary, and biases everywhere."""

from typing import Any

from npgpt.architectures.base import GPTStyle, Layer, linear, separate_qkv
from npgpt.architectures.config import Config
from npgpt.architectures.rope import read_rotary, rotary_share
from npgpt.backends.ops import AttentionSpec, Norm
from npgpt.checkpoints.readers.gguf.settings import GGUFSettings


class Phi(GPTStyle):
    prefix = "model."

    def __init__(self, config: Config) -> None:
        self.dims = config.dims(
            kv_heads=config.optional_size("num_key_value_heads"), head_size=config.optional_size("head_dim")
        )
        width, size, heads, kv_heads = self.dims.width, self.dims.head_size, self.dims.heads, self.dims.kv_heads
        inner = config.size("intermediate_size", default=4 * width)
        epsilon = config.number("layer_norm_eps", default=1e-5)
        rotary = read_rotary(config, int(size * rotary_share(config, 0.5)), size)

        def attention(n: int) -> AttentionSpec:
            queries, keys = (Norm(f"layers.{n}.self_attn.{part}_layernorm", size, epsilon) for part in "qk")
            norms = (queries, keys) if config.flag("qk_layernorm", default=False) else None
            return AttentionSpec(heads, kv_heads, size, size**-0.5, rotary, qk_norms=norms)

        self.activation = config.activation("hidden_act", default="gelu_new")
        self.tokens, self.output = self._vocabulary(config, "embed_tokens", tied=False, bias=True)
        self.layers = [
            Layer(
                attention_norm=Norm(f"layers.{n}.input_layernorm", width, epsilon),
                qkv=separate_qkv(f"layers.{n}.self_attn", heads * size, kv_heads * size, width, bias=True),
                attention=attention(n),
                out=linear(f"layers.{n}.self_attn.dense", width, heads * size, bias=True),
                mlp_norm=Norm(f"layers.{n}.input_layernorm", width, epsilon),
                up=linear(f"layers.{n}.mlp.fc1", inner, width, bias=True),
                down=linear(f"layers.{n}.mlp.fc2", width, inner, bias=True),
            )
            for n in range(self.dims.layers)
        ]
        self.final_norm = Norm("final_layernorm", width, epsilon)

    @classmethod
    def gguf_config(cls, file: GGUFSettings) -> dict[str, Any]:
        return {
            "intermediate_size": file.rows("blk.0.ffn_up"),
            "layer_norm_eps": file.layer_norm_epsilon,
            "num_key_value_heads": file.kv_heads,
            "partial_rotary_factor": file.rotary_share,
            **file.rope(),
        }
