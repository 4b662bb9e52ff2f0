"""GPT-2: learned positions, a serial residual, and block matrices published as [in, out]."""

from dataclasses import dataclass

from npgpt.architectures.base import Architecture, fused_qkv, head_size, linear, output_matrix
from npgpt.architectures.config import MAX_LAYERS, Config
from npgpt.backends.ops import Geometry, Heads, Linear, Norm, Ops, Tensor


@dataclass(frozen=True)
class Layer:
    attention_norm: Norm
    qkv: Linear
    heads: Heads
    out: Linear
    mlp_norm: Norm
    up: Linear
    down: Linear


class GPT2(Architecture):
    def __init__(self, config: Config) -> None:
        config.require("add_cross_attention", False)
        layers = config.size("n_layer", "num_hidden_layers", default=12, most=MAX_LAYERS)
        width = config.size("n_embd", "hidden_size", default=768)
        heads = config.size("n_head", "num_attention_heads", default=12)
        context = config.size("n_positions", "max_position_embeddings", default=1024)
        vocab = config.size("vocab_size", default=50257)
        inner = config.size("n_inner", default=4 * width)
        epsilon = config.number("layer_norm_epsilon", default=1e-5)
        size = head_size(width, heads)
        scale = size**-0.5 if config.flag("scale_attn_weights", default=True) else 1.0
        by_depth = config.flag("scale_attn_by_inverse_layer_idx", default=False)

        def conv(name: str, outputs: int, inputs: int) -> Linear:
            return linear(name, outputs, inputs, bias=True, transposed=True)

        self.geometry = Geometry(layers, width, heads, heads, size, vocab, context)
        self.activation = config.activation("activation_function", default="gelu_new")
        self.tokens = linear("wte", vocab, width)
        self.positions = linear("wpe", context, width)
        self.layers = [
            Layer(
                attention_norm=Norm(f"h.{n}.ln_1", width, epsilon),
                qkv=fused_qkv(conv(f"h.{n}.attn.c_attn", 3 * width, width), (width, width, width)),
                heads=Heads(heads, heads, size, scale / (n + 1) if by_depth else scale),
                out=conv(f"h.{n}.attn.c_proj", width, width),
                mlp_norm=Norm(f"h.{n}.ln_2", width, epsilon),
                up=conv(f"h.{n}.mlp.c_fc", inner, width),
                down=conv(f"h.{n}.mlp.c_proj", width, inner),
            )
            for n in range(layers)
        ]
        self.final_norm = Norm("ln_f", width, epsilon)
        self.output = output_matrix(config, self.tokens, tied=True)

    def block(self, ops: Ops, x: Tensor, index: int) -> Tensor:
        layer = self.layers[index]
        attended = ops.attention(ops.linear(ops.norm(x, layer.attention_norm), layer.qkv), layer.heads)
        x = ops.linear(attended, layer.out, add=x)
        hidden = ops.linear(ops.norm(x, layer.mlp_norm), layer.up, activation=self.activation)
        return ops.linear(hidden, layer.down, add=x)
