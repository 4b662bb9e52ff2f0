"""Answers /v1/audio/speech."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from tempfile import SpooledTemporaryFile

from npgpt.api.openai.bodies import SpeechBody
from npgpt.server.wire import Wire, cancellable
from npgpt.speech import SpeechModel
from npgpt.speech.audio import write_audio

_MEDIA_TYPES = {"mp3": "audio/mpeg", "opus": "audio/ogg", "flac": "audio/flac", "wav": "audio/wav", "pcm": "audio/pcm"}
# OpenAI's client requires a voice, so apps name one of these. They get the default.
_OPENAI_VOICES = (
    *("alloy", "ash", "ballad", "cedar", "coral", "echo", "fable"),
    *("marin", "nova", "onyx", "sage", "shimmer", "verse"),
)
_BYTES_IN_MEMORY = 128 << 20  # of a reply: 46 minutes of WAV


async def speak(model: SpeechModel, body: SpeechBody, wire: Wire) -> None:
    wire.media_type = _MEDIA_TYPES[body.response_format]
    options = body.model_dump(include={"voice", "language", "speed", "seed", "max_tokens"})
    if body.voice in _OPENAI_VOICES and body.voice not in model.voices:
        options["voice"] = None
    run, worker = asyncio.get_running_loop().run_in_executor, ThreadPoolExecutor(1, "npgpt-speech")
    with ExitStack() as stack:  # the worker closes things in turn: a generator can't be closed while it runs
        stack.callback(worker.shutdown, wait=False)
        stream = await run(worker, lambda: model.stream(body.input, **options))
        stack.callback(worker.submit, stream.close)
        if body.response_format == "pcm":  # the one format that needs no length up front
            while (piece := await run(worker, next, stream, None)) is not None:
                await wire.write(piece.pcm())
            await wire.write(b"", last=True)
            return
        # Numbers that are spelt out, and spoken slowly, can make hours of audio. So a long file goes to disk.
        file = SpooledTemporaryFile(_BYTES_IN_MEMORY)  # noqa: SIM115 (the worker may outlast this call)
        stack.callback(worker.submit, file.close)
        with cancellable(stream) as chunks:
            await run(worker, write_audio, file, chunks, model.sample_rate, body.response_format)
        await wire.write_file(file)
