"""BERT and its variants: learned positions and token types, and a norm after each residual add."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from npgpt.architectures.base import Classifier, GGUFWeights, HeadLayer, linear
from npgpt.architectures.blocks import Biases, Branch, GatedMLP
from npgpt.architectures.config import Config
from npgpt.architectures.encoder import Encoder
from npgpt.architectures.gpt2 import GPTStyle, Names
from npgpt.architectures.rope import whole_rotary
from npgpt.backends.ops import AttentionSpec, Ops, Tensor, Vector
from npgpt.checkpoints.readers.gguf.settings import GGUFSettings
from npgpt.errors import BadCheckpoint


class Bert(Encoder, GPTStyle):
    prefix = "bert."
    names = Names(
        stack="encoder.layer",
        norms=("attention.output.LayerNorm", "output.LayerNorm"),
        qkv=("attention.self.query", "attention.self.key", "attention.self.value"),
        out="attention.output.dense",
        mlp=("intermediate.dense", "output.dense"),
    )
    pre_norm = False
    typed: ClassVar = True  # whether it has token types
    spellings: ClassVar[Mapping[str, str]] = {}  # BERT's names of settings -> a variant's own
    classifier = Classifier("cls", (HeadLayer("pooler.dense", "tanh"), HeadLayer("classifier")))

    def __init__(self, config: Config) -> None:
        spelled = {name: config.find(own)[1] for name, own in self.spellings.items()}
        config = config.with_defaults({"max_position_embeddings": 512} | spelled)
        config.require("is_decoder", False)
        config.require("position_embedding_type", "absolute")
        self.dims = dims = config.dims()
        self.epsilon = config.number("layer_norm_eps", "layer_norm_epsilon", default=1e-12)
        self.activation = config.activation("hidden_act", default="gelu")

        self.tokens = self.output = linear("embeddings.word_embeddings", dims.vocab, dims.width)
        self.positions = linear("embeddings.position_embeddings", dims.context, dims.width)
        if self.typed:
            types = config.size("type_vocab_size", default=2)
            self.types = linear("embeddings.token_type_embeddings", types, dims.width)
        self.embedding_norm = self._norm("embeddings.LayerNorm")
        spec = self._attention(config)
        self.layers = [self._layer(n, spec, config.size("intermediate_size")) for n in range(dims.layers)]

    def head(self, ops: Ops, x: Tensor) -> tuple[Tensor, None]:
        return x, None

    def _attention(self, config: Config) -> AttentionSpec:
        return self._spec()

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
        stack="transformer.layer",
        norms=("sa_layer_norm", "output_layer_norm"),
        qkv=("attention.q_lin", "attention.k_lin", "attention.v_lin"),
        out="attention.out_lin",
        mlp=("ffn.lin1", "ffn.lin2"),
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
    names = Bert.names._replace(
        norms=("attention.LayerNorm", "output.LayerNorm"),
        qkv=("attention.attn.q", "attention.attn.k", "attention.attn.v"),
        out="attention.attn.o",
    )
    typed = False

    def _attention(self, config: Config) -> AttentionSpec:
        config.require("pad_token_id", 1)  # transformers takes these two, whatever the config says
        config.require("relative_attention_num_buckets", 32)
        buckets = Vector("encoder.relative_attention_bias", 32 * self.dims.heads, shape=(32, self.dims.heads))
        return self._spec(buckets=buckets)


class NomicBert(Bert):
    """Rotary in place of learned positions, a gated MLP, and no biases in matrices."""

    prefix = "nomic_bert."
    names = Names(
        stack="encoder.layers",
        norms=("norm1", "norm2"),
        qkv=("attn.Wqkv",),
        out="attn.out_proj",
        mlp=("mlp.fc12", "mlp.fc11", "mlp.fc2"),  # gate, up and down
    )
    biases = Biases()

    def __init__(self, config: Config) -> None:
        # Nomic's own code has these settings, and transformers runs only these values.
        for name in ("prenorm", "causal", "parallel_block", "use_rms_norm", "rotary_emb_interleaved"):
            config.require(name, False)
        config.require("activation_function", "swiglu")
        config.require("rotary_emb_fraction", 1)
        config.require("rotary_emb_scale_base")
        config.require("moe_every_n_layers", 0)
        defaults = {"max_position_embeddings": 2048, "hidden_act": "silu", "rotary_emb_base": 1000}
        super().__init__(config.with_defaults(defaults | {"intermediate_size": config.find("n_inner")[1]}))
        self.positions = None

    def rename(self, published: str) -> str | None:
        return super().rename(published.removeprefix("bert.").replace("emb_ln.", "embeddings.LayerNorm."))

    def _attention(self, config: Config) -> AttentionSpec:
        return self._spec(rotary=whole_rotary(config, self.dims.head_size))

    def _mlp(self, block: str, inner: int) -> Branch:
        modules = [f"{block}.{name}" for name in self.names.mlp]
        return GatedMLP.of(modules, self.dims.width, inner, self.activation, bias=False)

    @classmethod
    def gguf_config(cls, file: GGUFSettings) -> dict[str, Any]:
        return super().gguf_config(file) | file.rope() | {"model_type": "nomic_bert"}
