"""What a model's config.json says about sampling, cloning and audio. Defaults are the published model's values."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from npgpt.architectures.config import Config
from npgpt.engine.request import Sampling
from npgpt.errors import NpgptError
from npgpt.speech.conditioning import SHORTEST_SECONDS

SAMPLE_RATE = 24000
STRETCHES = 1024 / 256, SAMPLE_RATE / 22050  # from codes to frames, then from the GPT's rate to the vocoder's
MAX_REFERENCE_SECONDS = 120

_FIXED = {
    "input_sample_rate": 22050,
    "output_sample_rate": SAMPLE_RATE,
    "output_hop_length": 256,
    "gpt_code_stride_len": 1024,
}


@dataclass(frozen=True)
class Settings:
    sampling: Sampling
    reference_seconds: float  # of a recording, for the speaker vector
    conditioning_seconds: float  # of those, for the latents
    chunk_seconds: float
    level_reference: bool


def read_settings(values: Mapping[str, Any]) -> Settings:
    config = Config(values)
    for name, value in _FIXED.items():
        config.require(f"model_args.{name}", value)

    def seconds(name: str, default: float) -> float:
        if not SHORTEST_SECONDS < (value := config.number(name, default=default)) <= MAX_REFERENCE_SECONDS:
            raise NpgptError(
                f"config.json: {name} is {value}; it must be {SHORTEST_SECONDS} to {MAX_REFERENCE_SECONDS} s"
            )
        return value

    sampling = Sampling(
        temperature=config.number("temperature", default=0.75),
        top_k=config.find("top_k", default=50)[1],
        top_p=config.number("top_p", default=0.85),
        repetition_penalty=config.number("repetition_penalty", default=5),
    )
    return Settings(
        sampling,
        seconds("max_ref_len", 30),
        seconds("gpt_cond_len", 30),
        seconds("gpt_cond_chunk_len", 4),
        config.flag("sound_norm_refs", default=False),
    )
