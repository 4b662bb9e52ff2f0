"""BERT and its variants: learned positions and token types, and a norm after each residual add."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

from npgpt.architectures.base import GGUFWeights, GPTStyle, Layer, linear
from npgpt.architectures.config import Config
from npgpt.architectures.encoder import Classifier, Encoder, HeadLayer
from npgpt.backends.ops import AttentionSpec, Linear, Norm, Ops, RowRange, Tensor, Vector
from npgpt.checkpoints.readers.gguf.settings import GGUFSettings
from npgpt.errors import BadCheckpoint


class Names(NamedTuple):
    """The published names of a block's modules."""

    blocks: str = "encoder.layer"
    qkv: tuple[str, ...] = ("attention.self.query", "attention.self.key", "attention.self.value")
    out: str = "attention.output.dense"
    attention_norm: str = "attention.output.LayerNorm"
    up: str = "intermediate.dense"
    down: str = "output.dense"
    mlp_norm: str = "output.LayerNorm"


class Bert(Encoder, GPTStyle):
    prefix = "bert."
    pre_norm = False
    names: ClassVar = Names()
    biased: ClassVar = True
    typed: ClassVar = True  # whether it has token types
    spellings: ClassVar[Mapping[str, str]] = {}  # BERT's names of settings -> a variant's own
    classifier = Classifier("cls", (HeadLayer("pooler.dense", "tanh"), HeadLayer("classifier")))

    def __init__(self, config: Config) -> None:
        spelled = {name: config.find(own)[1] for name, own in self.spellings.items()}
        config = config.with_defaults({"max_position_embeddings": 512} | spelled)
        config.require("is_decoder", False)
        config.require("position_embedding_type", "absolute")
        self.dims = dims = config.dims()
        self.activation = config.activation("hidden_act", default="gelu")
        self.tokens = self.output = linear("embeddings.word_embeddings", dims.vocab, dims.width)
        self.positions = linear("embeddings.position_embeddings", dims.context, dims.width)
        if self.typed:
            types = config.size("type_vocab_size", default=2)
            self.types = linear("embeddings.token_type_embeddings", types, dims.width)
        self.embedding_norm = self._norm(config, "embeddings.LayerNorm")
        attention = self._attention(config)
        self.layers = [self._layer(config, f"{self.names.blocks}.{n}", attention) for n in range(dims.layers)]

    def head(self, ops: Ops, x: Tensor) -> tuple[Tensor, None]:
        return x, None

    def _layer(self, config: Config, block: str, attention: AttentionSpec) -> Layer:
        names, width, inner = self.names, self.dims.width, config.size("intermediate_size")
        rows = 3 * width // len(names.qkv)
        qkv = tuple(RowRange(f"{block}.{name}", 0, rows, rows) for name in names.qkv)
        return Layer(
            qkv=Linear(qkv, width, self.biased, sections=(width,) * 3),
            attention=attention,
            out=linear(f"{block}.{names.out}", width, width, bias=self.biased),
            attention_norm=self._norm(config, f"{block}.{names.attention_norm}"),
            up=linear(f"{block}.{names.up}", inner, width, bias=self.biased),
            down=linear(f"{block}.{names.down}", width, inner, bias=self.biased),
            mlp_norm=self._norm(config, f"{block}.{names.mlp_norm}"),
        )

    def _attention(self, config: Config) -> AttentionSpec:
        return AttentionSpec(self.dims.heads, self.dims.heads, self.dims.head_size, self.dims.head_size**-0.5)

    def _norm(self, config: Config, name: str) -> Norm:
        return Norm(name, self.dims.width, config.number("layer_norm_eps", "layer_norm_epsilon", default=1e-12))

    @classmethod
    def gguf_config(cls, file: GGUFSettings) -> dict[str, Any]:
        """RoBERTa's file is BERT's, without the rows before its first position. DistilBERT's has no types."""
        family: dict[str, Any] = {"model_type": "distilbert"}
        if file.has("token_types.weight"):
            family = {"model_type": "bert", "type_vocab_size": file.rows("token_types")}
        return super().gguf_config(file) | family | {"layer_norm_eps": file.get("attention.layer_norm_epsilon")}

    def gguf_block(self, index: int) -> GGUFWeights:
        weights = super().gguf_block(index)
        weights["attn_output_norm"], weights["layer_output_norm"] = weights.pop("attn_norm"), weights.pop("ffn_norm")
        return weights


class Roberta(Bert):
    """Also XLM-R. Positions count from after the padding token's id."""

    prefix = "roberta."
    classifier = Classifier("cls", (HeadLayer("classifier.dense", "tanh"), HeadLayer("classifier.out_proj")))

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        padding = config.find("pad_token_id", default=1)[1]
        if type(padding) is not int or not 0 <= padding < self.dims.context - 1:
            raise BadCheckpoint(f"config.json: pad_token_id is {padding!r:.80}, and leaves a text no position")
        self.dims = replace(self.dims, padding=padding, context=self.dims.context - padding - 1)


class DistilBert(Bert):
    prefix = "distilbert."
    names = Names(
        blocks="transformer.layer",
        qkv=("attention.q_lin", "attention.k_lin", "attention.v_lin"),
        out="attention.out_lin",
        attention_norm="sa_layer_norm",
        up="ffn.lin1",
        down="ffn.lin2",
        mlp_norm="output_layer_norm",
    )
    typed = False
    spellings: ClassVar[Mapping[str, str]] = {
        "hidden_size": "dim",
        "intermediate_size": "hidden_dim",
        "num_hidden_layers": "n_layers",
        "num_attention_heads": "n_heads",
        "hidden_act": "activation",
    }
    classifier = Classifier("cls", (HeadLayer("pre_classifier", "relu"), HeadLayer("classifier")))


class MPNet(Roberta):
    """All layers add one learned bias to their scores, by relative position."""

    prefix = "mpnet."
    names = Names(
        qkv=("attention.attn.q", "attention.attn.k", "attention.attn.v"),
        out="attention.attn.o",
        attention_norm="attention.LayerNorm",
    )
    typed = False

    def _attention(self, config: Config) -> AttentionSpec:
        config.require("pad_token_id", 1)  # transformers takes these two, whatever the config says
        config.require("relative_attention_num_buckets", 32)
        buckets = Vector("encoder.relative_attention_bias", 32 * self.dims.heads, shape=(32, self.dims.heads))
        return replace(super()._attention(config), buckets=buckets)
