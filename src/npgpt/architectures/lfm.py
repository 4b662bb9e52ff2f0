"""LFM2: most layers mix tokens by a short, gated convolution. LFM3 adds windows, gated heads, and more norms."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

from npgpt.architectures.base import GGUFWeights, joined, linear, split
from npgpt.architectures.blocks import Attention, Branch
from npgpt.architectures.config import MAX_TAPS, Config
from npgpt.architectures.llama import Llama, Names
from npgpt.architectures.rope import layer_rotary
from npgpt.backends.ops import AttentionSpec, Convolution, Linear, Ops, Tensor, Vector
from npgpt.checkpoints.readers.gguf.settings import GGUFSettings
from npgpt.system.arrays import round_up

_KINDS = "conv", "full_attention", "sliding_attention"


@dataclass(frozen=True)
class ShortConvolution:
    """out(c * convolution(b * value))"""

    b: Linear
    c: Linear
    value: Linear
    convolution: Convolution
    out: Linear

    def __call__(self, ops: Ops, x: Tensor, add: Tensor | None = None) -> Tensor:
        mixed = ops.causal_conv(ops.linear(x, self.b, times=ops.linear(x, self.value)), self.convolution)
        return ops.linear(ops.linear(x, self.c, times=mixed), self.out, add=add)

    def gguf(self) -> GGUFWeights:
        return {
            "shortconv.in_proj": joined(self.b, self.c, self.value),
            "shortconv.conv": self.convolution.weight,
            "shortconv.out_proj": self.out,
        }


class LFM2(Llama):
    defaults: ClassVar = {
        "num_key_value_heads": 8,
        "max_position_embeddings": 128000,
        "rope_theta": 1e6,
        "conv_L_cache": 3,
        "block_ffn_dim_multiplier": 1,
    }
    gguf_adjacent_pairs = False
    names = Names(
        before_mixer="operator_norm",
        before_mlp="ffn_norm",
        qk_norm="layernorm",
        out="out_proj",
        mlp=("feed_forward.w1", "feed_forward.w3", "feed_forward.w2"),
        final_norm="embedding_norm",
    )

    def __init__(self, config: Config) -> None:
        config.require("block_use_swiglu", True)
        config.require("use_pos_enc", True)
        tied = all(config.flag(name, default=True) for name in ("tie_embedding", "tie_word_embeddings"))
        epsilon = config.number("norm_eps", "rms_norm_eps", default=1e-5)
        super().__init__(config.over(tie_word_embeddings=tied, rms_norm_eps=epsilon, hidden_act="silu"))

    def _mixers(self, config: Config) -> list[Branch]:
        attends = config.layer_numbers("full_attn_idxs", range(self.dims.layers))
        kinds = config.by_layer("layer_types", self.dims.layers, _KINDS[:2], lambda n: n in attends)
        return [mixer if kinds[n] else self._convolution(config, n) for n, mixer in enumerate(super()._mixers(config))]

    def _convolution(self, config: Config, n: int) -> ShortConvolution:
        module, width = f"layers.{n}.conv", self.dims.width
        taps, bias = config.size("conv_L_cache", most=MAX_TAPS), config.flag("conv_bias", default=False)
        b, c, value = split(linear(f"{module}.in_proj", 3 * width, width, bias=bias), b=width, c=width, value=width)
        convolution = Convolution(Vector(f"{module}.conv", width * taps, shape=(width, 1, taps), bias=bias), width)
        return ShortConvolution(b, c, value, convolution, linear(f"{module}.out_proj", width, width, bias=bias))

    def _mlp(self, config: Config, n: int) -> Branch:
        inner = config.size("block_ff_dim", "intermediate_size")
        if config.flag("block_auto_adjust_ff_dim", default=not isinstance(self, LFM3)):
            inner = 2 * inner // 3
            if config.find("block_ffn_dim_multiplier")[1] is not None:
                inner = int(config.positive("block_ffn_dim_multiplier") * inner)
                inner = round_up(inner, config.size("block_multiple_of", default=256))
        return super()._mlp(config.over(intermediate_size=inner), n)

    @classmethod
    def gguf_config(cls, file: GGUFSettings) -> dict[str, Any]:
        return super().gguf_config(file) | {
            "layer_types": [_KINDS[heads > 0] for heads in file.by_layer("attention.head_count_kv")],
            "conv_L_cache": file.size("shortconv.l_cache"),
            "conv_bias": file.in_any_block("shortconv.conv.bias"),
            "block_auto_adjust_ff_dim": False,
        }

    def gguf_ends(self) -> GGUFWeights:
        return super().gguf_ends() | {"token_embd_norm": self.final_norm}


class LFM3(LFM2):
    defaults: ClassVar = {
        "num_key_value_heads": 4,
        "head_dim": 128,
        "max_position_embeddings": 128000,
        "conv_L_cache": 7,
        "rope_parameters": {
            "full_attention": {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.5}
        },
    }
    names = LFM2.names._replace(qk_norm="norm", out="o_proj")

    def rename(self, published: str) -> str | None:
        return super().rename(published.replace(".self_attn.g_proj.", ".self_attn.gate_proj."))

    def _build(self, config: Config) -> None:
        if config.flag("use_sandwich_norm", default=True):
            self.names = self.names._replace(after_mixer="post_operator_norm", after_mlp="post_ffn_norm")
        super()._build(config)

    def _mixers(self, config: Config) -> list[Branch]:
        size, window = self.dims.head_size, config.size("sliding_window", default=256)
        full = self._spec(rotary=layer_rotary(config, size, False))
        specs = None, full, replace(full, rotary=layer_rotary(config, size, True), window=window)
        kinds = config.by_layer("layer_types", self.dims.layers, _KINDS, lambda n: n and (2, 0, 1, 0)[n % 4])
        return [
            self._attention(config, n, spec) if (spec := specs[kind]) else self._convolution(config, n)
            for n, kind in enumerate(kinds)
        ]

    def _attention(self, config: Config, n: int, spec: AttentionSpec) -> Attention:
        gate = linear(f"layers.{n}.self_attn.gate_proj", spec.heads, self.dims.width)
        is_gated = config.flag("use_attention_gate", default=True)
        return replace(super()._attention(config, n, spec), gate=gate if is_gated else None)

    @classmethod
    def gguf_config(cls, file: GGUFSettings) -> dict[str, Any]:
        config = super().gguf_config(file) | file.rope_by_kind()
        sliding = file.by_layer("attention.sliding_window_pattern")
        return config | {
            "layer_types": [_KINDS[2] if sliding[n] else kind for n, kind in enumerate(config["layer_types"])],
            "sliding_window": file.size("attention.sliding_window"),
            "use_sandwich_norm": file.has("blk.0.post_ffw_norm.weight"),
            "use_attention_gate": file.in_any_block("attn_gate.weight"),
        }
