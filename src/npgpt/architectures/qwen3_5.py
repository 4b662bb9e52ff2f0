"""Qwen3.5 and Qwen3-Next: three layers in four are a gated DeltaNet, and the fourth is attention with a gate."""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, ClassVar

import numpy as np

from npgpt.architectures.base import Architecture, Converted, GGUFWeights, joined, linear, modules_of, split
from npgpt.architectures.blocks import Attention, Branch, GatedMLP
from npgpt.architectures.config import MAX_HEADS, MAX_TAPS, Config
from npgpt.architectures.moe import Mixture
from npgpt.architectures.qwen import Qwen3, Qwen3MoE
from npgpt.architectures.rope import read_rotary, rotary_share
from npgpt.backends.ops import AttentionSpec, Convolution, DeltaRule, Linear, Norm, Ops, Rotary, Tensor, Vector
from npgpt.checkpoints.readers.gguf.settings import GGUFSettings
from npgpt.errors import BadCheckpoint

_KINDS = "full_attention", "linear_attention"
_MAX_HEAD_SIZE = 1024


@dataclass(frozen=True)
class DeltaNet:
    qkv: Linear
    z: Linear
    gates: Linear  # b, then a
    convolution: Convolution
    rule: DeltaRule
    norm: Norm  # of each value head
    out: Linear

    def __call__(self, ops: Ops, x: Tensor, add: Tensor | None = None) -> Tensor:
        qkv, gates = ops.linear(x, self.qkv), ops.linear(x, self.gates)
        mixed = ops.norm(ops.gated_delta(ops.causal_conv(qkv, self.convolution), gates, self.rule), self.norm)
        return ops.linear(ops.linear(x, self.z, activation="silu", times=mixed), self.out, add=add)

    def gguf(self) -> GGUFWeights:
        rule, size, skipped = self.rule, self.rule.value_size, self.qkv.outputs - self.z.outputs
        gates = modules_of(self.gates)
        is_next = len(gates) == 1  # whose value heads stay in order

        def places(size: int, skipped: int = 0, parts: int = 1) -> np.ndarray:
            return _places(1 if is_next else rule.key_heads, rule.value_heads, size, skipped, parts)

        return {
            "attn_qkv": Converted(self.qkv, places(size, skipped)),
            "attn_gate": Converted(self.z, places(size)),
            "attn_qkv_gate": Converted(joined(self.qkv, self.z), places(size, skipped, 2)),
            "ssm_in": modules_of(self.qkv)[0],
            "ssm_ba": gates[0],
            "ssm_beta": Converted(gates[0], places(1)),
            "ssm_alpha": Converted(gates[-1], places(1)),
            "ssm_beta_alpha": Converted(joined(*gates), places(1, 0, 2)),
            "ssm_conv1d": Converted(self.convolution.weight, places(size, skipped)),
            "ssm_a": Converted(rule.log_decay, places(1), negative_exp=True),
            "ssm_dt.bias": Converted(rule.step_bias, places(1)),
            "ssm_norm": self.norm,
            "ssm_out": Converted(self.out, columns=places(size)),
        }


@lru_cache(maxsize=8)
def _places(key_heads: int, value_heads: int, size: int, skipped: int, parts: int) -> np.ndarray:
    """Where GGUF has each row. After the first few, its value heads take the key heads in turn, and not in runs."""
    rows = np.arange(skipped + parts * value_heads * size)
    return np.concatenate([rows[:skipped], rows[skipped:].reshape(parts, -1, key_heads, size).swapaxes(1, 2).ravel()])


@dataclass(frozen=True)
class SharedMixture(Mixture):
    """Experts, and one more that every token takes, through a gate."""

    shared: GatedMLP
    gate: Linear

    def __call__(self, ops: Ops, x: Tensor, add: Tensor | None = None) -> Tensor:
        return super().__call__(ops, x, ops.gate(self.shared(ops, x), ops.linear(x, self.gate), add=add))

    def gguf(self) -> GGUFWeights:
        shared = self.shared.gguf() | {"ffn_gate_inp": self.gate}
        return super().gguf() | {f"{name}_shexp": weight for name, weight in shared.items()}


class MultiTokenHead(Architecture):
    """From a token's final hidden state and the next token, it guesses the one after that.

    A span's ids are the next tokens, and its given rows are the hidden states: the model's, or this head's own.
    """

    prefix = "model."

    def __init__(self, model: "Qwen35") -> None:
        """`model` has the head's one layer in place of its own."""
        self._model, self.dims, self.tokens, self.output = model, model.dims, model.tokens, model.output
        self.token_norm, self.hidden_norm, self.final_norm = (
            replace(model.final_norm, key=f"mtp.{name}")
            for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
        )
        self.merge = linear("mtp.fc", self.dims.width, 2 * self.dims.width)

    def rename(self, published: str) -> str | None:
        name = published.removeprefix(self.prefix).removeprefix("language_model.")
        if name.startswith("mtp.layers.") and not name.startswith("mtp.layers.0."):
            return None  # for later guesses, which the first layer makes too
        return name if name.startswith(("mtp.", f"{self.tokens.key}.", "lm_head.")) else None

    def embed(self, ops: Ops) -> Tensor:
        token, hidden = ops.embed(self.tokens), ops.given(self.dims.width)
        return ops.linear(ops.join(ops.norm(token, self.token_norm), ops.norm(hidden, self.hidden_norm)), self.merge)

    def block(self, ops: Ops, x: Tensor, index: int) -> Tensor:
        return self._model.block(ops, x, index)

    def gguf_block(self, index: int) -> GGUFWeights:
        return self._model.gguf_block(index) | {
            "nextn.enorm": self.token_norm,
            "nextn.hnorm": self.hidden_norm,
            "nextn.eh_proj": self.merge,
            "nextn.shared_head_norm": self.final_norm,
        }


class Qwen35(Qwen3):
    defaults: ClassVar = {
        "head_dim": 256,
        "num_key_value_heads": 4,
        "max_position_embeddings": 32768,
    }
    bare_tensors = ".A_log", ".dt_bias"
    norm_offset = 1
    gguf_mlp_norm = "post_attention_norm"

    def rename(self, published: str) -> str | None:
        return None if (name := super().rename(published)) is None or name.startswith("mtp.") else name

    def multi_token_head(self) -> MultiTokenHead:
        model = self.replace(stack="mtp.layers", dims=replace(self.dims, layers=1))
        model._build(self._config.over(layer_types=["full_attention"]))  # noqa: SLF001 (a copy of itself)
        return MultiTokenHead(model)

    def _build(self, config: Config) -> None:
        super()._build(config)
        self._config = config

    def _mixers(self, config: Config) -> list[Branch]:
        period = config.size("full_attention_interval", default=4)
        recurrent = config.by_layer("layer_types", self.dims.layers, _KINDS, lambda n: (n + 1) % period != 0)
        return [
            self._delta_net(config, n) if recurrent[n] else self._attention(config, n, spec)
            for n, spec in enumerate(self._attentions(config.over(layer_types=None, use_sliding_window=False)))
        ]

    def _attention(self, config: Config, n: int, spec: AttentionSpec) -> Attention:
        """In `q_proj`, each head's query is followed by its gate."""
        attention, size = super()._attention(config, n, spec), spec.head_size
        q, k, v = modules_of(attention.qkv)
        q, gate = split(linear(q.key, 2 * q.outputs, q.inputs, bias=q.bias), query=size, gate=size)
        return replace(attention, qkv=joined(q, k, v), gate=gate)

    def _rotary(self, config: Config) -> Rotary | None:
        return read_rotary(config, int(self.dims.head_size * rotary_share(config, 0.25)), self.dims.head_size)

    def _delta_net(self, config: Config, n: int) -> DeltaNet:
        config.require("output_gate_type", "silu", "swish")
        module = f"{self.stack}.{n}.linear_attn"
        heads = config.size("linear_num_value_heads", default=32, most=MAX_HEADS)
        rule = DeltaRule(
            key_heads=config.size("linear_num_key_heads", default=16),
            value_heads=heads,
            key_size=config.size("linear_key_head_dim", default=128, most=_MAX_HEAD_SIZE),
            value_size=config.size("linear_value_head_dim", default=128, most=_MAX_HEAD_SIZE),
            log_decay=Vector(f"{module}.A_log", heads),
            step_bias=Vector(f"{module}.dt_bias", heads),
        )
        if heads % rule.key_heads:
            raise BadCheckpoint(f"config.json: {heads} value heads can't be split among {rule.key_heads} key heads")
        qkv, z, gates = self._projections(config, module, rule)
        taps = config.size("linear_conv_kernel_dim", default=4, most=MAX_TAPS)
        weight = Vector(f"{module}.conv1d", qkv.outputs * taps, shape=(qkv.outputs, 1, taps))
        norm = replace(self._norm(config, f"{module}.norm", rule.value_size), offset=0)
        out = linear(f"{module}.out_proj", self.dims.width, z.outputs)
        return DeltaNet(qkv, z, gates, Convolution(weight, qkv.outputs, self.activation), rule, norm, out)

    def _projections(self, config: Config, module: str, rule: DeltaRule) -> tuple[Linear, Linear, Linear]:
        keys, values = rule.key_heads * rule.key_size, rule.value_heads * rule.value_size
        sizes = {"qkv": 2 * keys + values, "z": values, "b": rule.value_heads, "a": rule.value_heads}
        qkv, z, b, a = (linear(f"{module}.in_proj_{part}", size, self.dims.width) for part, size in sizes.items())
        return replace(qkv, sections=(keys, keys, values)), z, joined(b, a)

    @classmethod
    def gguf_config(cls, file: GGUFSettings) -> dict[str, Any]:
        file.require("nextn_predict_layers", 0, 1)
        recurrent, heads = file.get("attention.recurrent_layers"), file.size("ssm.time_step_rank")
        return super().gguf_config(file) | {
            "num_hidden_layers": file.size("block_count") - file.get("nextn_predict_layers", 0),
            "layer_types": recurrent and [_KINDS[each > 0] for each in file.by_layer("attention.recurrent_layers")],
            "full_attention_interval": file.get("full_attention_interval"),
            "partial_rotary_factor": file.rotary_share,
            "linear_conv_kernel_dim": file.size("ssm.conv_kernel"),
            "linear_num_key_heads": file.size("ssm.group_count"),
            "linear_num_value_heads": heads,
            "linear_key_head_dim": file.size("ssm.state_size"),
            "linear_value_head_dim": file.size("ssm.inner_size") // heads,
        }


class Qwen35MoE(Qwen35, Qwen3MoE):
    defaults: ClassVar = {
        **Qwen35.defaults,
        "num_key_value_heads": 2,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "norm_topk_prob": True,
    }

    def _mlp(self, config: Config, n: int) -> Branch:
        config = config if isinstance(self, Qwen3Next) else config.over(norm_topk_prob=True)
        if not isinstance(mlp := super()._mlp(config, n), Mixture):
            return mlp
        names = tuple(name.replace("mlp.", "mlp.shared_expert.") for name in self.names.mlp)
        shared = self._gated_mlp(config, n, config.size("shared_expert_intermediate_size", default=512), names)
        return SharedMixture(
            mlp.experts, shared, linear(f"{self.stack}.{n}.mlp.shared_expert_gate", 1, self.dims.width)
        )

    @classmethod
    def gguf_config(cls, file: GGUFSettings) -> dict[str, Any]:
        shared = file.size("expert_shared_feed_forward_length")
        return super().gguf_config(file) | {"shared_expert_intermediate_size": shared}


class Qwen3Next(Qwen35MoE):
    """Two matrices hold a DeltaNet's projections, key head by key head."""

    defaults: ClassVar = {**Qwen35MoE.defaults, "num_experts": 512, "num_experts_per_tok": 10}

    def _projections(self, config: Config, module: str, rule: DeltaRule) -> tuple[Linear, Linear, Linear]:
        qkv, z, gates = super()._projections(config, module, rule)
        width, keys, run = self.dims.width, rule.key_size, rule.value_heads // rule.key_heads
        if not config.flag("separate_qkv_and_z", default=False):  # as GGUF has them, each in a type of its own
            stored = linear(f"{module}.in_proj_qkvz", qkv.outputs + z.outputs, width)
            q, k, v, z = split(stored, q=keys, k=keys, v=run * rule.value_size, z=run * rule.value_size)
            qkv = joined(q, k, v)
        return qkv, z, joined(*split(linear(f"{module}.in_proj_ba", gates.outputs, width), b=run, a=run))

    @classmethod
    def gguf_config(cls, file: GGUFSettings) -> dict[str, Any]:
        return super().gguf_config(file) | {"separate_qkv_and_z": not file.in_any_block("ssm_in.weight")}
