"""Phi-1.5 and Phi-2: one LayerNorm for attention and the MLP beside it, partial rotary, and biases everywhere."""

from typing import Any

from npgpt.architectures.config import Config
from npgpt.architectures.gpt2 import GPTStyle, Names
from npgpt.architectures.rope import read_rotary, rotary_share
from npgpt.backends.ops import AttentionSpec, Norm
from npgpt.checkpoints.readers.gguf.settings import GGUFSettings


class Phi(GPTStyle):
    prefix = "model."
    names = Names(norms=("input_layernorm",), out="self_attn.dense", mlp=("mlp.fc1", "mlp.fc2"))

    def __init__(self, config: Config) -> None:
        self.dims = dims = config.dims(
            kv_heads=config.optional_size("num_key_value_heads"), head_size=config.optional_size("head_dim")
        )
        inner = config.size("intermediate_size", default=4 * dims.width)
        rotary = read_rotary(config, int(dims.head_size * rotary_share(config, 0.5)), dims.head_size)
        self.epsilon = config.number("layer_norm_eps", default=1e-5)
        self.activation = config.activation("hidden_act", default="gelu_new")

        def attention(n: int) -> AttentionSpec:
            q, k = (Norm(f"layers.{n}.self_attn.{part}_layernorm", dims.head_size, self.epsilon) for part in "qk")
            return self._spec(rotary=rotary, qk_norms=(q, k) if config.flag("qk_layernorm", default=False) else None)

        self.tokens, self.output = self._vocabulary(config, "embed_tokens", tied=False, bias=True)
        self.layers = [self._layer(n, attention(n), inner) for n in range(dims.layers)]
        self.final_norm = self._norm("final_layernorm")

    @classmethod
    def gguf_config(cls, file: GGUFSettings) -> dict[str, Any]:
        return {
            "intermediate_size": file.rows("blk.0.ffn_up"),
            "layer_norm_eps": file.layer_norm_epsilon,
            "num_key_value_heads": file.kv_heads,
            "partial_rotary_factor": file.rotary_share,
            **file.rope(),
        }
