"""The usual branches of a block: one mixes tokens, and then an MLP follows. Families bring others of their own."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from npgpt.architectures.base import GGUFWeights, joined, linear, modules_of, split
from npgpt.backends.ops import Activation, AttentionSpec, Linear, Norm, Ops, Tensor


class Biases(NamedTuple):
    qkv: bool = False
    out: bool = False
    mlp: bool = False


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
        """Where q, k and v are published apart, a file may have them apart or joined."""
        weights: GGUFWeights = {"attn_qkv": self.qkv, "attn_output": self.out}
        if len(modules := modules_of(self.qkv)) == 3 or modules[0].key.endswith(".q_proj"):
            weights |= zip(("attn_q", "attn_k", "attn_v"), modules, strict=False)
            weights["attn_qkv"] = joined(*modules)
        if self.spec.sinks:
            weights["attn_sinks"] = self.spec.sinks
        if self.gate and not self.gate.role:
            weights["attn_gate"] = self.gate
        return weights | dict(zip(("attn_q_norm", "attn_k_norm"), self.spec.qk_norms or (), strict=False))


@dataclass(frozen=True)
class GatedMLP:
    gate: Linear
    up: Linear
    down: Linear
    activation: Activation

    @classmethod
    def of(cls, modules: Sequence[str], width: int, inner: int, activation: Activation, bias: bool) -> "GatedMLP":
        """The modules are gate, up and down; or two, if the first has gate and up."""
        if len(modules) == 2:
            gate, up = split(linear(modules[0], 2 * inner, width, bias=bias), gate=inner, up=inner)
        else:
            gate, up = (linear(name, inner, width, bias=bias) for name in modules[:2])
        return cls(gate, up, linear(modules[-1], width, inner, bias=bias), activation)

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
