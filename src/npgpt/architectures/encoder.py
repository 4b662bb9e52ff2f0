"""The base class of the encoders, which read a text whole and predict no token."""

from typing import Any

from npgpt.architectures.base import Architecture, GGUFWeights
from npgpt.backends.ops import Ops, Tensor, Vector
from npgpt.checkpoints.readers.gguf.settings import GGUFSettings

_HEADS = ("pooler.", "cls.", "lm_head.", "vocab_", "head.", "decoder.", "pre_classifier.", "2_Dense.", "3_Dense.")
_BUFFERS = ("embeddings.position_ids", "embeddings.token_type_ids")


class Encoder(Architecture):
    causal = False

    def rename(self, published: str) -> str | None:
        name = super().rename(published.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias"))
        return None if name is None or name.startswith(_HEADS + _BUFFERS) else name

    def head(self, ops: Ops, x: Tensor) -> tuple[Tensor, None]:
        return ops.norm(x, self.final_norm), None

    @classmethod
    def gguf_config(cls, file: GGUFSettings) -> dict[str, Any]:
        config = {"is_causal": file.get("attention.causal"), "intermediate_size": file.size("feed_forward_length")}
        if file.has("cls.weight") and file.has("cls.output.weight"):
            config |= {"architectures": ["ForSequenceClassification"], "num_labels": file.rows("cls.output")}
        return config

    def gguf_ends(self) -> GGUFWeights:
        """As Vectors, a classifier's tensors only get their names back. Their shapes are checked when they are read."""
        layers = self.classifier.layers
        names = {1: (), 2: ("cls", "cls.output"), 3: ("cls", "cls.norm", "cls.output")}[len(layers)]
        return super().gguf_ends() | {name: Vector(layers[n].module, 0) for n, name in enumerate(names)}
