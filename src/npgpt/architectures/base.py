"""What every family shares: its base class, and ways to describe published tensors."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from typing import ClassVar

from npgpt.architectures.config import Config
from npgpt.backends.ops import Geometry, Linear, Norm, Ops, Rotary, Rows, Tensor
from npgpt.errors import NpgptError


class Architecture(ABC):
    """Built from a config alone. It names tensors without `prefix`, which published files may or may not have."""

    prefix: ClassVar[str] = "transformer."
    aliases: ClassVar[Mapping[str, str]] = {}  # other published names of modules -> ours

    geometry: Geometry
    tokens: Linear
    positions: Linear | None = None
    final_norm: Norm
    output: Linear

    @abstractmethod
    def __init__(self, config: Config) -> None: ...

    def embed(self, ops: Ops) -> Tensor:
        return ops.embed(self.tokens, self.positions)

    @abstractmethod
    def block(self, ops: Ops, x: Tensor, index: int) -> Tensor: ...

    def head(self, ops: Ops, x: Tensor) -> tuple[Tensor, Tensor]:
        hidden = ops.norm(x, self.final_norm)
        return hidden, ops.linear(hidden, self.output)


def linear(name: str, outputs: int, inputs: int, *, bias: bool = False, transposed: bool = False) -> Linear:
    return Linear((Rows(name, 0, outputs, outputs),), inputs, bias, transposed)


def output_matrix(config: Config, tokens: Linear, *, tied: bool, bias: bool = False) -> Linear:
    """`lm_head`, or the embedding if the two are tied; `tied` is the family's default."""
    if config.flag("tie_word_embeddings", default=tied):
        return tokens
    return linear("lm_head", tokens.outputs, tokens.inputs, bias=bias)


def fused_qkv(stored: Linear, sizes: tuple[int, int, int], order: str = "qkv") -> Linear:
    """Regroup outputs that repeat (`sizes` rows of each of `order`) into all queries, all keys, all values."""
    name, total, period = stored.key, stored.outputs, sum(sizes)
    runs, sections = list[Rows](), []
    for index in map(order.index, "qkv"):
        starts = range(sum(sizes[:index]), total, period)
        runs.extend(Rows(name, start, start + sizes[index], total) for start in starts)
        sections.append(len(starts) * sizes[index])
    return replace(stored, runs=tuple(runs), sections=tuple(sections))


def head_size(width: int, heads: int) -> int:
    if width % heads:
        raise NpgptError(f"config.json: a width of {width} can't be split among {heads} heads")
    return width // heads


def rotary(config: Config, dims: int, size: int, *, adjacent: bool = False) -> Rotary | None:
    """Rotary over the first `dims` dimensions of heads of `size`."""
    config.require("rope_scaling", {"rope_type": "default"})
    config.require("rope_parameters.rope_type", "default")
    base = config.number("rope_parameters.rope_theta", "rope_theta", "rotary_emb_base", default=10000)
    if dims % 2 or dims > size or base < 1:
        raise NpgptError(f"config.json: rotary can't turn {dims} of a head's {size} dimensions with a base of {base}")
    return Rotary(dims, base, adjacent) if dims else None
