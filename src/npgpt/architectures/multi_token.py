"""Qwen's multi-token head: from a token's final hidden state and the next token, it guesses the one after that."""

from dataclasses import replace

from npgpt.architectures.base import Architecture, GGUFWeights, linear
from npgpt.architectures.llama import Llama
from npgpt.backends.ops import Linear, Ops, Tensor, Vector
from npgpt.backends.stages import weights_used

_PREFIX = "mtp."


class MultiTokenHead(Architecture):
    """A span's ids are the next tokens, and its given rows are the hidden states: the model's, or this head's own."""

    prefix = "model."

    def __init__(self, model: Llama) -> None:
        """`model` has the head's one layer in place of its own."""
        self._model, self.dims, self.tokens, self.output = model, model.dims, model.tokens, model.output
        self.token_norm, self.hidden_norm, self.final_norm = (
            replace(model.final_norm, key=_PREFIX + name)
            for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
        )
        self.merge = linear(f"{_PREFIX}fc", self.dims.width, 2 * self.dims.width)

    def own_weights(self) -> list[Linear | Vector]:
        """Those that it doesn't share with its model."""
        return [weight for weight in weights_used(self) if weight.key.startswith(_PREFIX)]

    def rename(self, published: str) -> str | None:
        name = published.removeprefix(self.prefix).removeprefix("language_model.")
        if name.startswith(f"{_PREFIX}layers.") and not name.startswith(f"{_PREFIX}layers.0."):
            return None  # for later guesses, which the first layer makes too
        return name if name.startswith((_PREFIX, f"{self.tokens.key}.", "lm_head.")) else None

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
