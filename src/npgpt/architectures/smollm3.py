"""SmolLM3: Llama with no rotary in every fourth layer. Those layers may have a sliding window."""

from dataclasses import replace
from typing import Any, ClassVar

from npgpt.architectures.config import Config
from npgpt.architectures.llama import Llama
from npgpt.backends.ops import AttentionSpec
from npgpt.checkpoints.readers.gguf.settings import GGUFSettings


class SmolLM3(Llama):
    defaults: ClassVar = {"tie_word_embeddings": True, "rope_theta": 2e6, "num_key_value_heads": 4}

    def _attentions(self, config: Config) -> list[AttentionSpec]:
        layers, interval = self.dims.layers, config.size("no_rope_layer_interval", default=4)
        rotates = config.by_layer("no_rope_layers", layers, (0, 1), lambda n: (n + 1) % interval != 0)  # 1 means RoPE
        window = config.optional_size("sliding_window") if config.flag("use_sliding_window", default=False) else None
        sliding = config.sliding_layers(layers, lambda n: not rotates[n])
        return [
            replace(attention, rotary=attention.rotary if rotates[n] else None, window=window if sliding[n] else None)
            for n, attention in enumerate(super()._attentions(config))
        ]

    @classmethod
    def gguf_config(cls, file: GGUFSettings) -> dict[str, Any]:
        return super().gguf_config(file) | {"no_rope_layers": file.get("attention.rope_pattern")}
