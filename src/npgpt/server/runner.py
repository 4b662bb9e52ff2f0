"""Runs the calls of every dialect: through the queue, the table and a model's engine, to the connection."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import ExitStack, asynccontextmanager, closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any
from urllib.parse import quote

from npgpt.api.call import Call
from npgpt.api.card import Card
from npgpt.api.dialect import Body, CallBody, CardBody, EmbeddingBody, GenerationBody, QueryBody
from npgpt.api.encoding import Json
from npgpt.api.errors import ApiError
from npgpt.api.openai.bodies import SpeechBody
from npgpt.engine.aio import AsyncStream
from npgpt.engine.request import Chunk, Request
from npgpt.loading.load import Runtime
from npgpt.server import Settings
from npgpt.server.admission import Admission
from npgpt.server.logs import Record
from npgpt.server.metrics import Metrics
from npgpt.server.served import Served
from npgpt.server.table import ModelTable
from npgpt.server.wire import Wire, Work, in_thread

_AT_ONCE = 32  # of one call's texts to embed, so that other clients get their turns
_WRITE_SECONDS = 0.04  # tokens that come faster than this share a write; each is still an event of its own
_MAX_GROUP = 8
_SPEAKERS = 8  # requests for speech that run at once
_MAX_IGNORED = 32  # names of fields, in a reply's header
_MAX_BACKLOG = 256  # chunks in one turn, for a client that has fallen behind


@dataclass(frozen=True)
class _Job:
    """A request, and the model that it has chosen."""

    served: Served
    card: Card
    client: str
    record: Record
    keep_alive: float | None


class Runner:
    def __init__(self, table: ModelTable, admission: Admission, metrics: Metrics, settings: Settings) -> None:
        self._table, self._admission, self._metrics = table, admission, metrics
        self._at_once = min(_AT_ONCE, admission.max_choices)
        self._keep_alive_seconds = settings.keep_alive_seconds
        self._speech_slots = asyncio.Semaphore(_SPEAKERS)

    def prepare(self, kind: type[Body], content: bytes, client: str, record: Record) -> Work:
        """Return the work that answers a body. Any thread may call it."""
        ignored = set[str]()
        body = kind.parse(content, ignored)
        served, card = self._table.find(body.model, body.task, body.any_model)
        record.model = card.name
        body = body.for_model(card, ignored)
        record.ignored = ",".join(quote(name, errors="replace")[:60] for name in sorted(ignored)[:_MAX_IGNORED])
        job = _Job(served, card, client, record, body.idle_seconds())
        if isinstance(body, CardBody):
            return lambda wire: wire.write_json(body.reply(card))
        if isinstance(body, QueryBody):
            return partial(self._query, body, job)
        if isinstance(body, SpeechBody):
            return partial(self._speak, body, job)
        assert isinstance(body, CallBody)
        if (reply := body.load_only(card)) is not None:
            return partial(self._load_only, reply, job)
        call = replace(body.call(), client=client, timing=record.timing)
        if card.parent:
            if call.options.get("adapter") not in (None, card.name):
                raise ApiError(f"the model {card.name!r} is an adapter itself; leave out the other", param="adapter")
            call = replace(call, options={**call.options, "adapter": card.name})
        if isinstance(body, EmbeddingBody):
            return partial(self._embed, body, call.with_defaults(body.defaults() | {"pooling": served.pooling}), job)
        assert isinstance(body, GenerationBody)
        return partial(self._generate, body, call, job)

    @asynccontextmanager
    async def _admitted(self, job: _Job, choices: int = 1) -> AsyncIterator[Any]:
        """Take places in the queue, and wait for the model."""
        with self._admission.reserve(choices, job.client):
            async with self._table.use(job.served, job.client, job.keep_alive):
                job.record.timing.started = time.perf_counter()
                yield job.served.model

    @contextmanager
    def _running(self, runtime: Runtime, requests: Iterable[Request], job: _Job) -> Iterator[list[AsyncStream]]:
        """Give a call's requests to the engine, and cancel what is left of them when the block ends."""
        tagged = partial(replace, client=job.client, call=object(), columnar=True, cut_call_as_text=False)
        with ExitStack() as stack:
            streams = [stack.enter_context(closing(runtime.engine.astream(tagged(each)))) for each in requests]
            try:
                yield streams
            finally:
                for stream in streams:
                    job.record.tokens.update(stream.counts())

    async def _load_only(self, reply: Json, job: _Job, wire: Wire) -> None:
        if job.served.model or job.keep_alive != 0:
            async with self._admitted(job):
                pass
        await wire.write_json(reply)

    async def _query(self, body: QueryBody, job: _Job, wire: Wire) -> None:
        async with self._admitted(job) as model:
            await wire.write_json(await asyncio.to_thread(body.reply, model))

    async def _speak(self, body: SpeechBody, job: _Job, wire: Wire) -> None:
        from npgpt.server.speech import speak

        async with self._admitted(job) as model, self._speech_slots:
            await speak(model, body, wire)

    async def _embed(self, body: EmbeddingBody, call: Call, job: _Job, wire: Wire) -> None:
        vectors, results = [], []
        async with self._admitted(job, min(call.choices, self._at_once)) as model:
            runtime = model.runtime
            pending = await in_thread(call.embeddings(runtime.pooler))
            while pending:
                batch, pending = pending[: self._at_once], pending[self._at_once :]  # a finished text's sum is let go
                with self._running(runtime, [each.request for each in batch], job) as streams:
                    results += [await stream.finish() for stream in streams]
                vectors += [each.vector() for each in batch]
            await wire.write_json(body.reply(call, vectors, results, job.card.name))

    async def _generate(self, body: GenerationBody, call: Call, job: _Job, wire: Wire) -> None:
        async with self._admitted(job, call.choices) as model:
            runtime = model.runtime
            call = call.with_defaults({**body.defaults(), **runtime.prompter.defaults})  # the model's come first
            # Tokenising, templates and schemas can be slow, and so can decoding the prompts for an echo.
            requests = await in_thread(call.requests(runtime.prompter, runtime.engine.limits))
            reply = await asyncio.to_thread(body.reply, call, requests, job.card.name)
            with self._running(runtime, requests, job) as streams:
                if call.stream:
                    wire.media_type, wire.error_events = reply.stream_type, reply.error_events
                async with asyncio.TaskGroup() as tasks:
                    followers = []
                    for index, stream in enumerate(streams):
                        events = partial(reply.events, index) if call.stream else None
                        followers.append(tasks.create_task(self._follow(stream, events, wire, job.record)))
                    if call.stream:
                        await wire.keep_alive(followers, reply.keep_alive, self._keep_alive_seconds)
                if call.stream:
                    await wire.write_text([reply.last_events(streams)], last=True)
                else:
                    await wire.write_json(reply.whole(streams))

    async def _follow(
        self, stream: AsyncStream, events: Callable[[Chunk], Iterable[str]] | None, wire: Wire, record: Record
    ) -> None:
        chunk = await anext(stream, None)
        arrived, now = record.timing.arrived, time.perf_counter()
        record.timing.first_token = record.timing.first_token or now
        self._metrics.first_token.labels(record.model).observe(now - arrived)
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
