"""Phi-3 and Phi-4: Mistral with q, k and v in one matrix, gate and up in another, and partial rotary or LongRoPE."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from npgpt.architectures.base import fused_qkv, linear
from npgpt.architectures.config import Config
from npgpt.architectures.llama import GatedLayer
from npgpt.architectures.mistral import Mistral
from npgpt.architectures.rope import read_rotary, rotary_share
from npgpt.backends.ops import AttentionSpec, Linear, Rotary, RowRange, Vector
from npgpt.checkpoints.readers.gguf.settings import GGUFSettings


class Phi3(Mistral):
    defaults: ClassVar[Mapping[str, Any]] = {"rms_norm_eps": 1e-5, "max_position_embeddings": 4096}
    gguf_adjacent_pairs = False

    def _layer(self, config: Config, n: int, attention: AttentionSpec) -> GatedLayer:
        layer, width = super()._layer(config, n, attention), self.dims.width
        inner, (queries, keys, _) = layer.up.outputs, layer.qkv.sections
        both = f"layers.{n}.mlp.gate_up_proj"
        return replace(
            layer,
            qkv=fused_qkv(linear(f"layers.{n}.self_attn.qkv_proj", layer.qkv.outputs, width), (queries, keys, keys)),
            gate=Linear((RowRange(both, 0, inner, 2 * inner),), width, role="gate"),
            up=Linear((RowRange(both, inner, 2 * inner, 2 * inner),), width, role="up"),
        )

    def _rotary(self, config: Config) -> Rotary | None:
        size = self.dims.head_size
        return read_rotary(
            config, int(size * rotary_share(config, 1)), size, synonyms={"su": "longrope", "yarn": "longrope"}
        )

    @classmethod
    def gguf_config(cls, file: GGUFSettings) -> dict[str, Any]:
        return super().gguf_config(file) | {
            "model_type": "phi3",
            "partial_rotary_factor": file.rotary_share,
            "sliding_window": file.get("attention.sliding_window") or None,
        }

    def gguf_block(self, index: int) -> dict[str, Linear | Vector]:
        both = self.layers[index].up.ranges[0]
        weights = super().gguf_block(index) | {"ffn_up": linear(both.name, both.total, self.dims.width)}
        del weights["ffn_gate"]
        return weights
