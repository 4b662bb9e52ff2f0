"""Answers /v1/completions, /v1/chat/completions and /v1/responses."""

import asyncio
import functools
import json
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace

from npgpt.engine.aio import AsyncStream
from npgpt.engine.request import Chunk, Request
from npgpt.model import Model
from npgpt.server.admission import Admission
from npgpt.server.bodies import ChatBody, CompletionBody, ConversationBody, TextBody
from npgpt.server.choices import ChatChoice, Choice, ChoicesReply, CompletionChoice
from npgpt.server.errors import ApiError
from npgpt.server.metrics import Metrics
from npgpt.server.replies import EVENTS, Reply, Wire
from npgpt.server.responses import ResponseReply, ResponsesBody

MAX_LOGPROBS = 2_000_000  # in one reply, alternatives included
_WRITE_SECONDS = 0.04  # tokens that come faster than this share a write; each is still an event of its own
_MAX_GROUP = 8


class TextService:
    def __init__(self, model: Model, name: str, admission: Admission, metrics: Metrics) -> None:
        self._model, self._name = model, name
        self._admission, self._metrics = admission, metrics

    async def complete(self, body: CompletionBody, wire: Wire) -> None:
        def prepare() -> Reply:
            tokenizer, options = self._model.tokenizer, body.options()
            choices: list[Choice] = []
            for prompt in body.prompts:
                variants = _variants(self._model.runtime.prompter.request(prompt, options), body)
                read = variants[0].prompt if body.echo and options["truncate"] else prompt
                text = read if isinstance(read, str) else tokenizer.decode(read) if tokenizer else ""
                for variant in variants:
                    choices.append(CompletionChoice(len(choices), variant, tokenizer, text, body.echo))
            return self._reply(choices, body)

        await self.answer(len(body.prompts) * body.n, prepare, body.stream, wire)

    async def chat(self, body: ChatBody, wire: Wire) -> None:
        def prepare() -> Reply:
            variants = enumerate(self._chat_requests(body))
            return self._reply([ChatChoice(index, variant, self._model.tokenizer) for index, variant in variants], body)

        await self.answer(body.n, prepare, body.stream, wire)

    async def respond(self, body: ResponsesBody, wire: Wire) -> None:
        await self.answer(1, lambda: ResponseReply(self._chat_requests(body), self._name, body), body.stream, wire)

    def _chat_requests(self, body: ConversationBody) -> list[Request]:
        prompter = self._model.runtime.prompter
        return _variants(prompter.chat_request(body.conversation(), body.options(), body.parallel_tool_calls), body)

    def _reply(self, choices: Sequence[Choice], body: TextBody) -> Reply:
        _limit_logprobs(choices, open_ended=body.options()["max_tokens"] is None)
        return ChoicesReply(choices, self._name, body)

    async def answer(self, places: int, prepare: Callable[[], Reply], streamed: bool, wire: Wire) -> None:
        """Take places in the queue, run the requests of the reply that `prepare` makes, and write that reply."""
        arrived = time.perf_counter()
        with self._admission.places(places), ExitStack() as running:
            reply = await asyncio.to_thread(prepare)  # tokenising, templates and schemas can be slow
            streams = []
            for request in reply.requests:
                streams.append(self._model.runtime.engine.astream(request))
                running.callback(streams[-1].close)
            if streamed:
                wire.media_type = EVENTS
            async with asyncio.TaskGroup() as tasks:
                for index, stream in enumerate(streams):
                    events = functools.partial(reply.events, index) if streamed else None
                    tasks.create_task(self._follow(stream, events, wire, arrived))

            generations = [stream.result() for stream in streams]

            def ending() -> bytes:
                return (reply.last_events(generations) if streamed else json.dumps(reply.whole(generations))).encode()

            quick = streamed or reply.requests[0].logprobs is None  # thousands would hold up every other stream
            await wire.write(ending() if quick else await asyncio.to_thread(ending), last=True)

    async def _follow(
        self, stream: AsyncStream, events: Callable[[Chunk], str] | None, wire: Wire, arrived: float
    ) -> None:
        chunk = await anext(stream, None)
        self._metrics.first_token.observe(time.perf_counter() - arrived)
        if events is None:
            await stream.finish()
            return
        unsent, tokens, since = "", 0, arrived
        while chunk is not None:
            unsent += events(chunk)
            tokens += 1
            if chunk.finish_reason or not stream.ready():
                if unsent:
                    await wire.write(unsent.encode())
                now = time.perf_counter()
                # A write costs far more than the token in it. At the pace so far, this many come in an interval.
                group = min(int(_WRITE_SECONDS * tokens / (now - since + 1e-9)), _MAX_GROUP) if since > arrived else 1
                unsent, tokens, since = "", 0, now
                if group > 1:
                    await stream.wait_for(group)
            chunk = await anext(stream, None)


def _variants(request: Request, body: TextBody) -> list[Request]:
    """Choice i of a prompt is what the prompt gives alone with `seed + i`."""
    if (kept := body.truncate_prompt_tokens or 0) > 0:
        request = replace(request, prompt=request.prompt[-kept:])
    if body.seed is None:
        return [request] * body.n
    seeds = ((body.seed + index) % 2**64 for index in range(body.n))
    return [replace(request, sampling=replace(request.sampling, seed=seed)) for seed in seeds]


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
