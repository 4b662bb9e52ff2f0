"""Falcon, in three forms. 40B: grouped key-value heads and two norms. 7B: one of each. RW: serial, with ALiBi."""

from typing import Any

from npgpt.architectures.base import GGUFWeights, GPTStyle, Layer, fused_qkv, linear
from npgpt.architectures.config import Config
from npgpt.architectures.rope import whole_rotary
from npgpt.backends.ops import AttentionSpec, Norm
from npgpt.checkpoints.readers.gguf.settings import GGUFSettings


class Falcon(GPTStyle):
    def __init__(self, config: Config) -> None:
        config.require("apply_residual_connection_post_layernorm", False)
        legacy_kv_heads = config.optional_size("n_head_kv")  # RefinedWeb configs have no other sign of the new form
        if new := config.flag("new_decoder_architecture", default=legacy_kv_heads is not None):
            config.require("parallel_attn", True)
            self.dims = config.dims(kv_heads=config.optional_size("num_kv_heads") or legacy_kv_heads)
        else:
            config.require("num_ln_in_parallel_attn", 1)
            self.dims = config.dims(kv_heads=1 if config.flag("multi_query", default=True) else None)
        width, size, kv_heads = self.dims.width, self.dims.head_size, self.dims.kv_heads
        inner = config.size("ffn_hidden_size", default=4 * width)
        epsilon = config.number("layer_norm_epsilon", default=1e-5)
        bias, alibi = config.flag("bias", default=False), config.flag("alibi", default=False)
        rotary = None if alibi else whole_rotary(config, size)

        self.parallel = config.flag("parallel_attn", default=True)
        if new and config.size("num_ln_in_parallel_attn", default=2, most=2) == 2:
            attention_norm, mlp_norm = "ln_attn", "ln_mlp"
        else:
            attention_norm = "input_layernorm"
            mlp_norm = attention_norm if self.parallel else "post_attention_layernorm"

        self.activation = config.activation("activation", default="gelu")
        self.tokens, self.output = self._vocabulary(config, "word_embeddings", tied=True)
        self.layers = [
            Layer(
                attention_norm=Norm(f"h.{n}.{attention_norm}", width, epsilon),
                qkv=fused_qkv(  # each key-value head follows its own queries
                    linear(f"h.{n}.self_attention.query_key_value", width + 2 * kv_heads * size, width, bias=bias),
                    (width // kv_heads, size, size),
                ),
                attention=AttentionSpec(
                    self.dims.heads, kv_heads, size, size**-0.5, rotary, alibi="falcon" if alibi else None
                ),
                out=linear(f"h.{n}.self_attention.dense", width, width, bias=bias),
                mlp_norm=Norm(f"h.{n}.{mlp_norm}", width, epsilon),
                up=linear(f"h.{n}.mlp.dense_h_to_4h", inner, width, bias=bias),
                down=linear(f"h.{n}.mlp.dense_4h_to_h", width, inner, bias=bias),
            )
            for n in range(self.dims.layers)
        ]
        self.final_norm = Norm("ln_f", width, epsilon)

    @classmethod
    def gguf_config(cls, file: GGUFSettings) -> dict[str, Any]:
        two_norms = file.has("blk.0.attn_norm_2.weight")
        return {
            "ffn_hidden_size": file.rows("blk.0.ffn_up"),
            "layer_norm_epsilon": file.layer_norm_epsilon,
            "bias": file.has("blk.0.attn_output.bias"),
            "num_kv_heads": file.kv_heads,
            "new_decoder_architecture": two_norms or file.kv_heads > 1,
            "num_ln_in_parallel_attn": 2 if two_norms else 1,
            **file.rope(),
        }

    def gguf_block(self, index: int) -> GGUFWeights:
        layer = self.layers[index]
        return super().gguf_block(index) | {"attn_norm": layer.mlp_norm, "attn_norm_2": layer.attention_norm}
