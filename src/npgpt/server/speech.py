"""Answers /v1/audio/speech."""

import asyncio
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from tempfile import SpooledTemporaryFile

from npgpt.api.openai.bodies import SpeechBody
from npgpt.server.admission import Admission
from npgpt.server.wire import Wire, cancellable
from npgpt.speech import Audio, SpeechModel
from npgpt.speech.audio import write_audio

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
_BYTES_IN_MEMORY = 128 << 20  # of a reply: 46 minutes of WAV


class SpeechService:
    def __init__(self, model: SpeechModel, admission: Admission) -> None:
        self._model, self._admission = model, admission
        self._slots = asyncio.Semaphore(_MAX_CONCURRENT)

    async def speak(self, body: SpeechBody, client: str, wire: Wire) -> None:
        wire.media_type = _MEDIA_TYPES[body.response_format]
        with self._admission.reserve(1, client):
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
        try:
            if body.response_format == "pcm":  # the one format that needs no length up front
                while (piece := await run(worker, next, stream, None)) is not None:
                    await wire.write(piece.pcm())
                await wire.write(b"", last=True)
            else:
                await self._write_whole(stream, body.response_format, wire, worker)
        finally:
            worker.submit(stream.close)  # in turn: a generator can't be closed while it runs

    async def _write_whole(self, stream: Iterator[Audio], format: str, wire: Wire, worker: ThreadPoolExecutor) -> None:
        """Numbers that are spelt out, and spoken slowly, can make hours of audio. So a long file goes to disk."""
        file = SpooledTemporaryFile(_BYTES_IN_MEMORY)  # noqa: SIM115 (the worker may outlast this call)
        try:
            with cancellable(stream) as chunks:
                await asyncio.wrap_future(worker.submit(write_audio, file, chunks, self._model.sample_rate, format))
            await wire.write_file(file)
        finally:
            worker.submit(file.close)
