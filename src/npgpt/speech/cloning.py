"""From a recording to a voice. The encoders' weights are read a layer at a time, and never kept."""

import os

import numpy as np

from npgpt.backends.ops import ModelDims
from npgpt.errors import NpgptError
from npgpt.speech import conditioning, speaker
from npgpt.speech.audio import read_recording
from npgpt.speech.parts import Parts
from npgpt.speech.settings import Settings
from npgpt.speech.signal import resample
from npgpt.speech.voice import Voice


def clone_voice(path: str | os.PathLike[str], parts: Parts, dims: ModelDims, settings: Settings) -> Voice:
    rate, shortest = conditioning.RATE, conditioning.SHORTEST_SECONDS
    recording = read_recording(path, settings.reference_seconds + 0.1)  # the resampler looks ahead
    if recording.seconds < shortest:
        raise NpgptError(
            f"{path} lasts {recording.seconds:.2f} s; cloning needs {shortest} s, and does best with 6 or more"
        )
    samples = resample(recording.samples, recording.sample_rate, rate).clip(-1, 1)
    samples = samples[: round(rate * settings.reference_seconds)]
    if not samples.any():
        raise NpgptError(f"{path} is silent, so it has no voice to clone")
    if settings.level_reference:
        samples = samples / np.abs(samples).max() * 0.75
    start = samples[: round(rate * settings.conditioning_seconds)]
    return Voice(
        conditioning.voice_latents(parts, dims, start, settings.chunk_seconds),
        speaker.speaker_vector(parts / "hifigan_decoder.speaker_encoder", resample(samples, rate, speaker.RATE)),
    )
