"""Phi-3 and Phi-4: Mistral with q, k and v in one matrix, gate and up in another, and partial rotary or LongRoPE."""

from dataclasses import replace
from typing import Any, ClassVar

from npgpt.architectures.base import fused_qkv, linear
from npgpt.architectures.blocks import Attention
from npgpt.architectures.config import Config
from npgpt.architectures.llama import Names
from npgpt.architectures.mistral import Mistral
from npgpt.architectures.rope import read_rotary, rotary_share
from npgpt.backends.ops import AttentionSpec, Rotary
from npgpt.checkpoints.readers.gguf.settings import GGUFSettings


class Phi3(Mistral):
    defaults: ClassVar = {"rms_norm_eps": 1e-5, "max_position_embeddings": 4096}
    gguf_adjacent_pairs = False
    names = Names(mlp=("mlp.gate_up_proj", "mlp.down_proj"))

    def _attention(self, config: Config, n: int, spec: AttentionSpec) -> Attention:
        attention = super()._attention(config, n, spec)
        queries, keys, values = attention.qkv.sections
        stored = linear(f"layers.{n}.self_attn.qkv_proj", attention.qkv.outputs, self.dims.width)
        return replace(attention, qkv=fused_qkv(stored, (queries, keys, values)))

    def _rotary(self, config: Config) -> Rotary | None:
        size = self.dims.head_size
        return read_rotary(
            config, int(size * rotary_share(config, 1)), size, synonyms={"su": "longrope", "yarn": "longrope"}
        )

    @classmethod
    def gguf_config(cls, file: GGUFSettings) -> dict[str, Any]:
        return super().gguf_config(file) | {
            "partial_rotary_factor": file.rotary_share,
            "sliding_window": file.get("attention.sliding_window") or None,
        }
