"""Reads and writes audio files."""

import io
import os
import wave
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from npgpt.errors import InvalidRequest, import_extra
from npgpt.system.files import atomic_write, reading

LOWEST_RATE, HIGHEST_RATE = 4_000, 384_000

_COMPRESSED = {
    "flac": ("FLAC", "PCM_16"),
    "mp3": ("MP3", "MPEG_LAYER_III"),
    "ogg": ("OGG", "VORBIS"),
    "opus": ("OGG", "OPUS"),
}
AUDIO_FORMATS = ("wav", "pcm", *_COMPRESSED)
_BLOCK = 1 << 14  # frames that pass through libsndfile at once


@dataclass(frozen=True, eq=False)
class Audio:
    """A mono waveform."""

    samples: np.ndarray  # float32, mono, from -1 to 1
    sample_rate: int

    @property
    def seconds(self) -> float:
        return len(self.samples) / self.sample_rate

    def pcm(self) -> bytes:
        """Return 16-bit little-endian samples, with no header."""
        return np.rint(self.samples.clip(-1, 1) * 32767).astype("<i2").tobytes()

    def wav(self) -> bytes:
        buffer = io.BytesIO()
        with wave.open(buffer, "wb") as file:
            file.setparams((1, 2, self.sample_rate, len(self.samples), "NONE", ""))
            file.writeframes(self.pcm())
        return buffer.getvalue()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a file in the format that its name's ending stands for; WAV if it stands for none."""
        with atomic_write(Path(path)) as file:
            file.write(encode(self, format_of(path)))


def join(chunks: Iterable[Audio], sample_rate: int) -> Audio:
    return Audio(np.concatenate([np.empty(0, np.float32), *(chunk.samples for chunk in chunks)]), sample_rate)


def format_of(path: str | os.PathLike[str]) -> str:
    ending = Path(path).suffix.lower().removeprefix(".")
    return ending if ending in AUDIO_FORMATS else "wav"


def encode(audio: Audio, format: str) -> bytes:
    if format not in AUDIO_FORMATS:
        raise InvalidRequest(f"unknown audio format {format!r:.40}; choose one of {', '.join(AUDIO_FORMATS)}")
    if format not in _COMPRESSED:
        return audio.wav() if format == "wav" else audio.pcm()
    soundfile, buffer = import_extra("soundfile", "speech"), io.BytesIO()
    container, codec = _COMPRESSED[format]
    try:
        with soundfile.SoundFile(buffer, "w", audio.sample_rate, 1, codec, format=container) as file:
            for start in range(0, len(audio.samples), _BLOCK):  # its Vorbis encoder puts a whole write on the stack
                file.write(audio.samples[start : start + _BLOCK])
    except (soundfile.SoundFileError, ValueError) as error:
        raise InvalidRequest(f"this build of libsndfile can't write {format} ({error}); use wav") from error
    return buffer.getvalue()


def read_recording(path: str | os.PathLike[str], seconds: float) -> Audio:
    """Read the first `seconds` of a file, with its channels averaged."""
    soundfile = import_extra("soundfile", "speech")
    try:
        with reading(Path(path)) as raw, soundfile.SoundFile(raw.fileno(), closefd=False) as file:
            rate, blocks = file.samplerate, [np.empty(0, np.float32)]
            if not LOWEST_RATE <= rate <= HIGHEST_RATE:
                raise InvalidRequest(f"{path} has {rate:,} samples a second; use {LOWEST_RATE:,} to {HIGHEST_RATE:,}")
            for _ in range(0, round(seconds * rate), _BLOCK):
                blocks.append(file.read(_BLOCK, "float32", always_2d=True).mean(1))
    except soundfile.SoundFileError as error:
        cause = getattr(error, "error_string", error)
        raise InvalidRequest(
            f"{path} is not a recording that npgpt can read ({cause}); use WAV, FLAC, Ogg or MP3"
        ) from error
    samples = np.concatenate(blocks)[: round(seconds * rate)]
    if not np.isfinite(samples).all():
        raise InvalidRequest(f"{path} holds samples that are NaN or infinite")
    return Audio(samples, rate)
