"""The operations that an architecture composes, and the descriptions of the weights that they take.

A description holds names and shapes, never values: a backend looks the values up by the description's `key`.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

Activation = Literal["gelu_tanh", "gelu_erf", "relu", "silu"]


class Tensor(Protocol):
    """Float32 rows, one a token. Only the backend that made it can look inside."""


class Rows(NamedTuple):
    """Outputs `start` to `stop` of the published module `name`, which has `total` outputs."""

    name: str
    start: int
    stop: int
    total: int


@dataclass(frozen=True)
class Linear:
    """A matrix [outputs, inputs], made of runs of rows from published `<name>.weight` and `<name>.bias` tensors."""

    runs: tuple[Rows, ...]
    inputs: int
    bias: bool = False
    transposed: bool = False  # published as [inputs, outputs]
    sections: tuple[int, ...] = ()  # the sizes of groups of outputs with different jobs, such as q, k and v

    @property
    def key(self) -> str:
        return self.runs[0].name

    @property
    def outputs(self) -> int:
        return sum(run.stop - run.start for run in self.runs)


@dataclass(frozen=True)
class Norm:
    """LayerNorm with a bias, or RMSNorm without one."""

    key: str
    width: int
    epsilon: float
    rms: bool = False


@dataclass(frozen=True)
class Rotary:
    """Turns pair i of a head's first `dims` dimensions by position x base^(-2i/dims)."""

    dims: int
    base: float = 10000.0
    adjacent: bool = False  # the pair is (2i, 2i + 1), not (i, i + dims/2)


@dataclass(frozen=True)
class AttentionSpec:
    """Causal attention over rows laid out as all queries, all keys, all values."""

    count: int
    kv_count: int
    size: int
    scale: float
    rotary: Rotary | None = None
    window: int | None = None  # how many tokens a query sees, its own included
    alibi: bool = False  # Falcon's form: rounded to bfloat16, then scaled with the scores


@dataclass(frozen=True)
class ModelDims:
    layers: int
    width: int
    heads: int
    kv_heads: int
    head_size: int
    vocab: int
    context: int  # cache slots that one sequence may fill


class Ops(Protocol):
    def embed(self, tokens: Linear, positions: Linear | None = None) -> Tensor:
        """Each token's row of `tokens`, plus its position's row of `positions`. Rows given as input pass through."""

    def norm(self, x: Tensor, norm: Norm) -> Tensor: ...

    def linear(
        self,
        x: Tensor,
        weight: Linear,
        *,
        activation: Activation | None = None,
        times: Tensor | None = None,
        add: Tensor | None = None,
    ) -> Tensor:
        """activation(x @ weight.T + bias) * times + add"""

    def attention(self, qkv: Tensor, heads: AttentionSpec) -> Tensor:
        """Store this block's keys and values in the cache, and attend. A block calls it once."""


class Network(Protocol):
    """A forward pass, in stages."""

    dims: ModelDims

    def embed(self, ops: Ops) -> Tensor: ...

    def block(self, ops: Ops, x: Tensor, index: int) -> Tensor: ...

    def head(self, ops: Ops, x: Tensor) -> tuple[Tensor, Tensor]:
        """The final hidden state, and the logits."""


class WeightLister:
    def __init__(self) -> None:
        self.used: dict[str, Linear | Norm] = {}

    def embed(self, tokens: Linear, positions: Linear | None = None) -> Tensor:
        return self._note(tokens, positions)

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        return self._note(norm)

    def linear(self, x: Tensor, weight: Linear, **fused: object) -> Tensor:
        return self._note(weight)

    def attention(self, qkv: Tensor, heads: AttentionSpec) -> Tensor:
        return qkv

    def _note(self, *weights: Linear | Norm | None) -> Tensor:
        self.used.update({weight.key: weight for weight in weights if weight})
        return None


def weights_used(network: Network, layers: range | None = None) -> list[Linear | Norm]:
    """The weights of these blocks, with the embedding's and the head's at the model's ends, in order of first use."""
    lister, count = WeightLister(), network.dims.layers
    if layers is None:
        layers = range(count)
    if layers.start == 0:
        network.embed(lister)
    for index in layers:
        network.block(lister, None, index)
    if layers.stop == count:
        network.head(lister, None)
    return list(lister.used.values())
