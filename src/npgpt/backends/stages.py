"""A stage of a network: how it runs on any `Ops`, and what it uses.

Between stages, a token's row has the residual stream, and then each side stream that a later block will read.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

from npgpt.backends.ops import (
    AttentionSpec,
    Convolution,
    DeltaRule,
    Experts,
    Linear,
    Network,
    Ops,
    SideStream,
    Stage,
    Tensor,
    Vector,
)


class _NotedStreams(dict[SideStream, Any]):
    """Notes the block that makes each stream, and the last that reads it. The embedding is block -1."""

    def __init__(self) -> None:
        self.block = -1
        self.last_read: dict[SideStream, int] = {}

    def __setitem__(self, stream: SideStream, _: object) -> None:
        self.setdefault(stream, self.block)

    def __getitem__(self, stream: SideStream) -> Any:
        self.last_read[stream] = self.block


class WeightLister:
    """Operations that compute nothing, and only list the weights and the cache entries that they meet."""

    def __init__(self) -> None:
        self.weights: dict[str, Linear | Vector] = {}
        self.stored: dict[int, AttentionSpec] = {}  # by cache entry
        self.attended: dict[int, tuple[AttentionSpec, int]] = {}  # by block, with the entry that it reads
        self.recurrences: list[Convolution | DeltaRule] = []
        self.mixtures: list[Experts] = []
        self.streams: Any = _NotedStreams()

    def _use(self, *weights: object) -> Any:
        self.weights |= {each.key: each for each in weights if isinstance(each, Linear | Vector) and each.key}

    def _list(self, *arguments: object, **fused: object) -> Any:
        self._use(*arguments)

    embed = given = norm = scale = gate = columns = join = _list

    def linear(self, x: Tensor, weight: Linear, **fused: object) -> Any:
        """Where the result is this matrix's output but for an added term, the matrix stands for it."""
        self._use(weight)
        return weight if fused.keys() <= {"add"} else None

    def experts(self, x: Tensor, experts: Experts, **fused: object) -> Any:
        self._use(experts.router, experts.gate, experts.up, experts.down, experts.scales)
        self.mixtures.append(experts)

    def causal_conv(self, x: Tensor, convolution: Convolution) -> Any:
        self._use(convolution.weight)
        self.recurrences.append(convolution)

    def gated_delta(self, qkv: Tensor, gates: Tensor, rule: DeltaRule) -> Any:
        self._use(rule.log_decay, rule.step_bias)
        self.recurrences.append(rule)

    def store_kv(self, qkv: Tensor, attention: AttentionSpec, entry: int) -> None:
        self._use(*attention.qk_norms or ())
        self.stored[entry] = attention
        self.streams[SideStream.of_entry(entry, attention)] = qkv

    def attend(self, queries: Tensor, attention: AttentionSpec, entry: int) -> Any:
        self._use(*attention.qk_norms or (), attention.sinks, attention.buckets)
        self.attended[self.streams.block] = attention, entry
        return self.streams[SideStream.of_entry(entry, attention)]


def forward(
    network: Network, ops: Ops, stage: Stage, rows: Any, before_block: Callable[[int, Any], Any] = lambda _, x: x
) -> tuple[Any, Any]:
    """Run a stage: on `rows`, unless it embeds. Returns the hidden states and the logits, or the next stage's rows.

    A stage stores for itself the keys and values that it shares with an earlier one, so a network may be cut anywhere.
    """
    x, start = network.embed(ops) if stage.embed else rows, network.dims.width
    if streams := _streams_in(network, stage):
        x, whole = ops.columns(rows, 0, start), list_stage(network)
        read = {entry for block, (_, entry) in whole.attended.items() if block in stage.blocks}
        for stream in streams:
            ops.streams[stream] = side = ops.columns(rows, start, start + stream.width)
            start += stream.width
            if isinstance(stream.name, int) and stream.name in read:
                ops.store_kv(side, whole.stored[stream.name], stream.name)
    for index in stage.blocks:
        x = network.block(ops, before_block(index, x), index)
    if stage.head:
        return network.head(ops, x)
    sides = [ops.streams[stream] for stream in _streams_at(network, stage.blocks.stop) if stage.embed or stage.blocks]
    return ops.join(x, *sides) if sides else x, None


def _streams_at(network: Network, cut: int) -> list[SideStream]:
    """Those that are made before block `cut`, and read by it or a later one."""
    streams = list_stage(network).streams
    return [stream for stream, made in streams.items() if made < cut <= streams.last_read.get(stream, made)]


def _streams_in(network: Network, stage: Stage) -> list[SideStream]:
    return _streams_at(network, stage.blocks.start) if stage.blocks and not stage.embed else []


def input_width(network: Network, stage: Stage) -> int:
    """Of the rows that a stage takes from the one before it."""
    return network.dims.width + sum(stream.width for stream in _streams_in(network, stage))


def list_stage(network: Network, stage: Stage | None = None) -> WeightLister:
    """List what a stage uses; by default, the whole network. Callers share the result, and only read it."""
    return _list_once(network, stage or Stage.whole(network.dims))  # type: ignore[arg-type]  # hashed by identity


@lru_cache(maxsize=8)
def _list_once(network: Network, stage: Stage) -> WeightLister:
    lister = WeightLister()
    forward(network, lister, stage, None, lambda index, _: setattr(lister.streams, "block", index))
    return lister


def weights_used(network: Network, stage: Stage | None = None) -> list[Linear | Vector]:
    """A stage's weights, in order of first use."""
    return list(list_stage(network, stage).weights.values())


def last_matrix(network: Network, block: int) -> Linear | None:
    """The matrix whose output is added to the residual stream at the very end of a block, if there is one."""
    result = network.block(WeightLister(), None, block)
    return result if isinstance(result, Linear) else None


def matrices_used(network: Network, stage: Stage | None = None) -> list[Linear]:
    return [weight for weight in weights_used(network, stage) if isinstance(weight, Linear)]
