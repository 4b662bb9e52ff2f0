"""OPT: GPT-2's block with ReLU and Llama's names. Its norms come before each branch, or after each residual.

The 350M has a narrower embedding, with a matrix on the way in and another on the way out.
"""

from npgpt.architectures.base import linear
from npgpt.architectures.blocks import Biases
from npgpt.architectures.config import Config
from npgpt.architectures.gpt2 import GPTStyle, Names
from npgpt.backends.ops import Linear, Ops, RowRange, Tensor

_SPARE_POSITIONS = 2  # the table's first rows, which no token uses


class OPT(GPTStyle):
    prefix = "model."
    names = Names(norms=("self_attn_layer_norm", "final_layer_norm"), out="self_attn.out_proj", mlp=("fc1", "fc2"))

    def __init__(self, config: Config) -> None:
        config.require("layer_norm_elementwise_affine", True)
        self.dims = config.dims()
        width, rows = self.dims.width, _SPARE_POSITIONS + self.dims.context
        inner, bias = config.size("ffn_dim", default=3072), config.flag("enable_bias", default=True)
        token_width = config.size("word_embed_proj_dim", default=width)
        self.biases = Biases(qkv=bias, out=bias, mlp=bias)
        self.pre_norm = config.flag("do_layer_norm_before", default=True)
        self.has_final_norm = self.pre_norm and not config.flag("_remove_final_layer_norm", default=False)
        self.activation = config.activation("activation_function", default="relu")

        self.tokens, self.output = self._vocabulary(config, "embed_tokens", tied=True, width=token_width)
        self.project_in = linear("project_in", width, token_width) if token_width != width else None
        self.project_out = linear("project_out", token_width, width) if token_width != width else None
        self.positions = Linear((RowRange("embed_positions", _SPARE_POSITIONS, rows, rows),), width)
        self.layers = [self._layer(n, self._spec(), inner) for n in range(self.dims.layers)]
        self.final_norm = self._norm("final_layer_norm")

    def rename(self, published: str) -> str | None:
        return published.removeprefix(self.prefix).removeprefix("decoder.")

    def embed(self, ops: Ops) -> Tensor:
        if self.project_in is None:
            return super().embed(ops)
        return ops.linear(ops.embed(self.tokens), self.project_in, add=ops.embed(None, self.positions))

    def head(self, ops: Ops, x: Tensor) -> tuple[Tensor, Tensor]:
        hidden = ops.norm(x, self.final_norm) if self.has_final_norm else x
        return hidden, ops.linear(ops.linear(hidden, self.project_out) if self.project_out else hidden, self.output)
