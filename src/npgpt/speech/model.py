"""A loaded speech model."""

import logging
import os
from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self, TypedDict, Unpack

import numpy as np

from npgpt.architectures.xtts import XTTS
from npgpt.checkpoints.source import Source
from npgpt.engine.engine import Engine
from npgpt.engine.request import Request
from npgpt.errors import BadCheckpoint, InvalidRequest, Unavailable
from npgpt.speech.audio import Audio, join
from npgpt.speech.cloning import clone_voice
from npgpt.speech.config import SAMPLE_RATE, SpeechConfig
from npgpt.speech.languages import LANGUAGES, find_language
from npgpt.speech.tokenizer import SpeechTokenizer, find_tokenizer
from npgpt.speech.vocoder import Convolver, Vocoder, VocoderStream
from npgpt.speech.voice import Presets, Voice
from npgpt.speech.weights import ModuleWeights
from npgpt.system.checks import check_float, check_int, short_repr
from npgpt.tasks.prompts import check_keywords

logger = logging.getLogger(__name__)

_CODES_AT_ONCE = 8  # 0.37 s of audio: the vocoder's signals then stay in the processor's cache
_PAUSE = 10_000  # samples between the pieces of a long text
_PREFIX_ID = 1  # the reference's repetition penalty takes each row of the prefix for this code


class SpeechOptions(TypedDict, total=False):
    """The sampling keywords of speech. None stands for the value in the model's config.json."""

    temperature: float | None
    top_k: int | None
    top_p: float | None
    repetition_penalty: float | None
    seed: int | None
    max_tokens: int | None  # audio codes for each piece of the text


class AudioCodes(NamedTuple):
    """What the GPT generated."""

    codes: list[int]  # the stop code last, if it came
    latents: np.ndarray  # float32 [codes, width]: the state that each code was sampled from


class Components:
    """All that speech needs besides the GPT: the tokenizer, the text embeddings, the presets and the vocoder."""

    def __init__(self, weights: ModuleWeights, sources: Sequence[Source], architecture: XTTS) -> None:
        """Load them, and take each small file from the first of `sources` that has it."""
        width = architecture.dims.width
        self.weights = weights
        self._token_embeddings = weights.read("text_embedding.weight", None, width)
        self._position_embeddings = weights.read("text_pos_embedding.emb.weight", architecture.max_text + 2, width)
        self.tokenizer = SpeechTokenizer(find_tokenizer(sources), architecture.max_text)
        self.presets = Presets(sources, width)
        self.vocoder = Vocoder(weights / "hifigan_decoder.waveform_decoder", width)

    def add_special_tokens(self, ids: list[int]) -> list[int]:
        """Put a piece's ids between the start and stop tokens, and check that all have an embedding."""
        ids = [self.tokenizer.start, *ids, self.tokenizer.stop]
        if max(ids) >= len(self._token_embeddings):
            raise BadCheckpoint(
                f"the vocabulary gives id {max(ids)}, but the model embeds only {len(self._token_embeddings)} tokens"
            )
        return ids

    def prefix(self, voice: Voice, ids: list[int]) -> np.ndarray:
        """Return the rows that the GPT reads before its first code: the voice's latents, then the embedded text."""
        return np.concatenate([voice.latents, self._token_embeddings[ids] + self._position_embeddings[: len(ids)]])


@dataclass(eq=False, repr=False)
class SpeechModel:
    """Turns text into speech. Made by `load_speech`, and safe from many threads."""

    sample_rate = SAMPLE_RATE
    languages = tuple(LANGUAGES)

    _name: str
    _architecture: XTTS
    _config: SpeechConfig
    _engine: Engine
    _convolver: Convolver
    _loaded_components: Components | None
    _closed: bool = False

    @property
    def voices(self) -> tuple[str, ...]:
        """The names of the presets."""
        return self._components.presets.names

    def clone(self, recording: str | os.PathLike[str]) -> Voice:
        """Clone the voice heard in an audio file."""
        return clone_voice(recording, self._components.weights, self._architecture.dims, self._config)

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
        """Yield what `speak` gives, as it is made. The call checks the arguments; closing the stream cancels it."""
        components = self._components
        template = self._request(options)
        pieces = [
            components.add_special_tokens(ids) for ids in components.tokenizer.encode(text, find_language(language))
        ]
        voice = self.resolve_voice(voice)
        longest = replace(template, prefix=components.prefix(voice, max(pieces, key=len)))
        if self._engine.limits.check(longest).max_tokens < template.max_tokens:
            raise InvalidRequest(
                "the KV cache can't hold a whole piece of speech; raise kv_memory, or lower max_tokens"
            )
        return self._synthesise(pieces, voice, check_float("speed", speed, 0.25, 4), template)

    def codes(self, prefix: np.ndarray, **options: Unpack[SpeechOptions]) -> AudioCodes:
        """Run the GPT alone, after float32 [rows, width] of voice latents and embedded text."""
        if prefix is None:
            raise InvalidRequest("codes needs a prefix: a float32 array of shape [rows, width]")
        with self._engine.stream(replace(self._request(options), prefix=prefix)) as stream:
            chunks = list(stream)
        latents = [chunk.hidden for chunk in chunks if chunk.hidden is not None]
        return AudioCodes(stream.result().tokens, np.reshape(latents, (-1, self._architecture.dims.width)))

    def close(self) -> None:
        """Release the threads and the memory. Calls that are under way end with an error."""
        self._closed = True
        self._loaded_components = None
        self._engine.close()
        self._convolver.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def _components(self) -> Components:
        if components := self._loaded_components:
            return components
        if self._closed:
            raise Unavailable("this speech model is closed")
        raise BadCheckpoint(
            f"{self._name} holds only the GPT of XTTS, with no text embeddings or vocoder: "
            "name a whole XTTS-v2 folder to take them from, with --base (base= in Python)"
        )

    def resolve_voice(self, voice: object) -> Voice:
        """Look up a preset (by default the first), or check that a cloned voice suits this model."""
        width = self._architecture.dims.width
        if voice is None or isinstance(voice, str):
            return self._components.presets.get(voice)
        if not isinstance(voice, Voice):
            raise InvalidRequest(
                f"voice must be a preset's name or a Voice (see clone and Voice.load), not {short_repr(voice)}"
            )
        if voice.latents.shape[1] != width:
            raise InvalidRequest(
                f"this voice is for a model of width {voice.latents.shape[1]}, not {width}; clone it again"
            )
        return voice

    def _request(self, options: SpeechOptions) -> Request:
        """Check the options, and build a request that lacks only its prefix."""
        check_keywords(options, SpeechOptions)
        given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
        gpt = self._architecture
        max_tokens = min(check_int("max_tokens", given.pop("max_tokens", gpt.max_codes), 1), gpt.max_codes)
        sampling = replace(self._config.sampling, **given)
        return Request([gpt.start], max_tokens, sampling, stop_ids={gpt.stop}, seen=[_PREFIX_ID], keep_hidden=True)

    def _vocode(self, vocoder: VocoderStream, latents: list[np.ndarray | None], last: bool) -> np.ndarray:
        try:
            return vocoder(np.array(latents), last)
        finally:
            if self._closed:  # it was closed meanwhile, and the next convolution restarted the threads
                self._convolver.close()

    def _synthesise(
        self, pieces: list[list[int]], voice: Voice, speed: float, template: Request
    ) -> Generator[Audio, None, None]:
        for number, ids in enumerate(pieces, 1):
            if number > 1:
                yield Audio(np.zeros(round(_PAUSE / speed), np.float32), SAMPLE_RATE)
            vocoder = VocoderStream(self._components.vocoder, self._convolver, voice.speaker, speed)
            latents = []
            with self._engine.stream(replace(template, prefix=self._components.prefix(voice, ids))) as stream:
                for chunk in stream:
                    latents.append(chunk.hidden)
                    if len(latents) == _CODES_AT_ONCE or chunk.finish_reason:
                        samples = self._vocode(vocoder, latents, last=chunk.finish_reason is not None)
                        latents = []
                        if len(samples):
                            yield Audio(samples, SAMPLE_RATE)
            if chunk.finish_reason == "length" and template.max_tokens == self._architecture.max_codes:
                logger.warning(
                    "piece %d of %d reached the model's length limit, and may be cut short", number, len(pieces)
                )
