"""Answers /v1/completions and /v1/chat/completions."""

import asyncio
import json
import time
import uuid
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace

from npgpt.engine.aio import AsyncStream
from npgpt.engine.request import Generation, Request
from npgpt.model import Model
from npgpt.server.admission import Admission
from npgpt.server.bodies import ChatBody, CompletionBody, TextBody
from npgpt.server.choices import ChatChoice, Choice, CompletionChoice, Json
from npgpt.server.errors import ApiError
from npgpt.server.metrics import Metrics
from npgpt.server.replies import EVENTS, Wire

MAX_LOGPROBS = 2_000_000  # in one reply, alternatives included
_WRITE_SECONDS = 0.04  # tokens that come faster than this share a write; each is still an event of its own
_MAX_GROUP = 8


class TextService:
    def __init__(self, model: Model, name: str, admission: Admission, metrics: Metrics) -> None:
        self._model, self._name = model, name
        self._admission, self._metrics = admission, metrics

    async def complete(self, body: CompletionBody, wire: Wire) -> None:
        def prepare() -> list[Choice]:
            tokenizer, options = self._model.tokenizer, body.options()
            choices: list[Choice] = []
            for prompt in body.prompts:
                request = self._model.runtime.prompter.request(prompt, options)
                text = prompt if isinstance(prompt, str) else tokenizer.decode(prompt) if tokenizer else ""
                for variant in _variants(request, body):
                    choices.append(CompletionChoice(len(choices), variant, tokenizer, text, body.echo))
            return choices

        await self._answer(body, len(body.prompts), prepare, wire)

    async def chat(self, body: ChatBody, wire: Wire) -> None:
        def prepare() -> list[Choice]:
            messages = [message.for_template() for message in body.messages]
            request = self._model.runtime.prompter.chat_request(messages, body.options())
            variants = enumerate(_variants(request, body))
            return [ChatChoice(index, variant, self._model.tokenizer) for index, variant in variants]

        await self._answer(body, 1, prepare, wire)

    async def _answer(self, body: TextBody, prompts: int, prepare: Callable[[], list[Choice]], wire: Wire) -> None:
        arrived = time.perf_counter()
        with self._admission.places(prompts * body.n), ExitStack() as running:
            choices = await asyncio.to_thread(prepare)  # tokenising, templates and schemas can be slow
            _limit_logprobs(choices, open_ended=body.options()["max_tokens"] is None)
            streams = []
            for choice in choices:
                streams.append(self._model.runtime.engine.astream(choice.request))
                running.callback(streams[-1].close)
            head = {
                "id": f"{choices[0].id_prefix}-{uuid.uuid4().hex}",
                "object": choices[0].chunk_object if body.stream else choices[0].reply_object,
                "created": int(time.time()),
                "model": self._name,
            }
            events = _Events(head, body.stream_options.include_usage, wire) if body.stream else None
            async with asyncio.TaskGroup() as tasks:
                for choice, stream in zip(choices, streams, strict=True):
                    tasks.create_task(self._follow(choice, stream, events, arrived))

            generations = [stream.result() for stream in streams]
            usage = _usage(generations, body.n)
            if events:
                await events.end(usage)
            elif choices[0].request.logprobs is None:
                await wire.write(_whole_reply(head, choices, generations, usage), last=True)
            else:  # thousands of logprobs would hold up every other stream
                await wire.write(await asyncio.to_thread(_whole_reply, head, choices, generations, usage), last=True)

    async def _follow(self, choice: Choice, stream: AsyncStream, events: "_Events | None", arrived: float) -> None:
        chunk = await anext(stream, None)
        self._metrics.first_token.observe(time.perf_counter() - arrived)
        if events is None:
            await stream.finish()
            return
        unsent, tokens, since = "", 0, arrived
        while chunk is not None:
            unsent += events.encode(choice.pieces(chunk))
            tokens += 1
            if chunk.finish_reason or not stream.ready():
                if unsent:
                    await events.wire.write(unsent.encode())
                now = time.perf_counter()
                # A write costs far more than the token in it. At the pace so far, this many come in an interval.
                group = min(int(_WRITE_SECONDS * tokens / (now - since + 1e-9)), _MAX_GROUP) if since > arrived else 1
                unsent, tokens, since = "", 0, now
                if group > 1:
                    await stream.wait_for(group)
            chunk = await anext(stream, None)


class _Events:
    """Server-sent events. All that the events of a reply share is encoded once."""

    def __init__(self, head: Json, with_usage: bool, wire: Wire) -> None:
        self._head, self._with_usage, self.wire = head, with_usage, wire
        shared = json.dumps(head | {"usage": None} if with_usage else head, separators=(",", ":"))
        self._before = f'data: {shared[:-1]},"choices":['
        wire.media_type = EVENTS

    def encode(self, pieces: Iterable[str]) -> str:
        return "".join([f"{self._before}{piece}]}}\n\n" for piece in pieces])

    async def end(self, usage: Json) -> None:
        total = f"data: {json.dumps(self._head | {'choices': [], 'usage': usage})}\n\n" if self._with_usage else ""
        await self.wire.write(f"{total}data: [DONE]\n\n".encode(), last=True)


def _variants(request: Request, body: TextBody) -> list[Request]:
    """Choice i of a prompt is what the prompt gives alone with `seed + i`."""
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


def _usage(generations: Sequence[Generation], n: int) -> Json:
    prompt = sum(generation.prompt_tokens for generation in generations[::n])  # a prompt counts once
    completion = sum(len(generation.tokens) for generation in generations)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": sum(generation.cached_tokens for generation in generations[::n])},
    }


def _whole_reply(head: Json, choices: Sequence[Choice], generations: Sequence[Generation], usage: Json) -> bytes:
    written = [choice.whole(generation) for choice, generation in zip(choices, generations, strict=True)]
    return json.dumps(head | {"choices": written, "usage": usage}).encode()
