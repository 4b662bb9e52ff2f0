"""Granite: Llama with multipliers on its embedding, scores, branches and logits."""

from dataclasses import replace
from typing import Any

from npgpt.architectures.blocks import Branch, Residual
from npgpt.architectures.config import Config
from npgpt.architectures.llama import Llama, Names
from npgpt.backends.ops import AttentionSpec, Ops, Rotary, Tensor
from npgpt.checkpoints.readers.gguf.settings import GGUFSettings
from npgpt.errors import BadCheckpoint


class Granite(Llama):
    def head(self, ops: Ops, x: Tensor) -> tuple[Tensor, Tensor]:
        hidden = ops.norm(x, self.final_norm)
        return hidden, ops.linear(ops.scale(hidden, 1 / self.logit_divisor), self.output)

    def _build(self, config: Config) -> None:
        self.embedding_gain = config.positive("embedding_multiplier", default=1)
        self.logit_divisor = config.positive("logits_scaling", default=1)
        super()._build(config)

    def _residual(self, config: Config, n: int, before: str, branch: Branch, after: str) -> Residual:
        multiplier = config.positive("residual_multiplier", default=1)
        return replace(super()._residual(config, n, before, branch, after), after=multiplier)

    def _attentions(self, config: Config) -> list[AttentionSpec]:
        scale = config.positive("attention_multiplier", default=1)
        return [replace(attention, scale=scale) for attention in super()._attentions(config)]

    @classmethod
    def gguf_config(cls, file: GGUFSettings) -> dict[str, Any]:
        file.require("rope.scaling.finetuned", True)  # it says whether there is RoPE
        return super().gguf_config(file) | {
            "intermediate_size": file.rows("blk.0.ffn_up"),
            "embedding_multiplier": file.get("embedding_scale") or 1,
            "attention_multiplier": file.get("attention.scale") or file.head_size**-0.5,
            "residual_multiplier": file.get("residual_scale") or 1,
            "logits_scaling": file.get("logit_scale") or 1,
        }


class GraniteHybrid(Granite):
    """Granite 4, in the sizes that have neither Mamba-2 layers nor experts."""

    names = Names(mlp=("shared_mlp.input_linear", "shared_mlp.output_linear"))

    def _build(self, config: Config) -> None:
        name, kinds = config.find("layer_types", "layers_block_type")
        if not isinstance(kinds, list) or any(kind not in ("attention", "full_attention") for kind in kinds):
            raise BadCheckpoint(f"config.json: {name} gives this model Mamba-2 layers, which npgpt does not implement")
        config.with_defaults({"num_local_experts": 8}).require("num_local_experts", 0)
        super()._build(config.over(intermediate_size=config.size("shared_intermediate_size", default=1024)))

    def _rotary(self, config: Config) -> Rotary | None:
        return super()._rotary(config) if config.find("position_embedding_type")[1] == "rope" else None
