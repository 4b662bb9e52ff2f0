"""OPT: GPT-2's block with ReLU and Llama's names. Its norms come before each branch, or after each residual.

The 350M has a narrower embedding, with a matrix on the way in and another on the way out.
"""

from npgpt.architectures.base import GPTStyle, Layer, linear, separate_qkv
from npgpt.architectures.config import Config
from npgpt.backends.ops import AttentionSpec, Linear, Norm, Ops, RowRange, Tensor

_SPARE_POSITIONS = 2  # the table's first rows, which no token uses


class OPT(GPTStyle):
    prefix = "model."

    def __init__(self, config: Config) -> None:
        self.dims = config.dims()
        width, heads, size = self.dims.width, self.dims.heads, self.dims.head_size
        config.require("layer_norm_elementwise_affine", True)
        inner, bias = config.size("ffn_dim", default=3072), config.flag("enable_bias", default=True)
        token_width = config.size("word_embed_proj_dim", default=width)
        rows = _SPARE_POSITIONS + self.dims.context

        self.pre_norm = config.flag("do_layer_norm_before", default=True)
        self.has_final_norm = self.pre_norm and not config.flag("_remove_final_layer_norm", default=False)
        self.activation = config.activation("activation_function", default="relu")
        self.tokens, self.output = self._vocabulary(config, "embed_tokens", tied=True, width=token_width)
        self.project_in = linear("project_in", width, token_width) if token_width != width else None
        self.project_out = linear("project_out", token_width, width) if token_width != width else None
        self.positions = Linear((RowRange("embed_positions", _SPARE_POSITIONS, rows, rows),), width)
        self.layers = [
            Layer(
                attention_norm=Norm(f"layers.{n}.self_attn_layer_norm", width, 1e-5),
                qkv=separate_qkv(f"layers.{n}.self_attn", width, width, width, bias=bias),
                attention=AttentionSpec(heads, heads, size, size**-0.5),
                out=linear(f"layers.{n}.self_attn.out_proj", width, width, bias=bias),
                mlp_norm=Norm(f"layers.{n}.final_layer_norm", width, 1e-5),
                up=linear(f"layers.{n}.fc1", inner, width, bias=bias),
                down=linear(f"layers.{n}.fc2", width, inner, bias=bias),
            )
            for n in range(self.dims.layers)
        ]
        self.final_norm = Norm("final_layer_norm", width, 1e-5)

    def rename(self, published: str) -> str | None:
        return published.removeprefix(self.prefix).removeprefix("decoder.")

    def embed(self, ops: Ops) -> Tensor:
        if self.project_in is None:
            return super().embed(ops)
        return ops.linear(ops.embed(self.tokens), self.project_in, add=ops.embed(None, self.positions))

    def head(self, ops: Ops, x: Tensor) -> tuple[Tensor, Tensor]:
        hidden = ops.norm(x, self.final_norm) if self.has_final_norm else x
        return hidden, ops.linear(ops.linear(hidden, self.project_out) if self.project_out else hidden, self.output)
