"""The operations that an architecture composes, and the descriptions of the weights that they take.

A description holds names and shapes, never values: a backend looks the values up by the description's `key`.
"""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from npgpt.system.arrays import round_up
from npgpt.weights.format import TILE, to_bfloat16, to_float32

Activation = Literal["gelu_tanh", "gelu_erf", "relu", "silu"]


class SoftCap(NamedTuple):
    """An activation: limit x tanh(x / limit)."""

    limit: float


class Tensor(Protocol):
    """Float32 rows, one a token. Only the backend that made it can look inside."""


class RowRange(NamedTuple):
    """Outputs `start` to `stop` of the published module `name`, which has `total` outputs."""

    name: str
    start: int
    stop: int
    total: int


@dataclass(frozen=True)
class Linear:
    """A matrix [outputs, inputs], made of ranges of rows from published `<name>.weight` and `<name>.bias` tensors."""

    ranges: tuple[RowRange, ...]
    inputs: int
    bias: bool = False
    transposed: bool = False  # published as [inputs, outputs]
    sections: tuple[int, ...] = ()  # the sizes of groups of outputs with different jobs, such as q, k and v
    role: str = ""  # tells apart matrices that are cut from one published module
    experts: int = 0  # if it stands for so many matrices of one shape, it has a range for each

    @property
    def key(self) -> str:
        return f"{self.ranges[0].name}.{self.role}" if self.role else self.ranges[0].name

    @property
    def outputs(self) -> int:
        return sum(rows.stop - rows.start for rows in self.ranges[: 1 if self.experts else None])

    @property
    def rows(self) -> int:
        """The rows that it takes in memory, where each expert starts a tile."""
        return self.experts * round_up(self.outputs, TILE) or self.outputs

    def expert(self, index: int) -> "Linear":
        return replace(self, ranges=(self.ranges[index],), experts=0)


@dataclass(frozen=True)
class Experts:
    """A mixture of gated MLPs. Each token takes the `chosen` with the largest logits, weighted by their softmax."""

    router: Linear
    gate: Linear
    up: Linear
    down: Linear
    chosen: int
    renormalise: bool = True  # whether the softmax is over the chosen ones, and not over all
    activation: Activation = "silu"
    limit: float | None = None  # gpt-oss's clamped SwiGLU takes the activation's place


@dataclass(frozen=True)
class Norm:
    """LayerNorm with a bias, or RMSNorm without one."""

    key: str
    width: int
    epsilon: float
    rms: bool = False
    offset: float = 0  # is added to the published weight


@dataclass(frozen=True)
class Rotary:
    """RoPE: rotates pair i of a head's first `dims` dimensions by position x base^(-2i/dims) / divisors[i]."""

    dims: int
    base: float = 10000.0
    adjacent: bool = False  # the pair is (2i, 2i + 1), not (i, i + dims/2)
    divisors: tuple[float, ...] = ()
    long_divisors: tuple[float, ...] = ()  # LongRoPE's, for all tokens of a sequence that is past its short context
    short_context: int | None = None
    gain: float = 1  # of the cosines and sines

    def table(self, slots: np.ndarray, long: bool = False) -> np.ndarray:
        """[slots, 2, pairs]: cosines and sines of angles that are rounded to float32, as they were in training."""
        exponents = np.arange(0, self.dims, 2, dtype=np.float32) / np.float32(self.dims)
        frequencies = 1 / (self.base ** exponents.astype(np.float64)).astype(np.float32)
        if divisors := (long and self.long_divisors) or self.divisors:
            frequencies /= np.array(divisors, np.float32)
        angles = np.outer(slots.astype(np.float32), frequencies).astype(np.float64)
        return np.stack([np.cos(angles), np.sin(angles)], axis=1).astype(np.float32) * np.float32(self.gain)


@dataclass(frozen=True)
class AttentionSpec:
    """Causal attention over rows laid out as all queries, all keys, all values."""

    heads: int
    kv_heads: int
    head_size: int
    scale: float
    rotary: Rotary | None = None
    window: int | None = None  # how many tokens a query sees, its own included
    alibi: Literal["plain", "falcon"] | None = None  # Falcon's is rounded to bfloat16, then scaled with the scores
    qk_norms: tuple[Norm, Norm] | None = None  # of each query head and each key head, before RoPE
    sinks: Norm | None = None  # a vector, stored as an RMSNorm's is: each head's score for a key that has no value

    def alibi_bias(self, slots: np.ndarray) -> np.ndarray:
        """[heads, slots]: what is added to the scaled score of the key in each slot."""

        def rounded(values: np.ndarray) -> np.ndarray:
            return to_float32(to_bfloat16(values))

        power = 2 ** (self.heads.bit_length() - 1)
        exponents = np.concatenate([8 * np.arange(1, power + 1), 4 * np.arange(1, 2 * (self.heads - power), 2)])
        slopes = (2.0 ** (-exponents / power)).astype(np.float32)
        if self.alibi == "plain":
            return np.outer(slopes, slots.astype(np.float32))
        return rounded(np.outer(rounded(slopes), rounded(slots))) * np.float32(self.scale)


@dataclass(frozen=True)
class ModelDims:
    """The sizes that a model reports. A layer's own AttentionSpec may differ from them."""

    layers: int
    width: int
    heads: int
    kv_heads: int
    head_size: int
    vocab: int
    context: int  # cache slots that one sequence may fill
    max_ids: int | None = None  # of those, how many may be ids and not given rows, if not all
    short_context: int | None = None  # a longer sequence is computed anew, with LongRoPE's long divisors
    experts: int = 0  # in each layer that has them


class Ops(Protocol):
    """What an architecture computes with. Each backend has its own."""

    def embed(self, tokens: Linear | None, positions: Linear | None = None, *, gain: float = 1) -> Tensor:
        """Each token's row of `tokens` times `gain`, plus its position's row. Rows given as input pass through."""

    def norm(self, x: Tensor, norm: Norm, *, add: Tensor | None = None) -> Tensor:
        """norm(x) + add"""

    def linear(
        self,
        x: Tensor,
        weight: Linear,
        *,
        activation: Activation | SoftCap | None = None,
        times: Tensor | None = None,
        add: Tensor | None = None,
    ) -> Tensor:
        """activation(x @ weight.T + bias) * times + add"""

    def experts(self, x: Tensor, experts: Experts, *, add: Tensor | None = None) -> Tensor:
        """The weighted sum of each token's chosen experts, + add"""

    def store_kv(self, qkv: Tensor, attention: AttentionSpec, entry: int) -> None:
        """Keep these rows' keys and values in the cache. `entry` names their place there: it is the block's index."""

    def attend(self, queries: Tensor, attention: AttentionSpec, entry: int) -> Tensor:
        """Attend to what an entry holds, which may be an earlier block's. Columns after the queries are ignored."""


class Network(Protocol):
    """A forward pass, in stages."""

    dims: ModelDims
    output: Linear  # the matrix that makes the logits

    def embed(self, ops: Ops) -> Tensor: ...

    def block(self, ops: Ops, x: Tensor, index: int) -> Tensor: ...

    def head(self, ops: Ops, x: Tensor) -> tuple[Tensor, Tensor]:
        """The final hidden state, and the logits."""


class Stage(NamedTuple):
    """A consecutive part of the forward pass: all of it, a pipeline's share, or what is quantised in one go."""

    blocks: range = range(0)
    embed: bool = False
    head: bool = False

    @classmethod
    def of_blocks(cls, blocks: range, dims: ModelDims) -> "Stage":
        """These blocks, with the embedding if they start the model, and the head if they end it."""
        return cls(blocks, embed=blocks.start == 0, head=blocks.stop == dims.layers)

    @classmethod
    def whole(cls, dims: ModelDims) -> "Stage":
        return cls.of_blocks(range(dims.layers), dims)


def smallest_stages(dims: ModelDims) -> list[Stage]:
    """The embedding, each block by itself, then the head."""
    return [Stage(embed=True), *(Stage(range(n, n + 1)) for n in range(dims.layers)), Stage(head=True)]


class WeightLister:
    """Operations that compute nothing, and only list the weights and the cache entries that they meet."""

    def __init__(self) -> None:
        self.weights: dict[str, Linear | Norm] = {}
        self.stored: dict[int, AttentionSpec] = {}  # by cache entry
        self.mixtures: list[Experts] = []

    def embed(self, tokens: Linear | None, positions: Linear | None = None, *, gain: float = 1) -> Any:
        self.weights.update({table.key: table for table in (tokens, positions) if table})

    def norm(self, x: Tensor, norm: Norm, **fused: object) -> Any:
        self.weights[norm.key] = norm

    def linear(self, x: Tensor, weight: Linear, **fused: object) -> Any:
        """Where the result is this matrix's output but for an added term, the matrix stands for it."""
        self.weights[weight.key] = weight
        return weight if fused.keys() <= {"add"} else None

    def experts(self, x: Tensor, experts: Experts, **fused: object) -> Any:
        self.weights.update({each.key: each for each in (experts.router, experts.gate, experts.up, experts.down)})
        self.mixtures.append(experts)

    def store_kv(self, qkv: Tensor, attention: AttentionSpec, entry: int) -> None:
        self.stored[entry] = attention

    def attend(self, queries: Tensor, attention: AttentionSpec, entry: int) -> Any:
        self.weights.update({norm.key: norm for norm in (*(attention.qk_norms or ()), attention.sinks) if norm})


def list_stage(network: Network, stage: Stage | None = None) -> WeightLister:
    """List what a stage uses; by default, the whole network. Callers share the result, and only read it."""
    return _list_once(network, stage or Stage.whole(network.dims))  # type: ignore[arg-type]  # hashed by identity


@lru_cache(maxsize=8)
def _list_once(network: Network, stage: Stage) -> WeightLister:
    lister = WeightLister()
    if stage.embed:
        network.embed(lister)
    for index in stage.blocks:
        network.block(lister, None, index)
    if stage.head:
        network.head(lister, None)
    return lister


def weights_used(network: Network, stage: Stage | None = None) -> list[Linear | Norm]:
    """A stage's weights, in order of first use."""
    return list(list_stage(network, stage).weights.values())


def last_matrix(network: Network, block: int) -> Linear | None:
    """The matrix whose output is added to the residual stream at the very end of a block, if there is one."""
    result = network.block(WeightLister(), None, block)
    return result if isinstance(result, Linear) else None


def matrices_used(network: Network, stage: Stage | None = None) -> list[Linear]:
    return [weight for weight in weights_used(network, stage) if isinstance(weight, Linear)]
