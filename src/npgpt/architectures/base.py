"""The base class of the families, and ways to describe their published matrices.

The files' quirks end here: a Linear is always [outputs, inputs], with all of q, then k, then v.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, Self

from npgpt.architectures.config import Config
from npgpt.backends.ops import AttentionSpec, Linear, ModelDims, Norm, Ops, RowRange, Tensor, Vector
from npgpt.checkpoints.readers.gguf.settings import GGUFSettings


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
    interleaved_experts: ClassVar[bool] = False  # whether stacked experts are [in, out], with gate and up in turn
    gguf_adjacent_pairs: ClassVar[bool] = False  # whether GGUF moves the rows of q and k that RoPE pairs side by side

    dims: ModelDims
    tokens: Linear
    positions: Linear | None = None
    types: Linear | None = None  # an encoder's rows for the first and the second text of a pair
    layers: Sequence[Layer]
    final_norm: Norm
    output: Linear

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
        return self.aliases.get(module, module) + dot + rest

    def embed(self, ops: Ops) -> Tensor:
        return ops.embed(self.tokens, self.positions)

    @abstractmethod
    def block(self, ops: Ops, x: Tensor, index: int) -> Tensor: ...

    def _attend(self, ops: Ops, qkv: Tensor, index: int) -> Tensor:
        """A block's self-attention: it stores its keys and values, and attends to them and the earlier tokens'."""
        attention = self.layers[index].attention
        ops.store_kv(qkv, attention, index)
        return ops.attend(qkv, attention, index)

    def head(self, ops: Ops, x: Tensor) -> tuple[Tensor, Tensor | None]:
        hidden = ops.norm(x, self.final_norm)
        return hidden, ops.linear(hidden, self.output)

    @classmethod
    def gguf_config(cls, file: GGUFSettings) -> dict[str, Any]:
        """The config of a GGUF file, beyond `file.common()`. It records no activation: the family's usual one holds."""
        raise NotImplementedError

    def gguf_ends(self) -> dict[str, Linear | Vector]:
        """The weights outside the blocks, by their names in GGUF."""
        ends: dict[str, Linear | Vector] = {
            "token_embd": self.tokens,
            "output_norm": self.final_norm,
            "output": self.output,
        }
        return ends | ({"position_embd": self.positions} if self.positions else {})

    def gguf_block(self, index: int) -> dict[str, Linear | Vector]:
        """A block's weights, by their names in GGUF."""
        layer = self.layers[index]
        weights: dict[str, Linear | Vector] = {
            "attn_norm": layer.attention_norm,
            "attn_qkv": layer.qkv,
            "attn_output": layer.out,
            "ffn_norm": layer.mlp_norm,
            "ffn_up": layer.up,
            "ffn_down": layer.down,
        }
        if len({rows.name for rows in layer.qkv.ranges}) == 3:
            for part, rows in zip("qkv", layer.qkv.ranges, strict=True):
                weights[f"attn_{part}"] = replace(layer.qkv, ranges=(rows,), sections=())
        return weights | dict(zip(("attn_q_norm", "attn_k_norm"), layer.attention.qk_norms or (), strict=False))

    def _vocabulary(
        self, config: Config, embedding: str, *, tied: bool, bias: bool = False, width: int | None = None
    ) -> tuple[Linear, Linear]:
        """The embedding and the head, which are one object if they are tied; `tied` is the family's default."""
        tokens = linear(embedding, self.dims.vocab, width or self.dims.width)
        if config.flag("tie_word_embeddings", default=tied):
            tokens = replace(tokens, bias=bias)  # looking a token up adds no bias
            return tokens, tokens
        return tokens, linear("lm_head", tokens.outputs, tokens.inputs, bias=bias)


def linear(name: str, outputs: int, inputs: int, *, bias: bool = False, transposed: bool = False) -> Linear:
    return Linear((RowRange(name, 0, outputs, outputs),), inputs, bias, transposed)


def fused_qkv(stored: Linear, sizes: tuple[int, int, int], order: str = "qkv") -> Linear:
    """Regroup outputs that repeat (`sizes` rows of each of `order`) into all queries, all keys, all values."""
    name, total, period = stored.key, stored.outputs, sum(sizes)
    ranges, sections = list[RowRange](), []
    for index in map(order.index, "qkv"):
        starts = range(sum(sizes[:index]), total, period)
        for start in starts:
            first = ranges.pop().start if ranges and ranges[-1].stop == start else start  # neighbours make one range
            ranges.append(RowRange(name, first, start + sizes[index], total))
        sections.append(len(starts) * sizes[index])
    return replace(stored, ranges=tuple(ranges), sections=tuple(sections))


def separate_qkv(module: str, queries: int, keys: int, inputs: int, *, bias: bool = False) -> Linear:
    """The `q_proj`, `k_proj` and `v_proj` of a module as one matrix."""
    sizes = queries, keys, keys
    ranges = tuple(RowRange(f"{module}.{part}_proj", 0, size, size) for part, size in zip("qkv", sizes, strict=True))
    return Linear(ranges, inputs, bias, sections=sizes)
