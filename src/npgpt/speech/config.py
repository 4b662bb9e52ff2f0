"""What a model's config.json says about sampling, cloning and audio. Defaults are the published model's values."""

from collections.abc import Mapping
from typing import Any

from npgpt.architectures.config import Config
from npgpt.engine.request import Sampling
from npgpt.errors import BadCheckpoint

SAMPLE_RATE = 24000
INTERPOLATION_FACTORS = 1024 / 256, SAMPLE_RATE / 22050  # codes to frames, then the GPT's rate to the vocoder's
MIN_REFERENCE_SECONDS = 0.33  # of a recording, or of a chunk of one
MAX_REFERENCE_SECONDS = 120

_FIXED = {
    "input_sample_rate": 22050,
    "output_sample_rate": SAMPLE_RATE,
    "output_hop_length": 256,
    "gpt_code_stride_len": 1024,
}


class SpeechConfig:
    """Checks a config.json, and takes from it what speech needs."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        config = Config(values)
        for name, value in _FIXED.items():
            config.require(f"model_args.{name}", value)
        self.sampling = Sampling(
            temperature=config.number("temperature", default=0.75),
            top_k=config.find("top_k", default=50)[1],
            top_p=config.number("top_p", default=0.85),
            repetition_penalty=config.number("repetition_penalty", default=5),
        )
        self.reference_seconds = _seconds(config, "max_ref_len", 30)  # of a recording, for the speaker embedding
        self.conditioning_seconds = _seconds(config, "gpt_cond_len", 30)  # of those, for the latents
        self.chunk_seconds = _seconds(config, "gpt_cond_chunk_len", 4)
        self.level_reference = config.flag("sound_norm_refs", default=False)  # scale a recording to a fixed peak


def _seconds(config: Config, name: str, default: float) -> float:
    if not MIN_REFERENCE_SECONDS < (value := config.number(name, default=default)) <= MAX_REFERENCE_SECONDS:
        raise BadCheckpoint(
            f"config.json: {name} is {value}; it must be {MIN_REFERENCE_SECONDS} to {MAX_REFERENCE_SECONDS} s"
        )
    return value
