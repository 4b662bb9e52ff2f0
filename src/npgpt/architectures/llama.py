"""Llama and SmolLM: RMSNorm, rotary on whole heads, grouped key-value heads and a gated MLP.

Its many variants override the methods that describe a layer.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

from npgpt.architectures.base import Architecture, GGUFWeights, joined, linear
from npgpt.architectures.blocks import Attention, Biases, Branch, GatedMLP, Residual
from npgpt.architectures.config import Config
from npgpt.architectures.rope import whole_rotary
from npgpt.backends.ops import AttentionSpec, Norm, Ops, Rotary, Tensor
from npgpt.checkpoints.readers.gguf.settings import GGUFSettings

_OTHER_NETWORKS = ("visual.", "vision_", "audio_tower.", "embed_vision.", "embed_audio.", "multi_modal_projector.")


class Names(NamedTuple):
    """Of a layer's modules. A norm with no name is absent."""

    before_mixer: str = "input_layernorm"
    after_mixer: str = ""
    before_mlp: str = "post_attention_layernorm"
    after_mlp: str = ""
    qk_norm: str = ""  # what follows `q_` and `k_`
    out: str = "o_proj"
    mlp: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj", "mlp.down_proj")  # or two, if the first has gate and up
    final_norm: str = "norm"


class Llama(Architecture):
    prefix = "model."
    defaults: ClassVar[Mapping[str, Any]] = {}  # a variant's, for settings that its config leaves out
    activation_setting: ClassVar[str] = "hidden_act"
    norm_offset: ClassVar[float] = 0
    gguf_adjacent_pairs = True
    gguf_mlp_norm: ClassVar[str] = "ffn_norm"
    names = Names()
    stack = "layers"  # the module that holds them

    def __init__(self, config: Config) -> None:
        config = config.with_defaults(self.defaults)
        config.require("rope_interleaved", False)
        self.dims = config.dims(
            kv_heads=config.optional_size("num_key_value_heads"), head_size=config.optional_size("head_dim")
        )
        self.activation = config.activation(self.activation_setting, default="silu")
        self.tokens, self.output = self._vocabulary(config, "embed_tokens", tied=False)
        self.final_norm = self._norm(config, self.names.final_norm)
        self._build(config)

    def rename(self, published: str) -> str | None:
        name = published.removeprefix(self.prefix).removeprefix("language_model.")
        return None if name.startswith(_OTHER_NETWORKS) else super().rename(name)

    def block(self, ops: Ops, x: Tensor, index: int) -> Tensor:
        return self.mlps[index](ops, self.mixers[index](ops, x))

    def _build(self, config: Config) -> None:
        """Describe the layers, and whatever else a variant has."""
        names, self.mixers, self.mlps = self.names, list[Residual](), list[Residual]()
        for n, mixer in enumerate(self._mixers(config)):
            self.mixers.append(self._residual(config, n, names.before_mixer, mixer, names.after_mixer))
            self.mlps.append(self._residual(config, n, names.before_mlp, self._mlp(config, n), names.after_mlp))

    def _residual(self, config: Config, n: int, before: str, branch: Branch, after: str) -> Residual:
        first, last = (self._norm(config, f"{self.stack}.{n}.{name}") if name else None for name in (before, after))
        return Residual(first, branch, last)

    def _mixers(self, config: Config) -> list[Branch]:
        return [self._attention(config, n, spec) for n, spec in enumerate(self._attentions(config))]

    def _attentions(self, config: Config) -> list[AttentionSpec]:
        rotary = self._rotary(config)
        return [self._spec(rotary=rotary, window=window) for window in self._windows(config)]

    def _windows(self, config: Config) -> list[int | None]:
        return [None] * self.dims.layers

    def _attention(self, config: Config, n: int, spec: AttentionSpec) -> Attention:
        module, width, biases = f"{self.stack}.{n}.self_attn", self.dims.width, self._biases(config)
        sizes = {"q": spec.heads * spec.head_size} | dict.fromkeys("kv", spec.kv_heads * spec.head_size)
        if self.names.qk_norm:
            q, k = (self._norm(config, f"{module}.{part}_{self.names.qk_norm}", spec.head_size) for part in "qk")
            spec = replace(spec, qk_norms=(q, k))
        qkv = joined(*(linear(f"{module}.{part}_proj", size, width, bias=biases.qkv) for part, size in sizes.items()))
        return Attention(qkv, spec, linear(f"{module}.{self.names.out}", width, sizes["q"], bias=biases.out), n)

    def _mlp(self, config: Config, n: int) -> Branch:
        return self._gated_mlp(config, n, config.size("intermediate_size"), self.names.mlp)

    def _gated_mlp(self, config: Config, n: int, inner: int, names: tuple[str, ...]) -> GatedMLP:
        modules = [f"{self.stack}.{n}.{name}" for name in names]
        return GatedMLP.of(modules, self.dims.width, inner, self.activation, self._biases(config).mlp)

    def _rotary(self, config: Config) -> Rotary | None:
        return whole_rotary(config, self.dims.head_size)

    def _biases(self, config: Config) -> Biases:
        attention = config.flag("attention_bias", default=False)
        return Biases(qkv=attention, out=attention, mlp=config.flag("mlp_bias", default=False))

    def _norm(self, config: Config, name: str, width: int | None = None) -> Norm:
        epsilon = config.number("rms_norm_eps", default=1e-6)
        return Norm(name, width or self.dims.width, epsilon, rms=True, offset=self.norm_offset)

    @classmethod
    def gguf_config(cls, file: GGUFSettings) -> dict[str, Any]:
        return {
            "intermediate_size": min(file.by_layer("feed_forward_length", 0)),
            "rms_norm_eps": file.get("attention.layer_norm_rms_epsilon", 1e-6),
            "num_key_value_heads": file.kv_heads,
            "head_dim": file.head_size,
            "attention_bias": file.in_any_block("attn_output.bias"),
            "mlp_bias": file.has("blk.0.ffn_up.bias"),
            **file.rope(),
        }

    def gguf_block(self, index: int) -> GGUFWeights:
        mixer = self.mixers[index].gguf("attn_norm", "post_attention_norm")
        return mixer | self.mlps[index].gguf(self.gguf_mlp_norm, "post_ffw_norm")
