"""A mixture of experts, as a branch of Llama's block."""

from dataclasses import dataclass
from typing import Any

from npgpt.architectures.base import GGUFWeights, joined, linear
from npgpt.architectures.config import Config
from npgpt.architectures.llama import Llama
from npgpt.backends.ops import Experts, Linear, Ops, RowRange, Tensor
from npgpt.checkpoints.readers.gguf.settings import GGUFSettings
from npgpt.errors import BadCheckpoint

MAX_EXPERTS, MAX_CHOSEN = 1024, 32  # in a layer, and for a token
MAX_ALL_EXPERTS = 32768


@dataclass(frozen=True)
class Mixture:
    experts: Experts

    def __call__(self, ops: Ops, x: Tensor, add: Tensor | None = None) -> Tensor:
        return ops.experts(x, self.experts, add=add)

    def gguf(self) -> GGUFWeights:
        weights: GGUFWeights = {"ffn_gate_inp": self.experts.router}
        for n in range(self.experts.gate.experts):
            gate, up, down = (stack.expert(n) for stack in (self.experts.gate, self.experts.up, self.experts.down))
            parts = {"gate": gate, "up": up, "gate_up": joined(gate, up), "down": down}
            weights |= {f"ffn_{name}_exps.{n}": part for name, part in parts.items()}
        return weights


def read_experts(model: Llama, config: Config, module: str, router: str, inner: int, *, bias: bool = False) -> Experts:
    """The `experts` of a module, and its router."""
    count, width = config.size("num_local_experts", "num_experts", most=MAX_EXPERTS), model.dims.width
    if count * model.dims.layers > MAX_ALL_EXPERTS:
        raise BadCheckpoint(f"config.json gives its layers more than {MAX_ALL_EXPERTS:,} experts in all")

    def stack(part: str, outputs: int, inputs: int) -> Linear:
        names = (f"{module}.experts.{index}.{part}_proj" for index in range(count))
        return Linear(tuple(RowRange(name, 0, outputs, outputs) for name in names), inputs, bias, experts=count)

    return Experts(
        router=linear(f"{module}.{router}", count, width, bias=bias),
        gate=stack("gate", inner, width),
        up=stack("up", inner, width),
        down=stack("down", width, inner),
        chosen=config.size("top_k_experts", "num_experts_per_tok", most=min(count, MAX_CHOSEN)),
        activation=model.activation,
    )


def gguf_experts(file: GGUFSettings, size_setting: str = "moe_intermediate_size") -> dict[str, Any]:
    return {
        "num_experts": file.size("expert_count"),
        "num_experts_per_tok": file.size("expert_used_count"),
        size_setting: file.size("expert_feed_forward_length"),
    }
