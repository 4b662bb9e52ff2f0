"""GPT-J: rotary on adjacent pairs, and attention beside the MLP behind one norm."""

from typing import Any

from npgpt.architectures.base import GPTStyle, Layer, linear, separate_qkv
from npgpt.architectures.config import Config
from npgpt.architectures.rope import read_rotary
from npgpt.backends.ops import AttentionSpec, Linear, Norm
from npgpt.checkpoints.readers.gguf.settings import GGUFSettings


class GPTJ(GPTStyle):
    def __init__(self, config: Config) -> None:
        config.require("rope_scaling", {}, {"rope_type": "default"}, {"type": "default"})
        for name in ("rope_parameters.rope_type", "rope_parameters.type"):
            config.require(name, "default")
        config.require("scale_attn_weights", True)
        config.require("rotary", True)
        for name in ("rope_parameters.rope_theta", "rope_theta", "rotary_emb_base"):
            config.require(name, 10000)
        self.dims = config.dims()
        width, heads, size = self.dims.width, self.dims.heads, self.dims.head_size
        inner = config.size("n_inner", default=4 * width)
        epsilon = config.number("layer_norm_epsilon", default=1e-5)
        rotary = read_rotary(config, config.size("rotary_dim", default=64), size, adjacent=True)
        norms = [Norm(f"h.{n}.ln_1", width, epsilon) for n in range(self.dims.layers)]

        self.activation = config.activation("activation_function", default="gelu_new")
        self.tokens, self.output = self._vocabulary(config, "wte", tied=False, bias=True)
        self.layers = [
            Layer(
                attention_norm=norm,
                qkv=self._qkv(config, f"h.{n}.attn"),
                attention=AttentionSpec(heads, heads, size, size**-0.5, rotary),
                out=linear(f"h.{n}.attn.out_proj", width, width),
                mlp_norm=norm,
                up=linear(f"h.{n}.mlp.fc_in", inner, width, bias=True),
                down=linear(f"h.{n}.mlp.fc_out", width, inner, bias=True),
            )
            for n, norm in enumerate(norms)
        ]
        self.final_norm = Norm("ln_f", width, epsilon)

    def _qkv(self, config: Config, module: str) -> Linear:
        width = self.dims.width
        return separate_qkv(module, width, width, width)

    @classmethod
    def gguf_config(cls, file: GGUFSettings) -> dict[str, Any]:
        return {
            "n_inner": file.rows("blk.0.ffn_up"),
            "layer_norm_epsilon": file.layer_norm_epsilon,
            "model_type": "gptj",
            "rotary_dim": file.size("rope.dimension_count", 64),
            **file.rope(),
        }
