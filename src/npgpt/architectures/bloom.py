"""BLOOM: GPT-2's block with ALiBi in place of positions, and a norm after the embedding."""

from typing import Any

from npgpt.architectures.base import GPTStyle, Layer, fused_qkv, linear
from npgpt.architectures.config import Config
from npgpt.backends.ops import AttentionSpec, Norm
from npgpt.checkpoints.readers.gguf.settings import GGUFSettings


class Bloom(GPTStyle):
    activation = "gelu_tanh"

    def __init__(self, config: Config) -> None:
        if config.size("pretraining_tp", default=1) > 1:
            config.require("slow_but_exact", False)  # transformers then leaves two biases out
        self.dims = config.dims()
        width, heads, size = self.dims.width, self.dims.heads, self.dims.head_size
        epsilon = config.number("layer_norm_epsilon", default=1e-5)

        self.normed_residual = config.flag("apply_residual_connection_post_layernorm", default=False)
        self.tokens, self.output = self._vocabulary(config, "word_embeddings", tied=True)
        self.embedding_norm = Norm("word_embeddings_layernorm", width, epsilon)
        self.layers = [
            Layer(
                attention_norm=Norm(f"h.{n}.input_layernorm", width, epsilon),
                qkv=fused_qkv(
                    linear(f"h.{n}.self_attention.query_key_value", 3 * width, width, bias=True), (size, size, size)
                ),
                attention=AttentionSpec(heads, heads, size, size**-0.5, alibi="plain"),
                out=linear(f"h.{n}.self_attention.dense", width, width, bias=True),
                mlp_norm=Norm(f"h.{n}.post_attention_layernorm", width, epsilon),
                up=linear(f"h.{n}.mlp.dense_h_to_4h", 4 * width, width, bias=True),
                down=linear(f"h.{n}.mlp.dense_4h_to_h", width, 4 * width, bias=True),
            )
            for n in range(self.dims.layers)
        ]
        self.final_norm = Norm("ln_f", width, epsilon)

    @classmethod
    def gguf_config(cls, file: GGUFSettings) -> dict[str, Any]:
        return {
            "layer_norm_epsilon": file.layer_norm_epsilon,
            "max_position_embeddings": max(file.size("context_length", 2048), 2048),  # the converter may put the width
        }
