"""GPT-NeoX and Pythia: rotary on part of each head, and attention beside the MLP or before it."""

from typing import Any

from npgpt.architectures.blocks import Biases
from npgpt.architectures.config import Config
from npgpt.architectures.gpt2 import GPTStyle, Names
from npgpt.architectures.rope import read_rotary, rotary_share
from npgpt.checkpoints.readers.gguf.settings import GGUFSettings


class GPTNeoX(GPTStyle):
    prefix = "gpt_neox."
    names = Names(qkv=("attention.query_key_value",), out="attention.dense")

    def __init__(self, config: Config) -> None:
        self.dims = dims = config.dims()
        inner = config.size("intermediate_size", default=4 * dims.width)
        bias = config.flag("attention_bias", default=True)
        rotary = read_rotary(config, int(dims.head_size * rotary_share(config, 0.25, "rotary_pct")), dims.head_size)
        self.biases = Biases(qkv=bias, out=bias, mlp=True)
        self.qkv_groups = dims.heads
        self.epsilon = config.number("layer_norm_eps", default=1e-5)
        self.activation = config.activation("hidden_act", default="gelu")
        self.parallel = config.flag("use_parallel_residual", default=True)

        self.tokens, self.output = self._vocabulary(config, "embed_in", tied=False)
        self.layers = [self._layer(n, self._spec(rotary=rotary), inner) for n in range(dims.layers)]
        self.final_norm = self._norm("final_layer_norm")

    def rename(self, published: str) -> str | None:
        return super().rename(published.replace("embed_out.", "lm_head."))

    @classmethod
    def gguf_config(cls, file: GGUFSettings) -> dict[str, Any]:
        return {
            "intermediate_size": file.rows("blk.0.ffn_up"),
            "layer_norm_eps": file.layer_norm_epsilon,
            "attention_bias": file.has("blk.0.attn_output.bias"),
            "rotary_pct": file.rotary_share,
            "use_parallel_residual": file.get("use_parallel_residual", True),
            **file.rope(),
        }
