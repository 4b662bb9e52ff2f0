"""A loaded speech model."""

import logging
import os
from collections.abc import Generator
from dataclasses import replace
from typing import Any, NamedTuple, Self, TypedDict, Unpack

import numpy as np

from npgpt.architectures.xtts import XTTS
from npgpt.engine.engine import Engine
from npgpt.engine.request import Request
from npgpt.errors import NpgptError
from npgpt.speech.audio import Audio, join
from npgpt.speech.cloning import clone_voice
from npgpt.speech.kit import Kit
from npgpt.speech.languages import LANGUAGES, find_language
from npgpt.speech.settings import SAMPLE_RATE, Settings
from npgpt.speech.streams import Convolver
from npgpt.speech.vocoder import Utterance
from npgpt.speech.voice import Voice
from npgpt.system.checks import check_float, check_int, short_repr

_log = logging.getLogger(__name__)

_CODES_AT_ONCE = 8  # 0.37 s of audio: the vocoder's signals then stay in the processor's cache
_PAUSE = 10_000  # samples between the pieces of a long text
_PREFIX_ID = 1  # the reference's repetition penalty takes each row of the prefix for this code


class SpeechOptions(TypedDict, total=False):
    """None stands for the value in the model's config.json."""

    temperature: float | None
    top_k: int | None
    top_p: float | None
    repetition_penalty: float | None
    seed: int | None
    max_tokens: int | None  # audio codes for each piece of the text


class Codes(NamedTuple):
    codes: list[int]  # the stop code last, if it came
    latents: np.ndarray  # float32 [codes, width]: the state that each code was sampled from


class SpeechModel:
    """Made by `load_speech`. Safe from many threads."""

    sample_rate = SAMPLE_RATE
    languages = tuple(LANGUAGES)

    def __init__(
        self, name: str, architecture: XTTS, settings: Settings, engine: Engine, convolver: Convolver, kit: Kit | None
    ) -> None:
        self._name, self._architecture, self._settings = name, architecture, settings
        self._engine, self._convolver, self._loaded_kit = engine, convolver, kit
        self._closed = False

    @property
    def voices(self) -> tuple[str, ...]:
        """The names of the presets."""
        return self._kit.presets.names

    def clone(self, recording: str | os.PathLike[str]) -> Voice:
        """The voice heard in an audio file."""
        return clone_voice(recording, self._kit.parts, self._architecture.dims, self._settings)

    def speak(
        self,
        text: str,
        *,
        voice: str | Voice | None = None,
        language: str = "en",
        speed: float = 1.0,
        **options: Unpack[SpeechOptions],
    ) -> Audio:
        """Say `text` in a preset's voice (by default the first's) or in a cloned one."""
        return join(self.stream(text, voice=voice, language=language, speed=speed, **options), SAMPLE_RATE)

    def stream(
        self,
        text: str,
        *,
        voice: str | Voice | None = None,
        language: str = "en",
        speed: float = 1.0,
        **options: Unpack[SpeechOptions],
    ) -> Generator[Audio, None, None]:
        """What `speak` gives, as it is made. The call itself checks the arguments; closing the stream cancels it."""
        kit, template = self._kit, self._request(options)
        pieces = [kit.enclose(ids) for ids in kit.reader.read(text, find_language(language))]
        voice = self._voice(voice)
        longest = replace(template, prefix=kit.prefix(voice, max(pieces, key=len)))
        if self._engine.check(longest).max_tokens < template.max_tokens:
            raise NpgptError("the KV cache can't hold a whole piece of speech; raise kv_memory, or lower max_tokens")
        return self._say(pieces, voice, check_float("speed", speed, 0.25, 4), template)

    def codes(self, prefix: np.ndarray, **options: Unpack[SpeechOptions]) -> Codes:
        """Run the GPT alone, after float32 [rows, width] of voice latents and embedded text."""
        if prefix is None:
            raise NpgptError("codes needs a prefix: a float32 array of shape [rows, width]")
        with self._engine.stream(replace(self._request(options), prefix=prefix)) as stream:
            chunks = list(stream)
        latents = [chunk.hidden for chunk in chunks if chunk.hidden is not None]
        return Codes(stream.result().tokens, np.reshape(latents, (-1, self._architecture.dims.width)))

    def close(self) -> None:
        """Release the threads and the memory. Calls that are under way end with an error."""
        self._closed, self._loaded_kit = True, None
        self._engine.close()
        self._convolver.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def _kit(self) -> Kit:
        if kit := self._loaded_kit:
            return kit
        if self._closed:
            raise NpgptError("this speech model is closed")
        raise NpgptError(
            f"{self._name} holds only the GPT of XTTS, with no text embeddings or vocoder: "
            "name a whole XTTS-v2 folder to take them from, with --base (base= in Python)"
        )

    def _voice(self, voice: object) -> Voice:
        width = self._architecture.dims.width
        if voice is None or isinstance(voice, str):
            return self._kit.presets.get(voice)
        if not isinstance(voice, Voice):
            raise NpgptError(
                f"voice must be a preset's name or a Voice (see clone and Voice.load), not {short_repr(voice)}"
            )
        if voice.latents.shape[1] != width:
            raise NpgptError(
                f"this voice is for a model of width {voice.latents.shape[1]}, not {width}; clone it again"
            )
        return voice

    def _request(self, options: SpeechOptions) -> Request:
        """All but the prefix."""
        if unknown := options.keys() - SpeechOptions.__annotations__:
            raise NpgptError(
                f"unknown keyword {min(unknown)!r}; sampling takes {', '.join(SpeechOptions.__annotations__)}"
            )
        given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
        gpt = self._architecture
        most = min(check_int("max_tokens", given.pop("max_tokens", gpt.max_codes), 1), gpt.max_codes)
        sampling = replace(self._settings.sampling, **given)
        return Request([gpt.start], most, sampling, stop_ids={gpt.stop}, seen=[_PREFIX_ID], keep_hidden=True)

    def _vocode(self, utterance: Utterance, latents: list[np.ndarray | None], last: bool) -> np.ndarray:
        try:
            return utterance(np.array(latents), last)
        finally:
            if self._closed:  # meanwhile, and the next convolution started the threads again
                self._convolver.close()

    def _say(
        self, pieces: list[list[int]], voice: Voice, speed: float, template: Request
    ) -> Generator[Audio, None, None]:
        for number, ids in enumerate(pieces, 1):
            if number > 1:
                yield Audio(np.zeros(round(_PAUSE / speed), np.float32), SAMPLE_RATE)
            utterance, latents = Utterance(self._kit.vocoder, self._convolver, voice.speaker, speed), []
            with self._engine.stream(replace(template, prefix=self._kit.prefix(voice, ids))) as stream:
                for chunk in stream:
                    latents.append(chunk.hidden)
                    if len(latents) == _CODES_AT_ONCE or chunk.finish_reason:
                        samples, latents = self._vocode(utterance, latents, chunk.finish_reason is not None), []
                        if len(samples):
                            yield Audio(samples, SAMPLE_RATE)
            if chunk.finish_reason == "length" and template.max_tokens == self._architecture.max_codes:
                _log.warning(
                    "piece %d of %d reached the model's length limit, and may be cut short", number, len(pieces)
                )
