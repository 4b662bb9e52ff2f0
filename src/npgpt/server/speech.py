"""Answers /v1/audio/speech."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

from npgpt.server.admission import Admission
from npgpt.server.bodies import SpeechBody
from npgpt.server.replies import Wire
from npgpt.speech import Audio, SpeechModel
from npgpt.speech.audio import encode, join

_MEDIA_TYPES = {"mp3": "audio/mpeg", "opus": "audio/ogg", "flac": "audio/flac", "wav": "audio/wav", "pcm": "audio/pcm"}
# OpenAI's client requires a voice, so apps name one of these. They get the default.
_OPENAI_VOICES = {
    "alloy",
    "ash",
    "ballad",
    "cedar",
    "coral",
    "echo",
    "fable",
    "marin",
    "nova",
    "onyx",
    "sage",
    "shimmer",
    "verse",
}
_MAX_CONCURRENT = 8  # requests; the others wait in the queue


class SpeechService:
    def __init__(self, model: SpeechModel, admission: Admission) -> None:
        self._model, self._admission = model, admission
        self._slots = asyncio.Semaphore(_MAX_CONCURRENT)

    async def speak(self, body: SpeechBody, wire: Wire) -> None:
        wire.media_type = _MEDIA_TYPES[body.response_format]
        with self._admission.places(1):
            async with self._slots:
                worker = ThreadPoolExecutor(1, "npgpt-speech")
                try:
                    await self._speak(body, wire, worker)
                finally:
                    worker.shutdown(wait=False)

    async def _speak(self, body: SpeechBody, wire: Wire, worker: ThreadPoolExecutor) -> None:
        run = asyncio.get_running_loop().run_in_executor
        options = body.model_dump(include={"voice", "language", "speed", "seed", "max_tokens"})
        if body.voice in _OPENAI_VOICES and body.voice not in self._model.voices:
            options["voice"] = None
        stream = await run(worker, lambda: self._model.stream(body.input, **options))
        pieces: list[Audio] = []
        try:
            while (piece := await run(worker, next, stream, None)) is not None:
                if body.response_format == "pcm":  # the one format that needs no length up front
                    await wire.write(piece.pcm())
                else:
                    pieces.append(piece)
        finally:
            worker.submit(stream.close)  # in turn: a generator can't be closed while it runs
        audio = join(pieces, self._model.sample_rate)
        await wire.write(await run(worker, encode, audio, body.response_format), last=True)
