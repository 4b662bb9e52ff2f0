"""GPT-J and CodeGen: rotary on adjacent pairs, and attention beside the MLP behind one norm."""

from typing import Any

from npgpt.architectures.blocks import Biases
from npgpt.architectures.config import Config
from npgpt.architectures.gpt2 import GPTStyle, Names
from npgpt.architectures.rope import read_rotary
from npgpt.checkpoints.readers.gguf.settings import GGUFSettings
from npgpt.errors import BadCheckpoint


class GPTJ(GPTStyle):
    names = Names(
        stack="h",
        norms=("ln_1",),
        qkv=("attn.q_proj", "attn.k_proj", "attn.v_proj"),
        out="attn.out_proj",
        mlp=("mlp.fc_in", "mlp.fc_out"),
    )
    biases = Biases(mlp=True)

    def __init__(self, config: Config) -> None:
        config.require("rope_scaling", {}, {"rope_type": "default"}, {"type": "default"})
        for name in ("rope_parameters.rope_type", "rope_parameters.type"):
            config.require(name, "default")
        config.require("scale_attn_weights", True)
        config.require("rotary", True)
        for name in ("rope_parameters.rope_theta", "rope_theta", "rotary_emb_base"):
            config.require(name, 10000)
        self.dims = dims = config.dims()
        inner = config.size("n_inner", default=4 * dims.width)
        rotary = read_rotary(config, config.size("rotary_dim", default=64), dims.head_size, adjacent=True)
        self.epsilon = config.number("layer_norm_epsilon", default=1e-5)
        self.activation = config.activation("activation_function", default="gelu_new")

        self.tokens, self.output = self._vocabulary(config, "wte", tied=False, bias=True)
        self.layers = [self._layer(n, self._spec(rotary=rotary), inner) for n in range(dims.layers)]
        self.final_norm = self._norm("ln_f")

    @classmethod
    def gguf_config(cls, file: GGUFSettings) -> dict[str, Any]:
        return {
            "n_inner": file.rows("blk.0.ffn_up"),
            "layer_norm_epsilon": file.layer_norm_epsilon,
            "model_type": "gptj",
            "rotary_dim": file.size("rope.dimension_count", 64),
            **file.rope(),
        }


class CodeGen(GPTJ):
    """One matrix has q, v and k, in that order, repeated for each TPU core that trained it."""

    names = GPTJ.names._replace(qkv=("attn.qkv_proj",))
    qkv_order = "qvk"

    def __init__(self, config: Config) -> None:
        # CodeGen2 1B and 3.7B have eight groups. Only their `head_dim` setting tells them from the others.
        self.qkv_groups = 8 if config.optional_size("head_dim") in (128, 256) else 4
        if (heads := config.dims().heads) % self.qkv_groups:
            raise BadCheckpoint(f"config.json: {heads} heads can't be split among CodeGen's {self.qkv_groups} groups")
        super().__init__(config)
