"""Nomic's BERT: rotary in place of learned positions, a gated MLP, and no biases in matrices."""

from dataclasses import replace
from typing import Any

from npgpt.architectures.base import GGUFWeights, linear
from npgpt.architectures.bert import Bert, Names
from npgpt.architectures.config import Config
from npgpt.architectures.rope import whole_rotary
from npgpt.backends.ops import AttentionSpec, Ops, Tensor
from npgpt.checkpoints.readers.gguf.settings import GGUFSettings

_DEFAULTS = {"max_position_embeddings": 2048, "hidden_act": "silu", "rotary_emb_base": 1000}
_FIXED = {  # settings of Nomic's own code, and the only values that transformers runs
    **dict.fromkeys(("prenorm", "causal", "parallel_block", "use_rms_norm", "rotary_emb_interleaved"), False),
    "activation_function": "swiglu",
    "rotary_emb_fraction": 1,
    "rotary_emb_scale_base": None,
    "moe_every_n_layers": 0,
}


class NomicBert(Bert):
    prefix = "nomic_bert."
    names = Names("encoder.layers", ("attn.Wqkv",), "attn.out_proj", "norm1", "mlp.fc11", "mlp.fc2", "norm2")
    biased = False

    def __init__(self, config: Config) -> None:
        for name, value in _FIXED.items():
            config.require(name, value)
        super().__init__(config.with_defaults(_DEFAULTS | {"intermediate_size": config.find("n_inner")[1]}))
        self.positions = None
        inner, width = self.layers[0].up.outputs, self.dims.width
        self.gates = [linear(f"encoder.layers.{n}.mlp.fc12", inner, width) for n in range(self.dims.layers)]

    def rename(self, published: str) -> str | None:
        return super().rename(published.removeprefix("bert.").replace("emb_ln.", "embeddings.LayerNorm."))

    def _expand(self, ops: Ops, x: Tensor, index: int) -> Tensor:
        return ops.linear(x, self.gates[index], activation=self.activation, times=ops.linear(x, self.layers[index].up))

    def _attention(self, config: Config) -> AttentionSpec:
        return replace(super()._attention(config), rotary=whole_rotary(config, self.dims.head_size))

    @classmethod
    def gguf_config(cls, file: GGUFSettings) -> dict[str, Any]:
        return super().gguf_config(file) | file.rope() | {"model_type": "nomic_bert"}

    def gguf_block(self, index: int) -> GGUFWeights:
        return super().gguf_block(index) | {"ffn_gate": self.gates[index]}
