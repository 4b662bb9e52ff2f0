"""The block of Llama and its kin: a branch that mixes tokens, then an MLP. Families bring branches of their own."""

from dataclasses import dataclass
from typing import Protocol

from npgpt.architectures.base import GGUFWeights, gguf_attention, joined
from npgpt.backends.ops import Activation, AttentionSpec, Linear, Norm, Ops, Tensor


class Branch(Protocol):
    def __call__(self, ops: Ops, x: Tensor, add: Tensor | None = None) -> Tensor:
        """What it makes of x, + add."""

    def gguf(self) -> GGUFWeights: ...


@dataclass(frozen=True)
class Attention:
    qkv: Linear
    spec: AttentionSpec
    out: Linear
    entry: int  # of the cache
    gate: Linear | None = None  # its sigmoid multiplies the result

    def __call__(self, ops: Ops, x: Tensor, add: Tensor | None = None) -> Tensor:
        mixed = ops.attend(self._store(ops, ops.linear(x, self.qkv)), self.spec, self.entry)
        return ops.linear(ops.gate(mixed, ops.linear(x, self.gate)) if self.gate else mixed, self.out, add=add)

    def _store(self, ops: Ops, qkv: Tensor) -> Tensor:
        """Keep the keys and values, and return rows that start with the queries."""
        ops.store_kv(qkv, self.spec, self.entry)
        return qkv

    def gguf(self) -> GGUFWeights:
        gate: GGUFWeights = {"attn_gate": self.gate} if self.gate and not self.gate.role else {}
        return gguf_attention(self.qkv, self.spec, self.out) | gate


@dataclass(frozen=True)
class GatedMLP:
    gate: Linear
    up: Linear
    down: Linear
    activation: Activation

    def __call__(self, ops: Ops, x: Tensor, add: Tensor | None = None) -> Tensor:
        hidden = ops.linear(x, self.gate, activation=self.activation, times=ops.linear(x, self.up))
        return ops.linear(hidden, self.down, add=add)

    def gguf(self) -> GGUFWeights:
        if self.gate.role:  # the two are one module
            return {"ffn_up": joined(self.gate, self.up), "ffn_down": self.down}
        return {"ffn_gate": self.gate, "ffn_up": self.up, "ffn_down": self.down}


@dataclass(frozen=True)
class Residual:
    """x + after(branch(before(x)))"""

    before: Norm | None
    branch: Branch
    after: Norm | float | None = None  # a number multiplies

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        h = ops.norm(x, self.before) if self.before else x
        if self.after is None:
            return self.branch(ops, h, add=x)
        if isinstance(self.after, Norm):
            return ops.norm(self.branch(ops, h), self.after, add=x)
        return ops.scale(self.branch(ops, h), self.after, add=x)

    def gguf(self, before: str, after: str) -> GGUFWeights:
        norms = {before: self.before, after: self.after}
        return self.branch.gguf() | {name: norm for name, norm in norms.items() if isinstance(norm, Norm)}
