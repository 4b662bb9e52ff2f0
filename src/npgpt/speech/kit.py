"""All that speech needs besides the GPT: the text's side, the voices and the vocoder."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from npgpt.architectures.xtts import XTTS, short_name
from npgpt.checkpoints.layout import SPEAKERS
from npgpt.checkpoints.source import Source
from npgpt.errors import NpgptError
from npgpt.speech.parts import Parts
from npgpt.speech.text import Reader
from npgpt.speech.vocoder import Vocoder
from npgpt.speech.voice import Presets, Voice
from npgpt.system.files import decode_text
from npgpt.text.tokenizer import Tokenizer


def find_parts(source: Source, progress: bool) -> Parts | None:
    """None if the source holds only the GPT."""
    parts = Parts({short_name(name): tensor for name, tensor in source.tensors(progress).items()})
    return parts if "text_embedding.weight" in parts else None


class Kit:
    def __init__(self, parts: Parts, sources: Sequence[Source], architecture: XTTS) -> None:
        """Each small file is taken from the first of `sources` that has it."""
        width = architecture.dims.width
        self.parts = parts
        self._tokens = parts.read("text_embedding.weight", None, width)
        self._positions = parts.read("text_pos_embedding.emb.weight", architecture.max_text + 2, width)
        self.reader = Reader(_find_tokenizer(sources), architecture.max_text)
        self.presets = Presets(next(filter(Path.is_file, (each.folder / SPEAKERS for each in sources)), None), width)
        self.vocoder = Vocoder(parts / "hifigan_decoder.waveform_decoder", width)

    def enclose(self, ids: list[int]) -> list[int]:
        ids = [self.reader.start, *ids, self.reader.stop]
        if max(ids) >= len(self._tokens):
            raise NpgptError(
                f"the vocabulary gives id {max(ids)}, but the model embeds only {len(self._tokens)} tokens"
            )
        return ids

    def prefix(self, voice: Voice, enclosed: list[int]) -> np.ndarray:
        """What the GPT reads before its first code."""
        return np.concatenate([voice.latents, self._tokens[enclosed] + self._positions[: len(enclosed)]])


def _find_tokenizer(sources: Sequence[Source]) -> Tokenizer:
    for source in sources:
        files = source.small_files()
        for name in "vocab.json", "tokenizer.json":
            if name in files:
                return Tokenizer(decode_text(files[name], name), origin=str(source.folder / name))
    raise NpgptError(f"{sources[-1].name} has no vocab.json: speech needs the one that was published with the model")
