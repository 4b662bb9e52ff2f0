"""The operations that an architecture composes, and the descriptions of the weights that they take.

A description holds names and shapes, never values: a backend looks the values up by the description's `key`.
"""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Literal, NamedTuple, Protocol

import numpy as np

from npgpt.system.arrays import round_up
from npgpt.weights.format import TILE, to_bfloat16, to_float32
from npgpt.weights.projection import Affine

Activation = Literal["gelu_tanh", "gelu_erf", "relu", "silu"]


class SoftCap(NamedTuple):
    """An activation: limit x tanh(x / limit)."""

    limit: float


Nonlinearity = Activation | SoftCap | None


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
class Vector:
    """The `width` values of a published `<key>.weight`, which are never quantised."""

    key: str
    width: int
    _: KW_ONLY
    shape: tuple[int, ...] | None = None  # as published, if not [width]
    bias: bool = False  # whether there is a `<key>.bias`, with a value for each row of that shape

    @property
    def biases(self) -> int:
        return (self.shape or (self.width,))[0] if self.bias else 0


@dataclass(frozen=True)
class Norm(Vector):
    """LayerNorm, or RMSNorm, which never has a bias. With an empty key it has no weights."""

    epsilon: float
    rms: bool = False
    offset: float = 0  # is added to the published weight
    bias: bool = field(default=True, kw_only=True)

    @property
    def biases(self) -> int:
        return 0 if self.rms else super().biases

    def affine(self, norms: Mapping[str, Affine]) -> Affine:
        """What the normalised values are multiplied by, with the offset, and what is then added."""
        weight, bias = norms[self.key] if self.key else (np.ones(self.width, np.float32), None)
        return Affine(weight + np.float32(self.offset) if self.offset else weight, bias)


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
    scales: Vector | None = None  # each expert's weight is multiplied by its own


@dataclass(frozen=True)
class Convolution:
    """A causal convolution of each channel by itself. Its last tap meets the current token."""

    weight: Vector  # published as [channels, 1, taps]
    channels: int
    activation: Activation | None = None

    @property
    def taps(self) -> int:
        return self.weight.width // self.channels


@dataclass(frozen=True)
class DeltaRule:
    """The gated delta rule, over rows laid out as all queries, all keys, all values.

    A run of value heads shares a key head. Each has a state S, [key size, value size].
    With q and k of length 1, and a token's gates b and a:

        S *= exp(-exp(log_decay) * softplus(a + step_bias))
        S += outer(k, sigmoid(b) * (v - k @ S))
        output = q @ S / sqrt(key size)
    """

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    log_decay: Vector  # these two have a value for each value head
    step_bias: Vector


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
    """Attention over rows laid out as all queries, all keys, all values."""

    heads: int
    kv_heads: int
    head_size: int
    scale: float
    rotary: Rotary | None = None
    window: int | None = None  # how many tokens a query sees, its own included; in an encoder, on each side
    alibi: Literal["plain", "falcon"] | None = None  # Falcon's is rounded to bfloat16, then scaled with the scores
    qk_norms: tuple[Norm, Norm] | None = None  # of each query head and each key head, before RoPE
    sinks: Vector | None = None  # each head's score for a key that has no value
    soft_cap: float = 0  # the limit of a SoftCap on the scaled scores
    query_growth: tuple[float, int] | None = None  # (b, n): a query is multiplied by 1 + b ln(1 + position // n)
    buckets: Vector | None = None  # [buckets, heads]: T5's bidirectional bias of the scores, by relative position

    def query_gains(self, slots: np.ndarray) -> np.ndarray:
        beta, period = self.query_growth or (0, 1)
        return (1 + beta * np.log1p(slots // period)).astype(np.float32)

    def relative_bias(self, table: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        """[heads, *offsets' shape], for keys that lie so far after their queries. `table` holds `buckets`."""
        table, sizes = table.reshape(-1, self.heads), np.abs(offsets)
        side, exact = len(table) // 2, len(table) // 4
        growth = np.log(np.maximum(sizes, 1) / np.float32(exact), dtype=np.float32) / np.float32(np.log(128 / exact))
        far = np.minimum(exact + (growth * (side - exact)).astype(int), side - 1)
        return table.T[:, np.where(sizes < exact, sizes, far) + side * (offsets > 0)]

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
    causal: bool = True  # an encoder is not: it reads a text whole, in one span, and keeps no cache
    padding: int | None = None  # RoBERTa's: this id has that position, and the others count from the next


class SideStream(NamedTuple):
    """Names a tensor that a later block reads, beside the residual stream."""

    name: str | int  # a number is a cache entry's, and names the rows that were stored there
    width: int

    @classmethod
    def of_entry(cls, entry: int, attention: AttentionSpec) -> "SideStream":
        return cls(entry, (attention.heads + 2 * attention.kv_heads) * attention.head_size)


class Ops(Protocol):
    """What an architecture computes with. Each backend has its own."""

    streams: dict[SideStream, Tensor]  # never the residual stream itself, which steering changes in place

    def embed(
        self, tokens: Linear | None, positions: Linear | None = None, types: Linear | None = None, *, gain: float = 1
    ) -> Tensor:
        """Each token's row of `tokens` times `gain`, plus its position's and its type's. Given rows pass through."""

    def given(self, width: int) -> Tensor:
        """The rows that the spans bring beside their ids."""

    def norm(self, x: Tensor, norm: Norm, *, add: Tensor | None = None) -> Tensor:
        """norm(x) + add. An RMSNorm that is narrower than x takes each run of its width by itself."""

    def scale(self, x: Tensor, factor: float | Vector, *, add: Tensor | None = None) -> Tensor:
        """x * factor + add. A Vector has one value."""

    def gate(self, x: Tensor, gates: Tensor, *, add: Tensor | None = None) -> Tensor:
        """x * sigmoid(gates) + add. If there are fewer gates than columns, each takes a run of them."""

    def columns(self, x: Tensor, start: int, stop: int) -> Tensor: ...

    def join(self, *parts: Tensor) -> Tensor:
        """Their columns, side by side."""

    def linear(
        self,
        x: Tensor,
        weight: Linear,
        *,
        activation: Nonlinearity = None,
        times: Tensor | None = None,
        add: Tensor | None = None,
    ) -> Tensor:
        """activation(x @ weight.T + bias) * times + add"""

    def experts(self, x: Tensor, experts: Experts, *, by: Tensor | None = None, add: Tensor | None = None) -> Tensor:
        """The weighted sum of each token's chosen experts, + add. The router reads `by`, or else x."""

    def causal_conv(self, x: Tensor, convolution: Convolution) -> Tensor: ...

    def gated_delta(self, qkv: Tensor, gates: Tensor, rule: DeltaRule) -> Tensor:
        """`gates` has every value head's b, then every one's a."""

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

    def head(self, ops: Ops, x: Tensor) -> tuple[Tensor, Tensor | None]:
        """The final hidden state, and the logits, if it makes any."""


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
