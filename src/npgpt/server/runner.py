"""Runs the calls of every dialect on a text model: through the queue and the engine, to the connection."""

import asyncio
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain

from npgpt.api.call import Call
from npgpt.api.dialect import EmbeddingBody, GenerationBody, QueryBody
from npgpt.engine.aio import AsyncStream
from npgpt.engine.request import Chunk, Request
from npgpt.model import Model
from npgpt.server import Settings
from npgpt.server.admission import Admission
from npgpt.server.metrics import Metrics
from npgpt.server.wire import Wire, Work, in_thread

_AT_ONCE = 32  # of one call's texts to embed, so that other clients get their turns
_WRITE_SECONDS = 0.04  # tokens that come faster than this share a write; each is still an event of its own
_MAX_GROUP = 8
_MAX_BACKLOG = 256  # chunks in one turn, for a client that has fallen behind


class Runner:
    def __init__(self, model: Model, name: str, admission: Admission, metrics: Metrics, settings: Settings) -> None:
        self._model, self._name = model, name
        self._admission, self._metrics = admission, metrics
        self._pooling = settings.pooling
        self._at_once = min(_AT_ONCE, admission.max_choices)
        self._keep_alive_seconds = settings.keep_alive_seconds

    def prepare(self, body: GenerationBody | EmbeddingBody | QueryBody, client: str) -> Work:
        """Return the work that answers a body. The model's defaults come before the dialect's."""
        if isinstance(body, QueryBody):
            return partial(self._query, body)
        call = replace(body.call(), client=client)
        if isinstance(body, EmbeddingBody):
            return partial(self._embed, body, call.with_defaults(body.defaults() | {"pooling": self._pooling}))
        defaults = {**body.defaults(), **self._model.runtime.prompter.defaults}
        return partial(self._generate, body, call.with_defaults(defaults))

    @contextmanager
    def _running(self, requests: Iterable[Request], client: str) -> Iterator[list[AsyncStream]]:
        """Give a call's requests to the engine, and cancel what is left of them when the block ends."""
        tagged = partial(replace, client=client, call=object(), columnar=True, cut_call_as_text=False)
        with ExitStack() as stack:
            yield [stack.enter_context(closing(self._model.runtime.engine.astream(tagged(each)))) for each in requests]

    async def _query(self, body: QueryBody, wire: Wire) -> None:
        await wire.write_json(await asyncio.to_thread(body.reply, self._model))

    async def _embed(self, body: EmbeddingBody, call: Call, wire: Wire) -> None:
        runtime = self._model.runtime
        vectors, results = [], []
        with self._admission.reserve(min(call.choices, self._at_once), call.client):
            jobs = await in_thread(call.embeddings(runtime.pooler, runtime.engine.limits))
            while jobs:
                batch, jobs = jobs[: self._at_once], jobs[self._at_once :]  # a finished job's float64 sum is let go
                with self._running([job.request for job in batch], call.client) as streams:
                    results += [await stream.finish() for stream in streams]
                vectors += [job.vector() for job in batch]
            await wire.write_json(body.reply(vectors, results, self._name))

    async def _generate(self, body: GenerationBody, call: Call, wire: Wire) -> None:
        runtime, arrived = self._model.runtime, time.perf_counter()
        with self._admission.reserve(call.choices, call.client):
            # Tokenising, templates and schemas can be slow, and so can decoding the prompts for an echo.
            requests = await in_thread(call.requests(runtime.prompter, runtime.engine.limits))
            reply = await asyncio.to_thread(body.reply, call, requests, self._name)
            with self._running(requests, call.client) as streams:
                if call.stream:
                    wire.media_type, wire.error_events = reply.stream_type, reply.error_events
                async with asyncio.TaskGroup() as tasks:
                    followers = []
                    for index, stream in enumerate(streams):
                        events = partial(reply.events, index) if call.stream else None
                        followers.append(tasks.create_task(self._follow(stream, events, wire, arrived)))
                    if call.stream:
                        await wire.keep_alive(followers, reply.keep_alive, self._keep_alive_seconds)
                if call.stream:
                    await wire.write_text([reply.last_events(streams)], last=True)
                else:
                    await wire.write_json(reply.whole(streams))

    async def _follow(
        self, stream: AsyncStream, events: Callable[[Chunk], Iterable[str]] | None, wire: Wire, arrived: float
    ) -> None:
        chunk = await anext(stream, None)
        self._metrics.first_token.observe(time.perf_counter() - arrived)
        if events is None:
            await stream.finish()
            return
        unsent, since = list[Chunk](), arrived
        while chunk is not None:
            unsent.append(chunk)
            if chunk.finish_reason or not stream.ready() or len(unsent) == _MAX_BACKLOG:
                await wire.write_text(chain.from_iterable(map(events, unsent)))
                now = time.perf_counter()
                # A write costs far more than the token in it. At the pace so far, this many come in an interval.
                group = min(int(_WRITE_SECONDS * len(unsent) / (now - since + 1e-9)), _MAX_GROUP)
                if stream.ready():
                    await asyncio.sleep(0)  # nothing else here need wait, and other requests must get their turns
                elif group > 1 and since > arrived:
                    await stream.wait_for(group)
                unsent, since = [], now
            chunk = await anext(stream, None)
