"""BLOOM: GPT-2's block with ALiBi in place of positions, and a norm after the embedding."""

from typing import Any

from npgpt.architectures.config import Config
from npgpt.architectures.gpt2 import GPTStyle, Names
from npgpt.checkpoints.readers.gguf.settings import GGUFSettings


class Bloom(GPTStyle):
    names = Names("h", qkv=("self_attention.query_key_value",), out="self_attention.dense")
    activation = "gelu_tanh"

    def __init__(self, config: Config) -> None:
        if config.size("pretraining_tp", default=1) > 1:
            config.require("slow_but_exact", False)  # transformers then leaves two biases out
        self.dims = dims = config.dims()
        self.qkv_groups = dims.heads
        self.epsilon = config.number("layer_norm_epsilon", default=1e-5)
        self.normed_residual = config.flag("apply_residual_connection_post_layernorm", default=False)

        self.tokens, self.output = self._vocabulary(config, "word_embeddings", tied=True)
        self.embedding_norm = self._norm("word_embeddings_layernorm")
        self.layers = [self._layer(n, self._spec(alibi="plain"), 4 * dims.width) for n in range(dims.layers)]
        self.final_norm = self._norm("ln_f")

    @classmethod
    def gguf_config(cls, file: GGUFSettings) -> dict[str, Any]:
        return {
            "layer_norm_epsilon": file.layer_norm_epsilon,
            "max_position_embeddings": max(file.size("context_length", 2048), 2048),  # the converter may put the width
        }
