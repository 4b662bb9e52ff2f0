"""A voice, its file, and the presets that come with a model."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

from npgpt.architectures.xtts import VOICE_LATENTS
from npgpt.checkpoints.readers.torch import read_pickle
from npgpt.checkpoints.source import Source
from npgpt.checkpoints.store import SPEAKERS
from npgpt.checkpoints.tensor import LazyTensor
from npgpt.errors import BadCheckpoint, InvalidRequest
from npgpt.speech.weights import read_floats
from npgpt.system.files import atomic_write, read_bytes, reading

SPEAKER_SIZE = 512
MAX_VOICE_BYTES = 4 << 20

_VERSION = 1
_LARGEST = np.finfo(np.float32).max


@dataclass(frozen=True, eq=False)
class Voice:
    """How someone speaks and sounds. It suits the model that made it."""

    latents: np.ndarray  # float32 [32, width]
    speaker: np.ndarray  # float32 [512]

    def __post_init__(self) -> None:
        for name, rank, rows in ("latents", 2, VOICE_LATENTS), ("speaker", 1, SPEAKER_SIZE):
            values = getattr(self, name)
            if not isinstance(values, np.ndarray) or values.dtype.kind != "f" or not (abs(values) <= _LARGEST).all():
                raise InvalidRequest(f"a voice's {name} must be an array of floats that are finite in float32")
            if values.ndim != rank or len(values) != rows:
                raise InvalidRequest(
                    f"a voice has latents [32, width] and a speaker [512], not {name} {list(values.shape)}"
                )
            object.__setattr__(self, name, np.array(values, np.float32, order="C"))

    def save(self, path: str | os.PathLike[str]) -> None:
        tensors = {"latents": self.latents, "speaker": self.speaker, "npgpt_voice": np.array([_VERSION], np.int32)}
        with atomic_write(Path(path)) as file:
            file.write(safetensors.numpy.save(tensors))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Voice":
        try:
            tensors = safetensors.numpy.load(read_bytes(Path(path), MAX_VOICE_BYTES))
            version, latents, speaker = (tensors[name] for name in ("npgpt_voice", "latents", "speaker"))
        except (safetensors.SafetensorError, KeyError, ValueError, TypeError) as error:
            raise InvalidRequest(f"{path} is not a voice saved by npgpt ({error!s:.100})") from error
        if version.tolist() != [_VERSION]:
            raise InvalidRequest(
                f"{path} is a voice of another version than {_VERSION}: upgrade npgpt, or clone it again"
            )
        return cls(latents, speaker)


def is_voice_file(path: str | os.PathLike[str]) -> bool:
    with reading(Path(path)) as file:
        return b'"npgpt_voice"' in file.read(1024)


class Presets:
    """The voices in the first speakers_xtts.pth of some sources, each read when asked for."""

    def __init__(self, sources: Sequence[Source], width: int | None) -> None:
        path = next(filter(Path.is_file, (each.folder / SPEAKERS for each in sources)), None)
        self._stored, self._width = read_pickle(path) if path else {}, width
        if not isinstance(self._stored, dict) or not all(isinstance(name, str) for name in self._stored):
            raise BadCheckpoint(f"{path} is not a table of voices by name")
        self.names: tuple[str, ...] = tuple(self._stored)

    def get(self, name: str | None) -> Voice:
        """Read a preset by its name; by default, the first."""
        if not self.names:
            raise InvalidRequest("this model has no preset voices (speakers_xtts.pth): clone one from a recording")
        if name is None:
            name = self.names[0]
        if name not in self._stored:
            raise InvalidRequest(
                f"unknown voice {name!r:.80}; the presets are {', '.join(map(repr, self.names)):.2000}"
            )
        latents = self._read(name, "gpt_cond_latent", (1, VOICE_LATENTS, self._width))
        return Voice(latents[0], self._read(name, "speaker_embedding", (1, SPEAKER_SIZE, 1)).ravel())

    def _read(self, name: str, key: str, shape: tuple[int | None, ...]) -> np.ndarray:
        entry = self._stored[name]
        if not isinstance(entry, dict) or not isinstance(entry.get(key), LazyTensor):
            raise BadCheckpoint(f"speakers_xtts.pth: the voice {name!r:.80} has no {key}")
        return read_floats(entry[key], f"{key} of {name!r:.80}", shape)
