"""ModernBERT: norms before the branches, rotary, a gated MLP, and two local layers to a global one."""

from dataclasses import dataclass, replace
from typing import Any

from npgpt.architectures.base import GGUFWeights, GPTStyle, Layer, fused_qkv, linear
from npgpt.architectures.config import Config
from npgpt.architectures.encoder import Classifier, Encoder, HeadLayer
from npgpt.architectures.rope import whole_rotary
from npgpt.backends.ops import AttentionSpec, Linear, Norm, Ops, RowRange, Tensor
from npgpt.checkpoints.readers.gguf.settings import GGUFSettings


@dataclass(frozen=True)
class GatedLayer(Layer):
    gate: Linear


class ModernBert(Encoder, GPTStyle):
    prefix = "model."

    layers: list[GatedLayer]

    def __init__(self, config: Config) -> None:
        self.dims = dims = config.dims(context=8192)
        self.activation = config.activation("hidden_activation", default="gelu")
        self.tokens = self.output = linear("embeddings.tok_embeddings", dims.vocab, dims.width)
        self.embedding_norm = self._norm(config, "embeddings.norm")
        self.final_norm = self._norm(config, "final_norm")

        period, window = (
            config.size("global_attn_every_n_layers", default=3),
            config.size("local_attention", default=128),
        )
        full = self._attention(config, "full_attention", config.number("global_rope_theta", default=160000))
        local = self._attention(config, "sliding_attention", config.number("local_rope_theta", default=10000))
        local = replace(local, window=window // 2 + 1)
        sliding = config.sliding_layers(dims.layers, lambda n: n % period != 0)
        self.layers = [self._layer(config, f"layers.{n}", local if sliding[n] else full) for n in range(dims.layers)]

        config.require("classifier_pooling", "cls", "mean")
        dense = HeadLayer("head.dense", config.activation("classifier_activation", default="gelu"))
        layers = dense, HeadLayer("head.norm", epsilon=self.final_norm.epsilon), HeadLayer("classifier")
        self.classifier = Classifier(config.find("classifier_pooling", default="cls")[1], layers)

    def embed(self, ops: Ops) -> Tensor:
        return ops.norm(ops.embed(self.tokens), self.embedding_norm)

    def block(self, ops: Ops, x: Tensor, index: int) -> Tensor:
        layer = self.layers[index]
        h = ops.norm(x, layer.attention_norm) if index else x  # the first block's is the embedding's
        x = ops.linear(self._attend(ops, ops.linear(h, layer.qkv), index), layer.out, add=x)
        h = ops.norm(x, layer.mlp_norm)
        hidden = ops.linear(h, layer.gate, activation=self.activation, times=ops.linear(h, layer.up))
        return ops.linear(hidden, layer.down, add=x)

    def _layer(self, config: Config, block: str, attention: AttentionSpec) -> GatedLayer:
        width, inner, both = self.dims.width, config.size("intermediate_size"), f"{block}.mlp.Wi"
        attention_bias, mlp_bias = (config.flag(f"{part}_bias", default=False) for part in ("attention", "mlp"))
        return GatedLayer(
            attention_norm=self._norm(config, f"{block}.attn_norm"),
            qkv=fused_qkv(linear(f"{block}.attn.Wqkv", 3 * width, width, bias=attention_bias), (width, width, width)),
            attention=attention,
            out=linear(f"{block}.attn.Wo", width, width, bias=attention_bias),
            mlp_norm=self._norm(config, f"{block}.mlp_norm"),
            gate=Linear((RowRange(both, 0, inner, 2 * inner),), width, mlp_bias, role="gate"),
            up=Linear((RowRange(both, inner, 2 * inner, 2 * inner),), width, mlp_bias, role="up"),
            down=linear(f"{block}.mlp.Wo", width, inner, bias=mlp_bias),
        )

    def _attention(self, config: Config, kind: str, base: float) -> AttentionSpec:
        heads, size = self.dims.heads, self.dims.head_size
        rotary = whole_rotary(config.with_defaults({"rotary_emb_base": base}), size, f"rope_parameters.{kind}")
        return AttentionSpec(heads, heads, size, size**-0.5, rotary)

    def _norm(self, config: Config, name: str) -> Norm:
        epsilon = config.number("norm_eps", default=1e-5)
        return Norm(name, self.dims.width, epsilon, bias=config.flag("norm_bias", default=False))

    @classmethod
    def gguf_config(cls, file: GGUFSettings) -> dict[str, Any]:
        return super().gguf_config(file) | {
            "model_type": "modernbert",
            "norm_eps": file.get("attention.layer_norm_rms_epsilon", file.layer_norm_epsilon),
            "norm_bias": file.has("output_norm.bias"),
            "attention_bias": file.has("blk.0.attn_qkv.bias"),
            "mlp_bias": file.has("blk.0.ffn_up.bias"),
            "hidden_activation": file.get("hidden_activation"),
            "local_attention": file.size("attention.sliding_window"),
            "global_attn_every_n_layers": file.get("attention.sliding_window_pattern"),
            "global_rope_theta": file.get("rope.freq_base"),
            "local_rope_theta": file.get("rope.freq_base_swa"),
            "classifier_pooling": "cls" if file.get("classifier.pooling_type") == 2 else "mean",  # as llama.cpp has it
            "classifier_activation": file.get("classifier.activation"),
        }

    def gguf_ends(self) -> GGUFWeights:
        return super().gguf_ends() | {"token_embd_norm": self.embedding_norm} | self._gguf_classifier()

    def gguf_block(self, index: int) -> GGUFWeights:
        both = self.layers[index].up.ranges[0]
        return super().gguf_block(index) | {"ffn_up": linear(both.name, both.total, self.dims.width)}
