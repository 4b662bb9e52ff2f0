"""GPTBigCode (SantaCoder, StarCoder): GPT-2's names and block, matrices as [out, in], and one shared key-value head."""

from dataclasses import replace
from typing import Any

from npgpt.architectures.base import fused_qkv
from npgpt.architectures.config import Config
from npgpt.architectures.gpt2 import GPT2
from npgpt.backends.ops import AttentionSpec, Linear, ModelDims, RowRange
from npgpt.checkpoints.readers.gguf.settings import GGUFSettings


class GPTBigCode(GPT2):
    transposed = False

    def _dims(self, config: Config) -> ModelDims:
        return config.dims(kv_heads=1 if config.flag("multi_query", default=True) else None, context=1024)

    def _attention(self, config: Config, n: int) -> tuple[Linear, AttentionSpec, Linear]:
        width, size = self.dims.width, self.dims.head_size
        heads, kv_heads = self.dims.heads, self.dims.kv_heads
        scale = size**-0.5 if config.flag("scale_attn_weights", default=True) else 1.0
        stored = self._dense(f"h.{n}.attn.c_attn", width + 2 * kv_heads * size, width)
        qkv = fused_qkv(stored, (width // kv_heads, size, size))
        return qkv, AttentionSpec(heads, kv_heads, size, scale), self._dense(f"h.{n}.attn.c_proj", width, width)

    @classmethod
    def gguf_config(cls, file: GGUFSettings) -> dict[str, Any]:
        return super().gguf_config(file) | {"model_type": "gpt_bigcode", "multi_query": file.kv_heads == 1}


class SantaCoder(GPTBigCode):
    """SantaCoder's first files: model_type gpt2, matrices as [in, out], and queries apart from the key and value."""

    transposed = True

    def _attention(self, config: Config, n: int) -> tuple[Linear, AttentionSpec, Linear]:
        qkv, attention, out = super()._attention(config, n)
        sizes = {"q_attn": self.dims.width, "kv_attn": 2 * attention.head_size}
        ranges = tuple(RowRange(f"h.{n}.attn.{name}", 0, size, size) for name, size in sizes.items())
        return replace(qkv, ranges=ranges), attention, out
