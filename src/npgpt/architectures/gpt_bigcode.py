"""GPTBigCode (SantaCoder, StarCoder): GPT-2's names and block, matrices as [out, in], and one shared key-value head."""

from npgpt.architectures.config import Config
from npgpt.architectures.gpt2 import GPT2
from npgpt.architectures.layouts import fused_qkv
from npgpt.backends.ops import Geometry, Heads, Linear


class GPTBigCode(GPT2):
    transposed = False

    def _geometry(self, config: Config) -> Geometry:
        return config.geometry(kv_heads=1 if config.flag("multi_query", default=True) else None, context=1024)

    def _attention(self, config: Config, n: int) -> tuple[Linear, Heads, Linear]:
        width, size = self.geometry.width, self.geometry.head_size
        heads, kv_heads = self.geometry.heads, self.geometry.kv_heads
        scale = size**-0.5 if config.flag("scale_attn_weights", default=True) else 1.0
        stored = self._dense(f"h.{n}.attn.c_attn", width + 2 * kv_heads * size, width)
        qkv = fused_qkv(stored, (width // kv_heads, size, size))
        return qkv, Heads(heads, kv_heads, size, scale), self._dense(f"h.{n}.attn.c_proj", width, width)
