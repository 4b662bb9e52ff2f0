"""The base class of the families, and ways to describe their published matrices.

The files' quirks end here: a Linear is always [outputs, inputs], with all of q, then k, then v.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, Self

import numpy as np

from npgpt.architectures.config import Config
from npgpt.backends.ops import (
    Activation,
    AttentionSpec,
    Linear,
    ModelDims,
    Norm,
    Ops,
    RowRange,
    SoftCap,
    Tensor,
    Vector,
)
from npgpt.checkpoints.readers.gguf.settings import GGUFSettings

if TYPE_CHECKING:
    from npgpt.architectures.multi_token import MultiTokenHead


class Converted(NamedTuple):
    """A weight whose values llama.cpp's converter moved or changed, in a way that its description doesn't tell."""

    weight: Linear | Vector
    rows: np.ndarray | None = None  # where GGUF has each row
    columns: np.ndarray | None = None
    negative_exp: bool = False  # whether GGUF holds -exp(x)


GGUFWeights = dict[str, Linear | Vector | Converted | None]  # by GGUF's names; None if a file may have it to no purpose


@dataclass(frozen=True)
class Layer:
    """A block's weights. Where attention and the MLP share a norm, the two norms are equal."""

    attention_norm: Norm
    qkv: Linear
    attention: AttentionSpec
    out: Linear
    mlp_norm: Norm
    up: Linear
    down: Linear


class Architecture(ABC):
    """Built from a config alone. It names tensors without `prefix`, which published files may or may not have."""

    modality: ClassVar[Literal["text", "speech"]] = "text"
    causal: ClassVar[bool] = True  # an encoder is not
    prefix: ClassVar[str] = "transformer."
    aliases: ClassVar[Mapping[str, str]] = {}  # other published names of modules -> ours
    bare_tensors: ClassVar[tuple[str, ...]] = ()  # the ends of names that are published without `.weight`
    interleaved_experts: ClassVar[bool] = False  # whether stacked experts are [in, out], with gate and up in turn
    gguf_adjacent_pairs: ClassVar[bool] = False  # whether GGUF moves the rows of q and k that RoPE pairs side by side

    dims: ModelDims
    tokens: Linear
    positions: Linear | None = None
    types: Linear | None = None  # an encoder's rows for the first and the second text of a pair
    embedding_gain: float = 1
    embedding_norm: Norm | None = None
    final_norm: Norm
    output: Linear
    logit_cap: SoftCap | None = None

    @abstractmethod
    def __init__(self, config: Config) -> None: ...

    def replace(self, **attributes: Any) -> Self:
        """A copy with other attributes. An architecture never changes once it is built."""
        other = copy(self)
        vars(other).update(attributes)
        return other

    def rename(self, published: str) -> str | None:
        """Our name for a published tensor, or None if it belongs to some other network in the same files."""
        module, dot, rest = published.removeprefix(self.prefix).partition(".")
        return self.aliases.get(module, module) + dot + rest + ".weight" * published.endswith(self.bare_tensors)

    def embed(self, ops: Ops) -> Tensor:
        x = ops.embed(self.tokens, self.positions, self.types, gain=self.embedding_gain)
        return ops.norm(x, self.embedding_norm) if self.embedding_norm else x

    @abstractmethod
    def block(self, ops: Ops, x: Tensor, index: int) -> Tensor: ...

    def head(self, ops: Ops, x: Tensor) -> tuple[Tensor, Tensor | None]:
        hidden = ops.norm(x, self.final_norm)
        return hidden, ops.linear(hidden, self.output, activation=self.logit_cap)

    def multi_token_head(self) -> "MultiTokenHead | None":
        """The network that guesses the token after the next, in a family whose checkpoints may have one."""
        return None

    @classmethod
    def gguf_config(cls, file: GGUFSettings) -> dict[str, Any]:
        """The config of a GGUF file, beyond `file.common()`. It records no activation: the family's usual one holds."""
        raise NotImplementedError

    def gguf_ends(self) -> GGUFWeights:
        """The weights outside the blocks."""
        tables = {"token_embd": self.tokens, "position_embd": self.positions, "token_types": self.types}
        norms = {"token_embd_norm": self.embedding_norm, "output_norm": getattr(self, "final_norm", None)}
        return {name: weight for name, weight in (tables | norms | {"output": self.output}).items() if weight}

    @abstractmethod
    def gguf_block(self, index: int) -> GGUFWeights: ...

    def _vocabulary(
        self, config: Config, embedding: str, *, tied: bool, bias: bool = False, width: int | None = None
    ) -> tuple[Linear, Linear]:
        """The embedding and the head, which are one object if they are tied; `tied` is the family's default."""
        tokens = linear(embedding, self.dims.vocab, width or self.dims.width)
        if config.flag("tie_word_embeddings", default=tied):
            tokens = replace(tokens, bias=bias)  # looking a token up adds no bias
            return tokens, tokens
        return tokens, linear("lm_head", tokens.outputs, tokens.inputs, bias=bias)


class GPTStyle(Architecture):
    """GPT-2's block, for the families whose every layer is attention and a plain MLP."""

    layers: Sequence[Layer]
    activation: Activation
    parallel: bool = False  # whether the MLP runs beside attention, as it does wherever the two share a norm
    pre_norm: bool = True  # if not, a norm follows each residual add
    normed_residual: bool = False  # whether a branch is added to its normed input

    def block(self, ops: Ops, x: Tensor, index: int) -> Tensor:
        layer = self.layers[index]
        h = ops.norm(x, layer.attention_norm) if self.pre_norm else x
        attended = self._attend(ops, ops.linear(h, layer.qkv), index)
        mixed = ops.linear(attended, layer.out, add=h if self.normed_residual else x)
        if not self.pre_norm:
            h = ops.norm(mixed, layer.attention_norm)
            return ops.norm(ops.linear(self._expand(ops, h, index), layer.down, add=h), layer.mlp_norm)
        if layer.mlp_norm != layer.attention_norm:
            h = ops.norm(x if self.parallel else mixed, layer.mlp_norm)
        return ops.linear(self._expand(ops, h, index), layer.down, add=h if self.normed_residual else mixed)

    def _expand(self, ops: Ops, x: Tensor, index: int) -> Tensor:
        return ops.linear(x, self.layers[index].up, activation=self.activation)

    def _attend(self, ops: Ops, qkv: Tensor, index: int) -> Tensor:
        """A block's self-attention: it stores its keys and values, and attends to them and the earlier tokens'."""
        attention = self.layers[index].attention
        ops.store_kv(qkv, attention, index)
        return ops.attend(qkv, attention, index)

    def gguf_block(self, index: int) -> GGUFWeights:
        layer = self.layers[index]
        norms = {"attn_norm": layer.attention_norm, "ffn_norm": layer.mlp_norm}
        mlp = {"ffn_up": layer.up, "ffn_down": layer.down}
        return gguf_attention(layer.qkv, layer.attention, layer.out) | norms | mlp


def gguf_attention(qkv: Linear, attention: AttentionSpec, out: Linear) -> GGUFWeights:
    """Where q, k and v are published apart, a file may have them apart or joined."""
    weights: GGUFWeights = {"attn_qkv": qkv, "attn_output": out}
    if len(modules := modules_of(qkv)) == 3 or modules[0].key.endswith(".q_proj"):
        weights |= zip(("attn_q", "attn_k", "attn_v"), modules, strict=False)
        weights["attn_qkv"] = joined(*modules)
    if attention.sinks:
        weights["attn_sinks"] = attention.sinks
    return weights | dict(zip(("attn_q_norm", "attn_k_norm"), attention.qk_norms or (), strict=False))


def linear(name: str, outputs: int, inputs: int, *, bias: bool = False, transposed: bool = False) -> Linear:
    return Linear((RowRange(name, 0, outputs, outputs),), inputs, bias, transposed)


def modules_of(matrix: Linear) -> list[Linear]:
    """The whole of each published module that a matrix has rows of."""
    totals = {rows.name: rows.total for rows in matrix.ranges}
    return [linear(name, total, matrix.inputs, bias=matrix.bias) for name, total in totals.items()]


def joined(*parts: Linear) -> Linear:
    """Matrices that read the same rows, as one, with a section for each."""
    ranges = tuple(rows for part in parts for rows in part.ranges)
    return replace(parts[0], ranges=ranges, sections=tuple(part.outputs for part in parts), role="")


def split(stored: Linear, **sizes: int) -> list[Linear]:
    """A matrix for each role in a module whose outputs repeat so many rows of each, once or more."""
    name, total, period = stored.key, stored.outputs, sum(sizes.values())
    parts, first = [], 0
    for role, size in sizes.items():
        ranges = tuple(RowRange(name, start, start + size, total) for start in range(first, total, period))
        parts.append(replace(stored, ranges=ranges, role=role))
        first += size
    return parts


def fused_qkv(stored: Linear, sizes: tuple[int, int, int], order: str = "qkv") -> Linear:
    """Regroup outputs that repeat (`sizes` rows of each of `order`) into all queries, all keys, all values."""
    parts = split(stored, **dict(zip(order, sizes, strict=True)))
    qkv = joined(*(parts[order.index(part)] for part in "qkv"))
    return replace(qkv, ranges=stored.ranges) if order == "qkv" and sum(sizes) == stored.outputs else qkv


def separate_qkv(module: str, queries: int, keys: int, inputs: int, *, bias: bool = False) -> Linear:
    """The `q_proj`, `k_proj` and `v_proj` of a module as one matrix."""
    sizes = {"q": queries, "k": keys, "v": keys}
    return joined(*(linear(f"{module}.{part}_proj", size, inputs, bias=bias) for part, size in sizes.items()))
