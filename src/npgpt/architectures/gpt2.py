"""GPT-2: learned positions, a serial residual, and block matrices published as [in, out].

The other families with LayerNorms and a plain MLP share its block, as `GPTStyle`.
"""

from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

from npgpt.architectures.base import Architecture, GGUFWeights, fused_qkv, joined, linear
from npgpt.architectures.blocks import Attention, Biases, Branch
from npgpt.architectures.config import Config
from npgpt.backends.ops import Activation, AttentionSpec, Linear, ModelDims, Norm, Ops, Tensor
from npgpt.checkpoints.readers.gguf.settings import GGUFSettings


class Names(NamedTuple):
    """Of a layer's modules. The defaults are the commonest."""

    stack: str = "layers"  # the module that holds the layers
    norms: tuple[str, ...] = ("input_layernorm", "post_attention_layernorm")  # or one, which both branches share
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")  # or one, which has all three
    out: str = "self_attn.o_proj"
    mlp: tuple[str, ...] = ("mlp.dense_h_to_4h", "mlp.dense_4h_to_h")


class MLP(NamedTuple):
    up: Linear
    down: Linear
    activation: Activation

    def __call__(self, ops: Ops, x: Tensor, add: Tensor | None = None) -> Tensor:
        return ops.linear(ops.linear(x, self.up, activation=self.activation), self.down, add=add)

    def gguf(self) -> GGUFWeights:
        return {"ffn_up": self.up, "ffn_down": self.down}


class Layer(NamedTuple):
    attention_norm: Norm
    attention: Attention
    mlp_norm: Norm
    mlp: Branch


class GPTStyle(Architecture):
    """A family sets those of these attributes in which it differs, and then makes its `layers` with `_layer`."""

    names: Names
    biases = Biases(qkv=True, out=True, mlp=True)
    transposed: ClassVar[bool] = False  # whether a layer's matrices are published as [in, out]
    qkv_groups = 1  # a single module has a share of q, of k and of v so many times over
    qkv_order: ClassVar[str] = "qkv"
    epsilon = 1e-5
    parallel = False  # whether the MLP runs beside attention, as it does wherever the two share a norm
    pre_norm = True  # if not, a norm follows each residual add
    normed_residual = False  # whether a branch is added to its normed input
    activation: Activation
    layers: Sequence[Layer]

    def block(self, ops: Ops, x: Tensor, index: int) -> Tensor:
        layer = self.layers[index]
        if not self.pre_norm:
            x = ops.norm(layer.attention(ops, x, add=x), layer.attention_norm)
            return ops.norm(layer.mlp(ops, x, add=x), layer.mlp_norm)
        h = ops.norm(x, layer.attention_norm)
        mixed = layer.attention(ops, h, add=h if self.normed_residual else x)
        if layer.mlp_norm != layer.attention_norm:
            h = ops.norm(x if self.parallel else mixed, layer.mlp_norm)
        return layer.mlp(ops, h, add=h if self.normed_residual else mixed)

    def _layer(self, n: int, spec: AttentionSpec, inner: int) -> Layer:
        block = f"{self.names.stack}.{n}"
        norms = [self._norm(f"{block}.{name}") for name in self.names.norms]
        out = self._dense(f"{block}.{self.names.out}", self.dims.width, spec.heads * spec.head_size, self.biases.out)
        return Layer(norms[0], Attention(self._qkv(block), spec, out, n), norms[-1], self._mlp(block, inner))

    def _qkv(self, block: str) -> Linear:
        dims, bias, modules = self.dims, self.biases.qkv, [f"{block}.{name}" for name in self.names.qkv]
        sizes = [heads * dims.head_size for heads in (dims.heads, dims.kv_heads, dims.kv_heads)]
        if len(modules) == 3:
            return joined(*(self._dense(*each, dims.width, bias) for each in zip(modules, sizes, strict=True)))
        stored = self._dense(modules[0], sum(sizes), dims.width, bias)
        return fused_qkv(stored, [size // self.qkv_groups for size in sizes], self.qkv_order)

    def _mlp(self, block: str, inner: int) -> Branch:
        width, bias = self.dims.width, self.biases.mlp
        up, down = (f"{block}.{name}" for name in self.names.mlp)
        return MLP(self._dense(up, inner, width, bias), self._dense(down, width, inner, bias), self.activation)

    def _dense(self, name: str, outputs: int, inputs: int, bias: bool) -> Linear:
        return linear(name, outputs, inputs, bias=bias, transposed=self.transposed)

    def _norm(self, name: str) -> Norm:
        return Norm(name, self.dims.width, self.epsilon)

    def gguf_block(self, index: int) -> GGUFWeights:
        layer = self.layers[index]
        norms = {"attn_norm": layer.attention_norm, "ffn_norm": layer.mlp_norm}
        return layer.attention.gguf() | layer.mlp.gguf() | norms


class GPT2(GPTStyle):
    names = Names("h", ("ln_1", "ln_2"), qkv=("attn.c_attn",), out="attn.c_proj", mlp=("mlp.c_fc", "mlp.c_proj"))
    transposed = True
    inner_setting: ClassVar[str] = "n_inner"

    def __init__(self, config: Config) -> None:
        self.dims = self._dims(config)
        inner = config.size(self.inner_setting, default=4 * self.dims.width)
        self.epsilon = config.number("layer_norm_epsilon", default=1e-5)
        self.activation = config.activation("activation_function", default="gelu_new")

        self.tokens, self.output = self._vocabulary(config, "wte", tied=True)
        self.positions = linear("wpe", self.dims.context, self.dims.width)
        self.layers = [self._layer(n, spec, inner) for n, spec in enumerate(self._attentions(config))]
        self.final_norm = self._norm("ln_f")

    def _dims(self, config: Config) -> ModelDims:
        return config.dims(layers=12, width=768, heads=12, vocab=50257, context=1024)

    def _attentions(self, config: Config) -> list[AttentionSpec]:
        scale = self.dims.head_size**-0.5 if config.flag("scale_attn_weights", default=True) else 1.0
        by_depth = config.flag("scale_attn_by_inverse_layer_idx", default=False)
        return [self._spec(scale=scale / (n + 1) if by_depth else scale) for n in range(self.dims.layers)]

    @classmethod
    def gguf_config(cls, file: GGUFSettings) -> dict[str, Any]:
        return {
            "n_inner": file.rows("blk.0.ffn_up"),
            "layer_norm_epsilon": file.layer_norm_epsilon,
            "model_type": "gpt2",
        }
