"""Gemma 4: Gemma 3's block with normed values, and larger heads in the global layers. A size may also have

- last layers that make only queries, and read the cache of the last layer of their kind that has one;
- an input for each layer, from a second table of tokens;
- experts beside the MLP.
"""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

from npgpt.architectures.base import GGUFWeights, joined, linear, modules_of
from npgpt.architectures.blocks import Attention, Branch, Residual
from npgpt.architectures.config import Config
from npgpt.architectures.gemma import Gemma
from npgpt.architectures.moe import Mixture, gguf_experts, read_experts
from npgpt.architectures.rope import layer_rotary
from npgpt.backends.ops import Activation, AttentionSpec, Linear, Norm, Ops, SideStream, Tensor, Vector
from npgpt.checkpoints.readers.gguf.settings import GGUFSettings
from npgpt.errors import BadCheckpoint

_KEYS = "k_proj", "v_proj", "k_norm"  # which a layer that shares its keys may have in the files, unused


@dataclass(frozen=True, kw_only=True)
class NormedValues(Attention):
    """The values are the matrix's last section. If it has only two, they are the keys before their norm."""

    norm: Norm

    def _store(self, ops: Ops, qkv: Tensor) -> Tensor:
        (queries, keys, *_), end = self.qkv.sections, self.qkv.outputs
        values = ops.norm(ops.columns(qkv, end - keys, end), self.norm)
        return super()._store(ops, ops.join(ops.columns(qkv, 0, queries + keys), values))


class SharedKeys(Attention):
    def _store(self, ops: Ops, qkv: Tensor) -> Tensor:
        return qkv

    def gguf(self) -> GGUFWeights:
        return super().gguf() | dict.fromkeys(("attn_k", "attn_v", "attn_k_norm"))


@dataclass(frozen=True)
class ExpertsBeside(Mixture):
    """An MLP and experts, each between norms of its own. The router has its own too."""

    dense: Branch
    norms: tuple[Norm, Norm, Norm, Norm]  # before and after the MLP, then the experts
    router_norm: Norm

    def __call__(self, ops: Ops, x: Tensor, add: Tensor | None = None) -> Tensor:
        dense = ops.norm(self.dense(ops, ops.norm(x, self.norms[0])), self.norms[1], add=add)
        routed = ops.scale(ops.norm(x, self.router_norm), self.router_norm.width**-0.5)
        return ops.norm(ops.experts(ops.norm(x, self.norms[2]), self.experts, by=routed), self.norms[3], add=dense)

    def gguf(self) -> GGUFWeights:
        norms = zip(("ffn_norm", "post_ffw_norm_1", "pre_ffw_norm_2", "post_ffw_norm_2"), self.norms, strict=True)
        scales = {"ffn_gate_inp.scale": self.router_norm, "ffn_down_exps.scale": self.experts.scales}
        return super().gguf() | self.dense.gguf() | dict(norms) | scales


@dataclass(frozen=True)
class LayerInput:
    """An MLP whose gate multiplies the layer's own input."""

    stream: SideStream
    gate: Linear
    out: Linear
    activation: Activation

    def __call__(self, ops: Ops, x: Tensor, add: Tensor | None = None) -> Tensor:
        hidden = ops.linear(x, self.gate, activation=self.activation, times=ops.streams[self.stream])
        return ops.linear(hidden, self.out, add=add)

    def gguf(self) -> GGUFWeights:
        return {"inp_gate": self.gate, "proj": self.out}


class Gemma4(Gemma):
    defaults: ClassVar = {
        **Gemma.defaults,
        "sliding_window": 512,
        "hidden_size_per_layer_input": 256,
        "rope_parameters": {
            "full_attention": {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25}
        },
    }
    bare_tensors = ".layer_scalar", ".router.scale", ".per_expert_scale"
    norm_offset = 0
    names = Gemma.names._replace(qk_norm="norm")

    def rename(self, published: str) -> str | None:
        name = super().rename(published)
        return None if name and name.rpartition(".")[0] in self._unused else name

    def embed(self, ops: Ops) -> Tensor:
        x, size = super().embed(ops), self.input_norm.width
        if self.inputs:
            looked_up = ops.embed(self.input_table, gain=(size / 2) ** 0.5)
            inputs = ops.scale(ops.norm(ops.linear(x, self.input_projection), self.input_norm), 0.5**0.5, add=looked_up)
            for n in range(self.dims.layers):
                ops.streams[SideStream(f"input {n}", size)] = ops.columns(inputs, n * size, (n + 1) * size)
        return x

    def block(self, ops: Ops, x: Tensor, index: int) -> Tensor:
        x = super().block(ops, x, index)
        return ops.scale(self.inputs[index](ops, x) if self.inputs else x, self.scalars[index])

    def _build(self, config: Config) -> None:
        layers, width, size = self.dims.layers, self.dims.width, config.count("hidden_size_per_layer_input")
        self._first_shared = layers - config.count("num_kv_shared_layers", most=layers)
        self._unused = {f"layers.{n}.self_attn.{name}" for n in range(self._first_shared, layers) for name in _KEYS}
        if config.flag("enable_moe_block", default=False):
            self.names = self.names._replace(before_mlp="")
        super()._build(config)
        self.scalars = [Vector(f"layers.{n}.layer_scalar", 1) for n in range(layers)]

        rows = config.count("vocab_size_per_layer_input", default=self.dims.vocab)
        if size and rows < self.dims.vocab:
            raise BadCheckpoint(f"config.json: vocab_size_per_layer_input is {rows}, which is less than the vocabulary")
        self.input_table = linear("embed_tokens_per_layer", rows, layers * size)
        self.input_projection = linear("per_layer_model_projection", layers * size, width)
        norm = self._norm(config, "per_layer_projection_norm", size)
        self.input_norm = replace(norm, epsilon=norm.epsilon * width)  # as if its input were divided by √width
        self.inputs = [self._layer_input(config, n, size) for n in range(layers) if size]

    def _layer_input(self, config: Config, n: int, size: int) -> Residual:
        gate = linear(f"layers.{n}.per_layer_input_gate", size, self.dims.width)
        out = linear(f"layers.{n}.per_layer_projection", self.dims.width, size)
        branch = LayerInput(SideStream(f"input {n}", size), gate, out, self.activation)
        return self._residual(config, n, "", branch, "post_per_layer_input_norm")

    def _mixers(self, config: Config) -> list[Branch]:
        mixers, stored = list[Branch](), dict[bool, Attention]()
        for n, spec in enumerate(self._attentions(config)):
            own, is_global = self._attention(config, n, spec), spec.window is None
            q, k, _ = modules_of(own.qkv)
            if n < self._first_shared:
                own = replace(own, qkv=joined(q, k)) if is_global and _keys_are_values(config) else own
                stored[is_global] = NormedValues(**vars(own), norm=self._norm(config, "", spec.head_size))
                mixers.append(stored[is_global])
                continue
            if not (source := stored.get(is_global)) or replace(source.spec, qk_norms=None) != spec:
                raise BadCheckpoint(f"config.json: num_kv_shared_layers leaves layer {n} none like it to share with")
            assert own.spec.qk_norms and source.spec.qk_norms
            norms = own.spec.qk_norms[0], source.spec.qk_norms[1]
            mixers.append(SharedKeys(q, replace(spec, qk_norms=norms), own.out, source.entry))
        return mixers

    def _attentions(self, config: Config) -> list[AttentionSpec]:
        layers, specs, changes = self.dims.layers, [], _layer_changes(config)
        global_heads = config.optional_size("num_global_key_value_heads") if _keys_are_values(config) else None
        larger = {"head_dim": config.size("global_head_dim", default=512), "num_key_value_heads": global_heads}
        for n, sliding in enumerate(config.sliding_layers(layers, lambda n: (n + 1) % 6 != 0)):
            sliding = sliding and n < layers - 1  # the last is always global
            own = Config(changes.get(str(n), {}) if changes is not None else {} if sliding else larger)
            size = own.size("head_dim", default=self.dims.head_size)
            dims = config.dims(kv_heads=own.size("num_key_value_heads", default=self.dims.kv_heads), head_size=size)
            window = config.size("sliding_window") if sliding else None
            specs.append(AttentionSpec(dims.heads, dims.kv_heads, size, 1, layer_rotary(config, size, sliding), window))
        return specs

    def _mlp(self, config: Config, n: int) -> Branch:
        is_wide = config.flag("use_double_wide_mlp", default=False) and n >= self._first_shared
        dense = self._gated_mlp(config, n, config.size("intermediate_size") * (1 + is_wide), self.names.mlp)
        if not config.flag("enable_moe_block", default=False):
            return dense
        inner = config.size("moe_intermediate_size", "expert_intermediate_size")
        experts = read_experts(self, config, f"layers.{n}", "router.proj", inner)
        experts = replace(experts, scales=Vector(f"layers.{n}.router.per_expert_scale", experts.router.outputs))
        names = ("pre", ""), ("post", "_1"), ("pre", "_2"), ("post", "_2")
        a, b, c, d = (self._norm(config, f"layers.{n}.{when}_feedforward_layernorm{which}") for when, which in names)
        return ExpertsBeside(experts, dense, (a, b, c, d), self._norm(config, f"layers.{n}.router.scale"))

    @classmethod
    def gguf_config(cls, file: GGUFSettings) -> dict[str, Any]:
        sliding, heads = file.by_layer("attention.sliding_window_pattern"), file.by_layer("attention.head_count_kv")
        sizes = file.head_size, file.size("attention.key_length_swa")
        config = super().gguf_config(file) | file.rope_by_kind()
        config |= {
            "head_dim": sizes[1],
            "sliding_window": file.size("attention.sliding_window"),
            "layer_types": file.layer_types,
            "per_layer_config": {
                str(n): {"head_dim": sizes[each > 0], "num_key_value_heads": heads[n]} for n, each in enumerate(sliding)
            },
            "attention_k_eq_v": not file.has(f"blk.{[*sliding, 0].index(0)}.attn_v.weight"),
            "num_kv_shared_layers": file.get("attention.shared_kv_layers"),
            "use_double_wide_mlp": len(set(file.by_layer("feed_forward_length"))) > 1,
            "hidden_size_per_layer_input": file.get("embedding_length_per_layer_input", 0),
            "final_logit_softcapping": file.get("final_logit_softcapping"),
        }
        if file.has("per_layer_token_embd.weight"):
            config["vocab_size_per_layer_input"] = file.rows("per_layer_token_embd")
        return config | ({"enable_moe_block": True, **gguf_experts(file)} if file.get("expert_count") else {})

    def gguf_ends(self) -> GGUFWeights:
        return super().gguf_ends() | {
            "per_layer_token_embd": self.input_table,
            "per_layer_model_proj": self.input_projection,
            "per_layer_proj_norm": self.input_norm,
        }

    def gguf_block(self, index: int) -> GGUFWeights:
        weights = super().gguf_block(index) | {"layer_output_scale": self.scalars[index]}
        return weights | (self.inputs[index].gguf("", "post_norm") if self.inputs else {})


class Gemma4Unified(Gemma4):
    defaults: ClassVar = {
        **Gemma4.defaults,
        "max_position_embeddings": 262144,
        "sliding_window": 1024,
        "hidden_size_per_layer_input": 0,
    }


def _keys_are_values(config: Config) -> bool:
    return config.flag("attention_k_eq_v", default=False)


def _layer_changes(config: Config) -> dict[str, Any] | None:
    """Each layer's own settings, by its number, if the config lists them."""
    if (changes := config.find("per_layer_config")[1]) is None:
        return None
    known = {"head_dim", "num_key_value_heads"}
    if not isinstance(changes, dict) or not all(
        type(each) is dict and each.keys() <= known for each in changes.values()
    ):
        raise BadCheckpoint(f"config.json: per_layer_config is {changes!r:.200}; a layer may set only its heads' sizes")
    return {str(number).lstrip("0") or "0": each for number, each in changes.items()}
