"""Llama with a mixture of experts for its MLP, in all layers or in some. It is the base of Qwen3-MoE and gpt-oss."""

from abc import abstractmethod
from dataclasses import replace
from typing import Any

from npgpt.architectures.base import linear
from npgpt.architectures.config import Config
from npgpt.architectures.llama import Llama
from npgpt.backends.ops import Experts, Linear, Ops, RowRange, Tensor, Vector
from npgpt.checkpoints.readers.gguf.settings import GGUFSettings
from npgpt.errors import BadCheckpoint

MAX_EXPERTS, MAX_CHOSEN = 1024, 32  # in a layer, and for a token
MAX_ALL_EXPERTS = 32768


class MixtureLlama(Llama):
    gguf_adjacent_pairs = False

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        config = config.with_defaults(self.defaults)
        count = config.size("num_local_experts", "num_experts", most=MAX_EXPERTS)
        if count * self.dims.layers > MAX_ALL_EXPERTS:
            raise BadCheckpoint(f"config.json gives its layers more than {MAX_ALL_EXPERTS:,} experts in all")
        self.dims = replace(self.dims, experts=count)
        self.mixtures = [self._mixture(config, n) for n in range(self.dims.layers)]

    def block(self, ops: Ops, x: Tensor, index: int) -> Tensor:
        layer, mixture = self.layers[index], self.mixtures[index]
        if mixture is None:
            return super().block(ops, x, index)
        attended = self._attend(ops, ops.linear(ops.norm(x, layer.attention_norm), layer.qkv), index)
        x = ops.linear(attended, layer.out, add=x)
        return ops.experts(ops.norm(x, layer.mlp_norm), mixture, add=x)

    @abstractmethod
    def _mixture(self, config: Config, n: int) -> Experts | None:
        """A layer's experts, or None if it has a plain MLP."""

    def _experts(self, config: Config, n: int, router: str, inner: int, *, bias: bool = False) -> Experts:
        count, width = self.dims.experts, self.dims.width

        def stack(part: str, outputs: int, inputs: int) -> Linear:
            names = (f"layers.{n}.mlp.experts.{index}.{part}_proj" for index in range(count))
            return Linear(tuple(RowRange(name, 0, outputs, outputs) for name in names), inputs, bias, experts=count)

        return Experts(
            router=linear(f"layers.{n}.mlp.{router}", count, width, bias=bias),
            gate=stack("gate", inner, width),
            up=stack("up", inner, width),
            down=stack("down", width, inner),
            chosen=config.size("num_experts_per_tok", most=min(count, MAX_CHOSEN)),
            activation=self.activation,
        )

    @classmethod
    def gguf_config(cls, file: GGUFSettings) -> dict[str, Any]:
        counts = {"num_experts": file.size("expert_count"), "num_experts_per_tok": file.size("expert_used_count")}
        return super().gguf_config(file) | counts

    def gguf_block(self, index: int) -> dict[str, Linear | Vector]:
        weights, mixture = super().gguf_block(index), self.mixtures[index]
        if mixture is None:
            return weights
        stacks = {"gate": mixture.gate, "up": mixture.up, "down": mixture.down}
        for n in range(self.dims.experts):
            weights |= {f"ffn_{part}_exps.{n}": stack.expert(n) for part, stack in stacks.items()}
        return weights | {"ffn_gate_inp": mixture.router}
