"""GPTBigCode (SantaCoder, StarCoder): GPT-2's names and block, matrices as [out, in], and one shared key-value head."""

from dataclasses import replace
from typing import Any

from npgpt.architectures.config import Config
from npgpt.architectures.gpt2 import GPT2
from npgpt.backends.ops import AttentionSpec, Linear, ModelDims, RowRange
from npgpt.checkpoints.readers.gguf.settings import GGUFSettings


class GPTBigCode(GPT2):
    transposed = False

    def _dims(self, config: Config) -> ModelDims:
        dims = config.dims(kv_heads=1 if config.flag("multi_query", default=True) else None, context=1024)
        self.qkv_groups = dims.kv_heads
        return dims

    def _attentions(self, config: Config) -> list[AttentionSpec]:
        return super()._attentions(config.over(scale_attn_by_inverse_layer_idx=False))  # transformers ignores it here

    @classmethod
    def gguf_config(cls, file: GGUFSettings) -> dict[str, Any]:
        return super().gguf_config(file) | {"model_type": "gpt_bigcode", "multi_query": file.kv_heads == 1}


class SantaCoder(GPTBigCode):
    """SantaCoder's first files: model_type gpt2, matrices as [in, out], and queries apart from the key and value."""

    transposed = True

    def _dims(self, config: Config) -> ModelDims:
        config.require("multi_query", True)
        config.require("scale_attn_by_inverse_layer_idx", False)
        return super()._dims(config)

    def _qkv(self, block: str) -> Linear:
        sizes = {"q_attn": self.dims.width, "kv_attn": 2 * self.dims.head_size}
        ranges = tuple(RowRange(f"{block}.attn.{name}", 0, size, size) for name, size in sizes.items())
        return replace(super()._qkv(block), ranges=ranges)
