"""GPT-2: learned positions, a serial residual, and block matrices published as [in, out]."""

from typing import Any, ClassVar

from npgpt.architectures.base import GPTStyle, Layer, fused_qkv, linear
from npgpt.architectures.config import Config
from npgpt.backends.ops import AttentionSpec, Linear, ModelDims, Norm
from npgpt.checkpoints.readers.gguf.settings import GGUFSettings


class GPT2(GPTStyle):
    transposed: ClassVar[bool] = True
    inner_setting: ClassVar[str] = "n_inner"

    def __init__(self, config: Config) -> None:
        self.dims = self._dims(config)
        width = self.dims.width
        inner = config.size(self.inner_setting, default=4 * width)
        epsilon = config.number("layer_norm_epsilon", default=1e-5)

        self.activation = config.activation("activation_function", default="gelu_new")
        self.tokens, self.output = self._vocabulary(config, "wte", tied=True)
        self.positions = linear("wpe", self.dims.context, width)
        self.layers = [
            Layer(
                Norm(f"h.{n}.ln_1", width, epsilon),
                *self._attention(config, n),
                mlp_norm=Norm(f"h.{n}.ln_2", width, epsilon),
                up=self._dense(f"h.{n}.mlp.c_fc", inner, width),
                down=self._dense(f"h.{n}.mlp.c_proj", width, inner),
            )
            for n in range(self.dims.layers)
        ]
        self.final_norm = Norm("ln_f", width, epsilon)

    def _dims(self, config: Config) -> ModelDims:
        return config.dims(layers=12, width=768, heads=12, vocab=50257, context=1024)

    def _attention(self, config: Config, n: int) -> tuple[Linear, AttentionSpec, Linear]:
        width, heads, size = self.dims.width, self.dims.heads, self.dims.head_size
        scale = size**-0.5 if config.flag("scale_attn_weights", default=True) else 1.0
        if config.flag("scale_attn_by_inverse_layer_idx", default=False):
            scale /= n + 1
        qkv = fused_qkv(self._dense(f"h.{n}.attn.c_attn", 3 * width, width), (width, width, width))
        return qkv, AttentionSpec(heads, heads, size, scale), self._dense(f"h.{n}.attn.c_proj", width, width)

    def _dense(self, name: str, outputs: int, inputs: int) -> Linear:
        return linear(name, outputs, inputs, bias=True, transposed=self.transposed)

    @classmethod
    def gguf_config(cls, file: GGUFSettings) -> dict[str, Any]:
        return {
            "n_inner": file.rows("blk.0.ffn_up"),
            "layer_norm_epsilon": file.layer_norm_epsilon,
            "model_type": "gpt2",
        }
