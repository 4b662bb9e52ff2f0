"""GPT-Neo: GPT-2's block with unscaled scores, and layers that see only a window of tokens."""

from npgpt.architectures.blocks import Biases
from npgpt.architectures.config import MAX_LAYERS, Config
from npgpt.architectures.gpt2 import GPT2
from npgpt.backends.ops import AttentionSpec, ModelDims
from npgpt.errors import BadCheckpoint


class GPTNeo(GPT2):
    names = GPT2.names._replace(
        qkv=tuple(f"attn.attention.{part}_proj" for part in "qkv"), out="attn.attention.out_proj"
    )
    biases = Biases(out=True, mlp=True)
    transposed = False
    inner_setting = "intermediate_size"

    def _dims(self, config: Config) -> ModelDims:
        return config.dims()

    def _attentions(self, config: Config) -> list[AttentionSpec]:
        return [
            self._spec(scale=1.0, window=config.size("window_size", default=256) if kind == "local" else None)
            for kind in _attention_kinds(config, self.dims.layers)
        ]


def _attention_kinds(config: Config, layers: int) -> list[str]:
    """Expand `attention_types`, a list of [pattern, repeats]."""
    listed = config.find("attention_layers")[1]
    default = [[listed, 1]] if listed else [[["global", "local"], 12]]
    patterns = config.find("attention_types", default=default)[1]
    kinds: list[str] = []
    for each in patterns if isinstance(patterns, list) else ():
        match each:
            case [list(pattern), int(repeats)] if (
                0 <= repeats <= MAX_LAYERS and len(kinds) + len(pattern) <= MAX_LAYERS
            ):
                kinds += pattern * repeats
            case _:
                kinds = []
                break
    if len(kinds) != layers or any(kind not in ("global", "local") for kind in kinds):
        raise BadCheckpoint(
            f"config.json: attention_types is {patterns!r:.200}; "
            f'it must make each of {layers} layers "global" or "local"'
        )
    return kinds
