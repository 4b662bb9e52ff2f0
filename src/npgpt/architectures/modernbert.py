"""ModernBERT: norms before the branches, rotary, a gated MLP, and two local layers to a global one."""

from dataclasses import replace
from typing import Any

from npgpt.architectures.base import Classifier, GGUFWeights, HeadLayer, fused_qkv, linear
from npgpt.architectures.blocks import Attention, GatedMLP, Residual
from npgpt.architectures.config import Config
from npgpt.architectures.encoder import Encoder
from npgpt.architectures.rope import whole_rotary
from npgpt.backends.ops import AttentionSpec, Norm, Ops, Tensor
from npgpt.checkpoints.readers.gguf.settings import GGUFSettings


class ModernBert(Encoder):
    prefix = "model."

    def __init__(self, config: Config) -> None:
        self.dims = dims = config.dims(context=8192)
        self.tokens = self.output = linear("embeddings.tok_embeddings", dims.vocab, dims.width)
        self.embedding_norm = self._norm(config, "embeddings.norm")
        self.final_norm = self._norm(config, "final_norm")

        period = config.size("global_attn_every_n_layers", default=3)
        full = self._attention(config, "full_attention", config.number("global_rope_theta", default=160000))
        local = self._attention(config, "sliding_attention", config.number("local_rope_theta", default=10000))
        local = replace(local, window=config.size("local_attention", default=128) // 2 + 1)
        sliding = config.sliding_layers(dims.layers, lambda n: n % period != 0)
        self.attentions = [self._mixer(config, n, local if sliding[n] else full) for n in range(dims.layers)]
        self.mlps = [self._mlp(config, f"layers.{n}") for n in range(dims.layers)]

        config.require("classifier_pooling", "cls", "mean")
        dense = HeadLayer("head.dense", config.activation("classifier_activation", default="gelu"))
        layers = dense, HeadLayer("head.norm", epsilon=self.final_norm.epsilon), HeadLayer("classifier")
        self.classifier = Classifier(config.find("classifier_pooling", default="cls")[1], layers)

    def block(self, ops: Ops, x: Tensor, index: int) -> Tensor:
        return self.mlps[index](ops, self.attentions[index](ops, x))

    def _mixer(self, config: Config, n: int, spec: AttentionSpec) -> Residual:
        width, bias = self.dims.width, config.flag("attention_bias", default=False)
        qkv = fused_qkv(linear(f"layers.{n}.attn.Wqkv", 3 * width, width, bias=bias), (width, width, width))
        norm = self._norm(config, f"layers.{n}.attn_norm") if n else None  # the first follows the embedding's norm
        return Residual(norm, Attention(qkv, spec, linear(f"layers.{n}.attn.Wo", width, width, bias=bias), n))

    def _mlp(self, config: Config, block: str) -> Residual:
        inner, bias = config.size("intermediate_size"), config.flag("mlp_bias", default=False)
        activation = config.activation("hidden_activation", default="gelu")
        mlp = GatedMLP.of((f"{block}.mlp.Wi", f"{block}.mlp.Wo"), self.dims.width, inner, activation, bias)
        return Residual(self._norm(config, f"{block}.mlp_norm"), mlp)

    def _attention(self, config: Config, kind: str, base: float) -> AttentionSpec:
        config = config.with_defaults({"rotary_emb_base": base})
        return self._spec(rotary=whole_rotary(config, self.dims.head_size, f"rope_parameters.{kind}"))

    def _norm(self, config: Config, name: str) -> Norm:
        epsilon = config.number("norm_eps", default=1e-5)
        return Norm(name, self.dims.width, epsilon, bias=config.flag("norm_bias", default=False))

    @classmethod
    def gguf_config(cls, file: GGUFSettings) -> dict[str, Any]:
        return super().gguf_config(file) | {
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

    def gguf_block(self, index: int) -> GGUFWeights:
        return self.attentions[index].gguf("attn_norm", "") | self.mlps[index].gguf("ffn_norm", "")
