"""Answers /v1/completions, /v1/chat/completions and /v1/responses."""

import asyncio
import functools
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import chain
from typing import TypeVar

from npgpt.engine.aio import AsyncStream
from npgpt.engine.request import Chunk, Request
from npgpt.model import Model
from npgpt.server.admission import Admission
from npgpt.server.bodies import ChatBody, CompletionBody, ConversationBody, Prompt, TextBody
from npgpt.server.choices import ChatChoice, Choice, ChoicesReply, CompletionChoice, PromptText
from npgpt.server.errors import ApiError
from npgpt.server.metrics import Metrics
from npgpt.server.responses import ResponseReply, ResponsesBody
from npgpt.server.wire import EVENTS, Reply, Wire, in_thread

T = TypeVar("T")

MAX_LOGPROBS = 2_000_000  # in one reply, alternatives included
_WRITE_SECONDS = 0.04  # tokens that come faster than this share a write; each is still an event of its own
_MAX_GROUP = 8
_MAX_BACKLOG = 256  # chunks in one turn, for a client that has fallen behind


class TextService:
    def __init__(self, model: Model, name: str, admission: Admission, metrics: Metrics) -> None:
        self._model, self._name = model, name
        self._admission, self._metrics = admission, metrics

    async def complete(self, body: CompletionBody, wire: Wire) -> None:
        def choices() -> Iterator[Choice]:
            requests = self._model.runtime.prompter.requests(body.prompts, body.options(), body.longest)
            for number, (prompt, request) in enumerate(zip(body.prompts, requests, strict=True)):
                alike = variants(request, body)
                text = _prompt_text(prompt, alike[0], body)
                for index, variant in enumerate(alike, number * body.n):
                    yield CompletionChoice(index, variant, text, body.echo)

        await self._answer_choices(len(body.prompts) * body.n, choices(), body, wire)

    async def chat(self, body: ChatBody, wire: Wire) -> None:
        choices = (ChatChoice(index, variant) for index, variant in enumerate(self._chat_requests(body)))
        await self._answer_choices(body.n, choices, body, wire)

    async def respond(self, body: ResponsesBody, wire: Wire) -> None:
        reply = functools.partial(ResponseReply, model=self._name, body=body)
        await self.answer(1, self._chat_requests(body), reply, body.stream, wire)

    def _chat_requests(self, body: ConversationBody) -> Iterator[Request]:
        prompter = self._model.runtime.prompter
        yield from variants(
            prompter.chat_request(body.conversation(), body.options(), body.parallel_tool_calls, body.longest), body
        )

    async def _answer_choices(self, places: int, choices: Iterator[Choice], body: TextBody, wire: Wire) -> None:
        def reply(made: list[Choice]) -> Reply:
            _limit_logprobs(made, open_ended=body.options()["max_tokens"] is None)
            return ChoicesReply(made, self._name, body)

        await self.answer(places, choices, reply, body.stream, wire)

    async def answer(
        self, places: int, parts: Iterator[T], make_reply: Callable[[list[T]], Reply], streamed: bool, wire: Wire
    ) -> None:
        """Take places in the queue, make a reply from its parts, run its requests, and write it."""
        arrived = time.perf_counter()
        with self._admission.places(places), ExitStack() as running:
            reply = make_reply(await in_thread(parts))  # tokenising, templates and schemas can be slow
            streams = []
            for request in reply.requests:
                served = replace(request, columnar=True, cut_call_as_text=False)
                streams.append(self._model.runtime.engine.astream(served))
                running.callback(streams[-1].close)
            if streamed:
                wire.media_type, wire.error_events = EVENTS, reply.error_events
            async with asyncio.TaskGroup() as tasks:
                for index, stream in enumerate(streams):
                    events = functools.partial(reply.events, index) if streamed else None
                    tasks.create_task(self._follow(stream, events, wire, arrived))
            if streamed:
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


def _prompt_text(prompt: Prompt, request: Request, body: CompletionBody) -> PromptText:
    """The text that `echo` repeats, and that `text_offset` counts from."""
    tokenizer = request.tokenizer
    if tokenizer is None or not (body.echo or body.logprobs is not None):
        return PromptText("")
    if body.echo and body.options()["truncate"]:
        return PromptText(tokenizer.decode(request.prompt))
    if isinstance(prompt, str):
        start = tokenizer.prepended
        return PromptText(prompt, added=0 if prompt.startswith(tokenizer.decode(start)) else len(start))
    return PromptText(tokenizer.decode(prompt))


def variants(request: Request, body: TextBody) -> list[Request]:
    """Choice i of a prompt is what the prompt gives alone with `seed + i`."""
    if body.seed is None:
        return [request] * body.n
    seeds = ((body.seed + index) % 2**64 for index in range(body.n))
    return [replace(request, sampling=request.sampling.with_seed(seed)) for seed in seeds]


def _limit_logprobs(choices: Sequence[Choice], *, open_ended: bool) -> None:
    """Keep a reply within MAX_LOGPROBS: lower `max_tokens` if the client gave none, or else refuse the request."""
    for choice in choices:
        if open_ended and choice.request.logprobs is not None:
            allowed = max(1, MAX_LOGPROBS // (len(choices) * (choice.request.logprobs + 1)))
            choice.request = replace(choice.request, max_tokens=min(choice.request.max_tokens, allowed))
    requests = [choice.request for choice in choices]
    total = sum(
        (request.logprobs + 1) * (request.max_tokens + (0 if request.prompt_logprobs is None else len(request.prompt)))
        for request in requests
        if request.logprobs is not None
    )
    if total > MAX_LOGPROBS:
        message = (
            f"this asks for up to {total:,} logprobs, and the limit is {MAX_LOGPROBS:,}; split it, or ask for fewer"
        )
        raise ApiError(message, param="logprobs")
