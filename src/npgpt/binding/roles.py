"""How a network uses each of its matrices, which decides how that is quantised and held."""

from functools import lru_cache
from typing import Any

from npgpt.architectures.base import Architecture
from npgpt.backends.ops import DeltaRule, Experts, Linear, Stage, Vector
from npgpt.backends.stages import WeightLister, forward, weights_used

_NARROW = 8  # times fewer outputs than inputs


class Roles(WeightLister):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.tables: set[str] = set()  # the keys of all that are looked up
        self.side_tables: set[Linear] = set()  # looked up by id, beside the embedding. They stay mapped
        self.multiplied: set[Linear] = set()
        self.floats: set[Linear] = set()  # small, and each of their outputs decides much, so they are not rounded
        self._tokens = architecture.tokens
        forward(architecture, self, Stage.whole(architecture.dims), None)

    def embed(self, tokens: Any, positions: Any = None, types: Any = None, **gain: object) -> Any:  # type: ignore[override]
        self.tables |= {table.key for table in (tokens, positions, types) if table}
        self.side_tables |= {tokens} - {self._tokens, None}
        self.floats |= {positions, types} - {None}

    def linear(self, x: Any, weight: Linear, **fused: object) -> Any:
        self.multiplied.add(weight)
        return weight

    def experts(self, x: Any, experts: Experts, **fused: object) -> Any:
        self.multiplied |= {experts.router, experts.gate, experts.up, experts.down}
        self.floats.add(experts.router)

    def gate(self, x: Any, gates: Any, **fused: object) -> Any:  # type: ignore[override]
        if gates and gates.outputs * _NARROW <= gates.inputs:
            self.floats.add(gates)

    def gated_delta(self, qkv: Any, gates: Any, rule: DeltaRule) -> Any:
        self.floats |= {gates} - {None}


roles = lru_cache(maxsize=4)(Roles)


def own_weights(head: Architecture) -> list[Linear | Vector]:
    """A multi-token head's weights, without the tables that it shares with its model."""
    return [each for each in weights_used(head) if each not in (head.tokens, head.output)]
