"""CodeGen: GPT-J with one matrix for q, v and k, in that order, repeated for each TPU core that trained it."""

from npgpt.architectures.base import fused_qkv, linear
from npgpt.architectures.config import Config
from npgpt.architectures.gptj import GPTJ
from npgpt.backends.ops import Linear
from npgpt.errors import BadCheckpoint


class CodeGen(GPTJ):
    def _qkv(self, config: Config, module: str) -> Linear:
        # CodeGen2 1B and 3.7B have eight groups. Only their `head_dim` setting tells them from the others.
        groups = 8 if config.optional_size("head_dim") in (128, 256) else 4
        width, heads = self.dims.width, self.dims.heads
        if heads % groups:
            raise BadCheckpoint(f"config.json: {heads} heads can't be split among CodeGen's {groups} groups")
        share = width // groups
        return fused_qkv(linear(f"{module}.qkv_proj", 3 * width, width), (share, share, share), order="qvk")
