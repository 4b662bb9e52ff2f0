"""The GPT inside XTTS-v2: GPT-2 over audio codes, with a second final norm and a head of its own.

A sequence is a prefix of ready-made rows (a voice and a text), then codes, whose learned positions start at 0.
"""

import re
from dataclasses import replace

from npgpt.architectures.base import linear
from npgpt.architectures.config import MAX_LAYERS, Config
from npgpt.architectures.gpt2 import GPT2
from npgpt.backends.ops import Norm, Ops, Tensor
from npgpt.errors import BadCheckpoint

VOICE_LATENTS = 32

_SPELLINGS = (  # Coqui's names, then Auralis's -> ours
    (r"gpt\.mel_embedding\.", "wte."),
    (r"gpt\.mel_pos_embedding\.emb\.|gpt\.wpe\.emb\.", "wpe."),
    (r"gpt\.gpt\.(?!wte\.)|gpt\.", ""),
)
_OURS = re.compile(r"(h|wte|wpe|ln_f|final_norm|mel_head)\.")


def short_name(published: str) -> str:
    """One name for a tensor of XTTS, be it spelled as by Coqui, by a fine-tuning run or by Auralis."""
    name = published.removeprefix("xtts.")
    for pattern, ours in _SPELLINGS:
        if match := re.match(pattern, name):
            return ours + name[match.end() :]
    return name


def _spellings(coqui: str, auralis: str) -> tuple[str, ...]:
    return f"model_args.gpt_{coqui}", f"gpt_config.{auralis}", auralis


class XTTS(GPT2):
    modality = "speech"
    prefix = ""

    def __init__(self, config: Config) -> None:
        config.require("model_args.gpt_use_perceiver_resampler", True)  # XTTS-v1 has none
        width = config.size(*_spellings("n_model_channels", "hidden_size"), default=1024)
        codes = config.size(*_spellings("num_audio_tokens", "num_audio_tokens"), default=1026)
        longest = config.size(*_spellings("max_audio_tokens", "max_audio_tokens"), default=605)
        core = {
            "n_layer": config.size(*_spellings("layers", "num_hidden_layers"), default=30, most=MAX_LAYERS),
            "n_head": config.size(*_spellings("n_heads", "num_attention_heads"), default=max(1, width // 64)),
            "n_embd": width,
            "n_positions": longest + 3,
            "vocab_size": codes,
        }
        super().__init__(Config(core))
        self.start = config.size(*_spellings("start_audio_token", "start_audio_token"), default=codes - 2)
        self.stop = config.size(*_spellings("stop_audio_token", "stop_audio_token"), default=codes - 1)
        self.max_codes = longest - 3
        if max(self.start, self.stop) >= codes or self.max_codes < 1:
            raise BadCheckpoint(
                f"config.json: start code {self.start}, stop code {self.stop} and a length of {longest} "
                f"don't suit a model of {codes} audio codes"
            )
        self.max_text = config.size(*_spellings("max_text_tokens", "max_text_tokens"), default=402)
        self.max_prefix = VOICE_LATENTS + self.max_text + 2
        self.dims = replace(self.dims, context=self.max_prefix + longest + 3, max_ids=self.max_codes + 1)
        self.latent_norm = Norm("final_norm", width, 1e-5)
        self.output = linear("mel_head", codes, width, bias=True)

    def rename(self, published: str) -> str | None:
        name = short_name(published)
        return name if _OURS.match(name) else None

    def head(self, ops: Ops, x: Tensor) -> tuple[Tensor, Tensor]:
        latent = ops.norm(ops.norm(x, self.final_norm), self.latent_norm)
        return latent, ops.linear(latent, self.output)
