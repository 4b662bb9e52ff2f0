"""GPT-NeoX and Pythia: rotary on part of each head, and attention beside the MLP or before it."""

from typing import Any, ClassVar

from npgpt.architectures.base import GPTStyle, Layer, fused_qkv, linear
from npgpt.architectures.config import Config
from npgpt.architectures.rope import read_rotary, rotary_share
from npgpt.backends.ops import AttentionSpec, Norm
from npgpt.checkpoints.readers.gguf.settings import GGUFSettings


class GPTNeoX(GPTStyle):
    prefix = "gpt_neox."
    aliases: ClassVar = {"embed_out": "lm_head"}

    def __init__(self, config: Config) -> None:
        self.dims = config.dims()
        width, heads, size = self.dims.width, self.dims.heads, self.dims.head_size
        inner = config.size("intermediate_size", default=4 * width)
        epsilon = config.number("layer_norm_eps", default=1e-5)
        bias = config.flag("attention_bias", default=True)
        rotary = read_rotary(config, int(size * rotary_share(config, 0.25, "rotary_pct")), size)
        attention = AttentionSpec(heads, heads, size, size**-0.5, rotary)

        self.activation = config.activation("hidden_act", default="gelu")
        self.parallel = config.flag("use_parallel_residual", default=True)
        self.tokens, self.output = self._vocabulary(config, "embed_in", tied=False)
        self.layers = [
            Layer(
                attention_norm=Norm(f"layers.{n}.input_layernorm", width, epsilon),
                qkv=fused_qkv(
                    linear(f"layers.{n}.attention.query_key_value", 3 * width, width, bias=bias), (size, size, size)
                ),
                attention=attention,
                out=linear(f"layers.{n}.attention.dense", width, width, bias=bias),
                mlp_norm=Norm(f"layers.{n}.post_attention_layernorm", width, epsilon),
                up=linear(f"layers.{n}.mlp.dense_h_to_4h", inner, width, bias=True),
                down=linear(f"layers.{n}.mlp.dense_4h_to_h", width, inner, bias=True),
            )
            for n in range(self.dims.layers)
        ]
        self.final_norm = Norm("final_layer_norm", width, epsilon)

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
