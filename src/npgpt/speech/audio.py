"""Reads and writes audio files."""

import io
import os
import wave
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np

from npgpt.errors import InvalidRequest, import_extra
from npgpt.system.checks import check_choice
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
        return encode(self, "wav")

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
    write_audio(buffer := io.BytesIO(), [audio], audio.sample_rate, format)
    return buffer.getvalue()


def write_audio(file: IO[bytes], chunks: Iterable[Audio], sample_rate: int, format: str) -> None:
    """Encode each chunk as it comes, to a file that can seek."""
    check_choice("the audio format", format, AUDIO_FORMATS)
    if format == "pcm":
        file.writelines(chunk.pcm() for chunk in chunks)
    elif format == "wav":
        with wave.open(file, "wb") as wav:
            wav.setparams((1, 2, sample_rate, 0, "NONE", ""))
            for chunk in chunks:
                wav.writeframes(chunk.pcm())
    else:
        soundfile, (container, codec) = import_extra("soundfile", "speech"), _COMPRESSED[format]
        try:
            compressed = soundfile.SoundFile(file, "w", sample_rate, 1, codec, format=container)
        except (soundfile.SoundFileError, ValueError) as error:
            raise InvalidRequest(f"this build of libsndfile can't write {format} ({error}); use wav") from error
        with compressed:
            for chunk in chunks:
                for start in range(0, len(chunk.samples), _BLOCK):  # its Vorbis encoder puts a whole write on the stack
                    compressed.write(chunk.samples[start : start + _BLOCK])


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
