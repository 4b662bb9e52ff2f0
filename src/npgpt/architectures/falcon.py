"""Falcon, in three forms. 40B: grouped key-value heads and two norms. 7B: one of each. RW: serial, with ALiBi."""

from typing import Any

from npgpt.architectures.base import GGUFWeights
from npgpt.architectures.blocks import Biases
from npgpt.architectures.config import Config
from npgpt.architectures.gpt2 import GPTStyle, Names
from npgpt.architectures.rope import whole_rotary
from npgpt.checkpoints.readers.gguf.settings import GGUFSettings


class Falcon(GPTStyle):
    names = Names("h", qkv=("self_attention.query_key_value",), out="self_attention.dense")

    def __init__(self, config: Config) -> None:
        config.require("apply_residual_connection_post_layernorm", False)
        legacy_kv_heads = config.optional_size("n_head_kv")  # RefinedWeb configs have no other sign of the new form
        if new := config.flag("new_decoder_architecture", default=legacy_kv_heads is not None):
            config.require("parallel_attn", True)
            self.dims = config.dims(kv_heads=config.optional_size("num_kv_heads") or legacy_kv_heads)
        else:
            config.require("num_ln_in_parallel_attn", 1)
            self.dims = config.dims(kv_heads=1 if config.flag("multi_query", default=True) else None)
        inner = config.size("ffn_hidden_size", default=4 * self.dims.width)
        bias, alibi = config.flag("bias", default=False), config.flag("alibi", default=False)
        spec = self._spec(alibi="falcon") if alibi else self._spec(rotary=whole_rotary(config, self.dims.head_size))
        self.biases = Biases(qkv=bias, out=bias, mlp=bias)
        self.qkv_groups = self.dims.kv_heads  # each key-value head follows its own queries
        self.epsilon = config.number("layer_norm_epsilon", default=1e-5)
        self.activation = config.activation("activation", default="gelu")
        self.parallel = config.flag("parallel_attn", default=True)
        if new and config.size("num_ln_in_parallel_attn", default=2, most=2) == 2:
            self.names = self.names._replace(norms=("ln_attn", "ln_mlp"))
        elif self.parallel:
            self.names = self.names._replace(norms=("input_layernorm",))

        self.tokens, self.output = self._vocabulary(config, "word_embeddings", tied=True)
        self.layers = [self._layer(n, spec, inner) for n in range(self.dims.layers)]
        self.final_norm = self._norm("ln_f")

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
