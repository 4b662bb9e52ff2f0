"""The base class of the families."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import ClassVar

from npgpt.architectures.config import Config
from npgpt.architectures.layouts import linear
from npgpt.backends.ops import Geometry, Heads, Linear, Norm, Ops, Tensor


@dataclass(frozen=True)
class Layer:
    """A block's weights. Where attention and the MLP share a norm, the two norms are equal."""

    attention_norm: Norm
    qkv: Linear
    heads: Heads
    out: Linear
    mlp_norm: Norm
    up: Linear
    down: Linear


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

    def rename(self, published: str) -> str | None:
        """Our name for a published tensor, or None if it belongs to some other network in the same files."""
        module, dot, rest = published.removeprefix(self.prefix).partition(".")
        return self.aliases.get(module, module) + dot + rest

    def embed(self, ops: Ops) -> Tensor:
        return ops.embed(self.tokens, self.positions)

    @abstractmethod
    def block(self, ops: Ops, x: Tensor, index: int) -> Tensor: ...

    def head(self, ops: Ops, x: Tensor) -> tuple[Tensor, Tensor]:
        hidden = ops.norm(x, self.final_norm)
        return hidden, ops.linear(hidden, self.output)

    def _vocabulary(self, config: Config, embedding: str, *, tied: bool, bias: bool = False) -> tuple[Linear, Linear]:
        """The embedding and the head, which are one object if they are tied; `tied` is the family's default."""
        tokens = linear(embedding, self.geometry.vocab, self.geometry.width)
        if config.flag("tie_word_embeddings", default=tied):
            tokens = replace(tokens, bias=bias)  # looking a token up adds no bias
            return tokens, tokens
        return tokens, linear("lm_head", tokens.outputs, tokens.inputs, bias=bias)
