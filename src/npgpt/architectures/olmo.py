"""OLMo 2: a norm after each branch and none before it, and norms of all queries and of all keys at once.

OLMo 3 has a window in three layers of four, and scales RoPE only in the fourth.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

from npgpt.architectures.base import GGUFWeights
from npgpt.architectures.blocks import Attention
from npgpt.architectures.config import Config
from npgpt.architectures.llama import Llama, Names
from npgpt.architectures.rope import layer_rotary
from npgpt.backends.ops import AttentionSpec, Norm, Ops, Tensor
from npgpt.checkpoints.readers.gguf.settings import GGUFSettings


@dataclass(frozen=True, kw_only=True)
class NormedAcrossHeads(Attention):
    q_norm: Norm
    k_norm: Norm

    def _store(self, ops: Ops, qkv: Tensor) -> Tensor:
        keys, values = self.q_norm.width, self.q_norm.width + self.k_norm.width  # where they start
        q, k = ops.norm(ops.columns(qkv, 0, keys), self.q_norm), ops.norm(ops.columns(qkv, keys, values), self.k_norm)
        return super()._store(ops, ops.join(q, k, ops.columns(qkv, values, self.qkv.outputs)))

    def gguf(self) -> GGUFWeights:
        return super().gguf() | {"attn_q_norm": self.q_norm, "attn_k_norm": self.k_norm}


class OLMo2(Llama):
    defaults: ClassVar = {"rms_norm_eps": 1e-5}
    gguf_adjacent_pairs = False
    names = Names("", "post_attention_layernorm", "", "post_feedforward_layernorm")

    def _attention(self, config: Config, n: int, spec: AttentionSpec) -> Attention:
        attention, module = super()._attention(config, n, spec), f"layers.{n}.self_attn"
        queries, keys, _ = attention.qkv.sections
        q_norm, k_norm = self._norm(config, f"{module}.q_norm", queries), self._norm(config, f"{module}.k_norm", keys)
        return NormedAcrossHeads(**vars(attention), q_norm=q_norm, k_norm=k_norm)

    @classmethod
    def gguf_config(cls, file: GGUFSettings) -> dict[str, Any]:
        """OLMo 3's files are OLMo 2's, with a window."""
        config, pattern = super().gguf_config(file), "attention.sliding_window_pattern"
        if not (window := file.get("attention.sliding_window")):
            return config
        if isinstance(file.get(pattern), list):
            config["layer_types"] = file.layer_types
        else:
            file.require(pattern, 4)  # a number is the period
        local = {"sliding_attention": {"rope_theta": file.get("rope.freq_base_swa")}}
        return config | {"model_type": "olmo3", "sliding_window": window, "rope_parameters": local}


class OLMo3(OLMo2):
    defaults: ClassVar = {**OLMo2.defaults, "rope_theta": 5e5}

    def _attentions(self, config: Config) -> list[AttentionSpec]:
        dims, window = self.dims, config.size("sliding_window", default=4096)
        full = self._spec(rotary=layer_rotary(config, dims.head_size, False))
        local = self._spec(rotary=layer_rotary(config, dims.head_size, True), window=window)
        return [local if each else full for each in config.sliding_layers(dims.layers, lambda n: (n + 1) % 4 != 0)]
