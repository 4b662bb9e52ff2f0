"""StarCoder2: GPT-2's block with Llama's attention, and a sliding window."""

from typing import Any

from npgpt.architectures.base import GPTStyle, Layer, linear, separate_qkv
from npgpt.architectures.config import Config
from npgpt.architectures.rope import whole_rotary
from npgpt.backends.ops import AttentionSpec, Norm
from npgpt.checkpoints.readers.gguf.settings import GGUFSettings


class StarCoder2(GPTStyle):
    prefix = "model."

    def __init__(self, config: Config) -> None:
        kv_heads = config.size("num_key_value_heads", default=2)
        self.dims = config.dims(kv_heads=kv_heads, head_size=config.optional_size("head_dim"), context=4096)
        width, size, heads = self.dims.width, self.dims.head_size, self.dims.heads
        inner = config.size("intermediate_size", default=4 * width)
        epsilon, bias = config.number("norm_epsilon", default=1e-5), config.flag("use_bias", default=True)
        window = config.optional_size("sliding_window")
        attention = AttentionSpec(heads, kv_heads, size, size**-0.5, whole_rotary(config, size), window)

        self.activation = config.activation("hidden_act", default="gelu_pytorch_tanh")
        self.tokens, self.output = self._vocabulary(config, "embed_tokens", tied=True)
        self.layers = [
            Layer(
                attention_norm=Norm(f"layers.{n}.input_layernorm", width, epsilon),
                qkv=separate_qkv(f"layers.{n}.self_attn", heads * size, kv_heads * size, width, bias=bias),
                attention=attention,
                out=linear(f"layers.{n}.self_attn.o_proj", width, heads * size, bias=bias),
                mlp_norm=Norm(f"layers.{n}.post_attention_layernorm", width, epsilon),
                up=linear(f"layers.{n}.mlp.c_fc", inner, width, bias=bias),
                down=linear(f"layers.{n}.mlp.c_proj", width, inner, bias=bias),
            )
            for n in range(self.dims.layers)
        ]
        self.final_norm = Norm("norm", width, epsilon)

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
