"""StarCoder2: GPT-2's block with Llama's attention, and a sliding window."""

from typing import Any

from npgpt.architectures.blocks import Biases
from npgpt.architectures.config import Config
from npgpt.architectures.gpt2 import GPTStyle, Names
from npgpt.architectures.rope import whole_rotary
from npgpt.checkpoints.readers.gguf.settings import GGUFSettings


class StarCoder2(GPTStyle):
    prefix = "model."
    names = Names(mlp=("mlp.c_fc", "mlp.c_proj"))

    def __init__(self, config: Config) -> None:
        kv_heads = config.size("num_key_value_heads", default=2)
        self.dims = dims = config.dims(kv_heads=kv_heads, head_size=config.optional_size("head_dim"), context=4096)
        inner, bias = config.size("intermediate_size", default=4 * dims.width), config.flag("use_bias", default=True)
        spec = self._spec(rotary=whole_rotary(config, dims.head_size), window=config.optional_size("sliding_window"))
        self.biases = Biases(qkv=bias, out=bias, mlp=bias)
        self.epsilon = config.number("norm_epsilon", default=1e-5)
        self.activation = config.activation("hidden_act", default="gelu_pytorch_tanh")

        self.tokens, self.output = self._vocabulary(config, "embed_tokens", tied=True)
        self.layers = [self._layer(n, spec, inner) for n in range(dims.layers)]
        self.final_norm = self._norm("norm")

    @classmethod
    def gguf_config(cls, file: GGUFSettings) -> dict[str, Any]:
        return {
            "intermediate_size": file.rows("blk.0.ffn_up"),
            "norm_epsilon": file.layer_norm_epsilon,
            "num_key_value_heads": file.kv_heads,
            "head_dim": file.head_size,
            "use_bias": file.has("blk.0.attn_output.bias"),
            **file.rope(),
        }
