"""Qwen2 and 2.5: Llama with biases on q, k and v. Qwen3: with a norm of each query and key head in their place."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from npgpt.architectures.config import Config
from npgpt.architectures.llama import Biases, Llama
from npgpt.backends.ops import AttentionSpec
from npgpt.checkpoints.readers.gguf.settings import GGUFSettings


class Qwen2(Llama):
    defaults: ClassVar[Mapping[str, Any]] = {"sliding_window": 4096}
    gguf_adjacent_pairs = False

    def _attentions(self, config: Config) -> list[AttentionSpec]:
        window = config.optional_size("sliding_window") if config.flag("use_sliding_window", default=False) else None
        first = config.number("max_window_layers", default=28)
        sliding = config.sliding_layers(self.dims.layers, lambda n: n >= first)
        return [
            replace(attention, window=window if sliding[n] else None)
            for n, attention in enumerate(super()._attentions(config))
        ]

    def _biases(self, config: Config) -> Biases:
        return Biases(qkv=True)

    @classmethod
    def gguf_config(cls, file: GGUFSettings) -> dict[str, Any]:
        return super().gguf_config(file) | {"model_type": "qwen2"}


class Qwen3(Qwen2):
    defaults: ClassVar[Mapping[str, Any]] = {**Qwen2.defaults, "head_dim": 128}

    def _attentions(self, config: Config) -> list[AttentionSpec]:
        return [
            replace(attention, qk_norms=self._qk_norms(config, n))
            for n, attention in enumerate(super()._attentions(config))
        ]

    def _biases(self, config: Config) -> Biases:
        bias = config.flag("attention_bias", default=False)
        return Biases(qkv=bias, out=bias)

    @classmethod
    def gguf_config(cls, file: GGUFSettings) -> dict[str, Any]:
        return super().gguf_config(file) | {"model_type": "qwen3"}
