"""EmbeddingGemma: Gemma 3 as an encoder. A local layer sees half of its window on each side."""

from dataclasses import replace
from typing import Any

from npgpt.architectures.base import GGUFWeights
from npgpt.architectures.config import Config
from npgpt.architectures.encoder import Encoder
from npgpt.architectures.gemma3 import Gemma3
from npgpt.backends.ops import AttentionSpec, Vector
from npgpt.checkpoints.readers.gguf.settings import GGUFSettings


class EmbeddingGemma(Encoder, Gemma3):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.output = self.tokens

    def _attentions(self, config: Config) -> list[AttentionSpec]:
        return [replace(each, window=each.window and each.window // 2 + 1) for each in super()._attentions(config)]

    @classmethod
    def gguf_config(cls, file: GGUFSettings) -> dict[str, Any]:
        family = {"model_type": "gemma3_text", "use_bidirectional_attention": True}
        return Gemma3.gguf_config(file) | super().gguf_config(file) | family

    def gguf_ends(self) -> GGUFWeights:
        return super().gguf_ends() | {f"dense_{n}": Vector(f"{n}_Dense.linear", 0) for n in (2, 3)}
