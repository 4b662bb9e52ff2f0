"""The base class of the families, and ways to describe their published matrices.

The files' quirks end here: a Linear is always [outputs, inputs], with all of q, then k, then v.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from typing import Any, ClassVar, Literal, NamedTuple, Self

import numpy as np

from npgpt.architectures.config import Config
from npgpt.backends.ops import AttentionSpec, Linear, ModelDims, Norm, Ops, RowRange, SoftCap, Tensor, Vector
from npgpt.checkpoints.readers.gguf.settings import GGUFSettings


class Converted(NamedTuple):
    """A weight whose values llama.cpp's converter moved or changed, in a way that its description doesn't tell."""

    weight: Linear | Vector
    rows: np.ndarray | None = None  # where GGUF has each row
    columns: np.ndarray | None = None
    negative_exp: bool = False  # whether GGUF holds -exp(x)


GGUFWeights = dict[str, Linear | Vector | Converted | None]  # by GGUF's names; None if a file may have it to no purpose


class HeadLayer(NamedTuple):
    """A published module that acts on a text's pooled vector: a matrix or, with an `epsilon`, a LayerNorm."""

    module: str
    activation: str = "identity"
    epsilon: float | None = None


class Classifier(NamedTuple):
    """The head that a family's ...ForSequenceClassification adds."""

    pooling: Literal["cls", "mean", "last"]
    layers: tuple[HeadLayer, ...]


class Architecture(ABC):
    """Built from a config alone. It names tensors without `prefix`, which published files may or may not have."""

    modality: ClassVar[Literal["text", "speech"]] = "text"
    causal: ClassVar[bool] = True  # an encoder is not
    prefix: ClassVar[str] = "transformer."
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
    classifier = Classifier("last", (HeadLayer("score"),))

    @abstractmethod
    def __init__(self, config: Config) -> None: ...

    def replace(self, **attributes: Any) -> Self:
        """A copy with other attributes. An architecture never changes once it is built."""
        other = copy(self)
        vars(other).update(attributes)
        return other

    def rename(self, published: str) -> str | None:
        """Our name for a published tensor, or None if it belongs to some other network in the same files."""
        return published.removeprefix(self.prefix) + ".weight" * published.endswith(self.bare_tensors)

    def embed(self, ops: Ops) -> Tensor:
        x = ops.embed(self.tokens, self.positions, self.types, gain=self.embedding_gain)
        return ops.norm(x, self.embedding_norm) if self.embedding_norm else x

    @abstractmethod
    def block(self, ops: Ops, x: Tensor, index: int) -> Tensor: ...

    def head(self, ops: Ops, x: Tensor) -> tuple[Tensor, Tensor | None]:
        hidden = ops.norm(x, self.final_norm)
        return hidden, ops.linear(hidden, self.output, activation=self.logit_cap)

    def multi_token_head(self) -> "Architecture | None":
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

    def _spec(self, **settings: Any) -> AttentionSpec:
        """Attention with the model's heads and the usual scale, but for these settings."""
        dims = self.dims
        return replace(AttentionSpec(dims.heads, dims.kv_heads, dims.head_size, dims.head_size**-0.5), **settings)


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


def fused_qkv(stored: Linear, sizes: Sequence[int], order: str = "qkv") -> Linear:
    """Regroup outputs that repeat (`sizes` rows of each of `order`) into all queries, all keys, all values."""
    parts = split(stored, **dict(zip(order, sizes, strict=True)))
    qkv = joined(*(parts[order.index(part)] for part in "qkv"))
    return replace(qkv, ranges=stored.ranges) if order == "qkv" and sum(sizes) == stored.outputs else qkv
