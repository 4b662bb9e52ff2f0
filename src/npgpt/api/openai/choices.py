"""Writes what the engine generates as OpenAI's `choices`, whole or chunk by chunk, and its errors."""

import json
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain
from typing import Any, ClassVar, NamedTuple

from npgpt.api.call import Call
from npgpt.api.dialect import Reply
from npgpt.api.encoding import Json, json_pieces
from npgpt.api.errors import ApiError
from npgpt.engine.request import Chunk, Generation, Request, TokenLogprob
from npgpt.engine.streams import BaseStream
from npgpt.tasks.prompts import Prompt
from npgpt.text.reply_parser import CallDelta
from npgpt.text.tokenizer import Tokenizer

_MIN_LOGPROB = -9999.0  # OpenAI's logprob in place of minus infinity, which JSON lacks
_FEW = 16  # tokens, whose logprobs are encoded in one call
_MAX_DRIFT = 16  # characters by which a prompt may be ahead of its tokens' text


def error_object(error: ApiError) -> Json:
    kind = "server_error" if error.status >= 500 else {429: "rate_limit_error"}.get(error.status)
    fields = {"message": str(error), "type": kind or "invalid_request_error", "param": error.param, "code": error.code}
    return {"error": fields}


def event(data: Json) -> str:
    return f"data: {json.dumps(data)}\n\n"


def prompt_details(cached: int, truncated: int) -> Json:
    """The details of a prompt in OpenAI's `usage`, which has no count of the tokens that were cut."""
    return {"cached_tokens": cached} | ({"truncated_tokens": truncated} if truncated else {})


def input_usage(results: Sequence[Generation]) -> Json:
    return dict.fromkeys(("prompt_tokens", "total_tokens"), sum(out.prompt_tokens for out in results))


class ChoicesReply(Reply):
    """A reply with `n` choices for each prompt. All that its events share is encoded once."""

    def __init__(self, call: Call, choices: Sequence["Choice"], model: str, with_usage: bool) -> None:
        self._choices, self._n, self._with_usage = choices, call.n, with_usage
        self._head = {
            "id": f"{choices[0].id_prefix}-{uuid.uuid4().hex}",
            "object": choices[0].chunk_object if call.stream else choices[0].reply_object,
            "created": int(time.time()),
            "model": model,
        }
        shared = json.dumps(self._head | {"usage": None} if self._with_usage else self._head, separators=(",", ":"))
        self._before = f'data: {shared[:-1]},"choices":['

    def whole(self, streams: Sequence[BaseStream]) -> Json:
        written = (choice.whole(stream.result()) for choice, stream in zip(self._choices, streams, strict=True))
        return self._head | {"choices": written, "usage": self._usage(streams)}

    def events(self, index: int, chunk: Chunk) -> Iterator[str]:
        for pieces in self._choices[index].streamed(chunk):
            yield self._before
            yield from pieces
            yield "]}\n\n"

    def last_events(self, streams: Sequence[BaseStream]) -> str:
        total = self._head | {"choices": [], "usage": self._usage(streams)}
        return (event(total) if self._with_usage else "") + "data: [DONE]\n\n"

    def error_events(self, error: ApiError) -> str:
        return event(error_object(error))

    def _usage(self, streams: Sequence[BaseStream]) -> Json:
        prompt = cached = truncated = completion = 0
        for index, stream in enumerate(streams):
            generation = stream.result()
            completion += len(generation.tokens)
            if index % self._n == 0:  # a prompt counts once
                prompt += generation.prompt_tokens
                cached += generation.cached_tokens
                truncated += generation.truncated_tokens
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": prompt_details(cached, truncated),
        }


class Choice(ABC):
    """One of a reply's generations."""

    id_prefix: ClassVar[str]
    reply_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, index: int, request: Request) -> None:
        self.index = index
        self.request = request
        self._tokenizer = request.tokenizer
        self._started = False

    @abstractmethod
    def whole(self, generation: Generation) -> Json: ...

    def streamed(self, chunk: Chunk) -> Iterator[Iterable[str]]:
        """Yield the streamed choices for a chunk, each as pieces of JSON text."""
        if not self._started:
            self._started = True
            yield from map(json_pieces, self._opening(chunk))
        if chunk.logprobs or chunk.finish_reason or chunk.reasoning or chunk.call_deltas:
            yield json_pieces(self._delta(chunk))
        elif chunk.text:  # nearly every token comes this way, so it builds no dict
            yield [f'{{"index":{self.index},{self._text_field(chunk.text)},"logprobs":null,"finish_reason":null}}']

    @abstractmethod
    def _opening(self, first: Chunk) -> list[Json]: ...

    @abstractmethod
    def _delta(self, chunk: Chunk) -> Json: ...

    @abstractmethod
    def _text_field(self, text: str) -> str: ...

    def _choice(self, logprobs: Json | None, finish_reason: str | None, **content: Any) -> Json:
        return {"index": self.index, **content, "logprobs": logprobs, "finish_reason": finish_reason}


def _token_bytes(tokenizer: Tokenizer | None, token: int) -> bytes:
    return tokenizer.token_bytes(token) if tokenizer else b""


def _token_text(tokenizer: Tokenizer | None, token: int) -> str:
    """Return a token's text, or a spelling of its own if it has none or is only part of a character."""
    spelling = _token_bytes(tokenizer, token)
    try:
        return spelling.decode() or f"token_id:{token}"
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)


def logprob_objects(tokenizer: Tokenizer | None, entries: Iterable[TokenLogprob]) -> Iterator[Json]:
    """The logprobs of a chat, which have this shape in Ollama's API too."""

    def one(token: int, logprob: float) -> Json:
        spelling = list(_token_bytes(tokenizer, token))
        return {"token": _token_text(tokenizer, token), "logprob": max(_MIN_LOGPROB, logprob), "bytes": spelling}

    return (one(each.token, each.logprob) | {"top_logprobs": [one(*other) for other in each.top]} for each in entries)


class PromptText(NamedTuple):
    text: str
    added: int = 0  # tokens that the tokenizer put before it


def prompt_text(prompt: Prompt, request: Request, echo: bool, truncate: bool) -> PromptText:
    """The text that `echo` repeats, and that `text_offset` counts from."""
    tokenizer = request.tokenizer
    if tokenizer is None or not (echo or request.logprobs is not None):
        return PromptText("")
    if echo and truncate:
        return PromptText(tokenizer.decode(request.prompt))
    if isinstance(prompt, str):
        start = tokenizer.prepended
        return PromptText(prompt, added=0 if prompt.startswith(tokenizer.decode(start)) else len(start))
    return PromptText(tokenizer.decode(prompt))


class CompletionChoice(Choice):
    id_prefix, reply_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, index: int, request: Request, prompt: PromptText, echo: bool) -> None:
        super().__init__(index, request)
        self._prompt, self._echo = prompt, echo
        self._decoder = self._tokenizer.stream(continues=request.continues) if self._tokenizer else None
        text = prompt.text
        unhealed = text.encode()[: -request.healed_bytes].decode(errors="ignore") if request.healed_bytes else text
        self._offset = len(unhealed)  # of the next new token, in the prompt followed by the new text

    def whole(self, generation: Generation) -> Json:
        text = self._prompt.text + generation.text
        echoed, new = generation.prompt_logprobs or (), generation.logprobs or ()
        offsets = (min(offset, len(text)) for offset in self._offsets(new))  # a stop string's tokens are past the end
        logprobs = self._logprobs(chain(self._prompt_offsets(echoed), offsets), echoed, new)
        return self._choice(logprobs, generation.finish_reason, text=text if self._echo else generation.text)

    def _opening(self, first: Chunk) -> list[Json]:
        if not self._echo:
            return []
        echoed = first.prompt_logprobs or ()
        return [self._choice(self._logprobs(self._prompt_offsets(echoed), echoed), None, text=self._prompt.text)]

    def _delta(self, chunk: Chunk) -> Json:
        new = chunk.logprobs or ()
        return self._choice(self._logprobs(self._offsets(new), new), chunk.finish_reason, text=chunk.text)

    def _text_field(self, text: str) -> str:
        return f'"text":{json.dumps(text)}'

    def _logprobs(self, offsets: Iterable[int], *parts: Collection[TokenLogprob | None]) -> Json | None:
        """Build the logprobs object. An entry of None stands for the prompt's first token, which nothing predicts."""
        if self.request.logprobs is None:
            return None
        first = self.request.prompt[0]
        columns = {
            "tokens": (_token_text(self._tokenizer, entry.token if entry else first) for entry in chain(*parts)),
            "token_logprobs": (entry and max(_MIN_LOGPROB, entry.logprob) for entry in chain(*parts)),
            "top_logprobs": (entry and self._top_logprobs(entry) for entry in chain(*parts)),
            "text_offset": (offset for offset in offsets),
        }
        return columns if sum(map(len, parts)) > _FEW else {name: list(column) for name, column in columns.items()}

    def _top_logprobs(self, entry: TokenLogprob) -> dict[str, float]:
        """List the likeliest tokens and the chosen one. If two share a text, the likelier keeps it."""
        alternatives: dict[str, float] = {}
        for token, logprob in (*entry.top, (entry.token, entry.logprob)):
            alternatives.setdefault(_token_text(self._tokenizer, token), max(_MIN_LOGPROB, logprob))
        return alternatives

    def _offsets(self, entries: Iterable[TokenLogprob]) -> Iterator[int]:
        """Yield where each of the next new tokens starts."""
        for entry in entries:
            piece = self._decoder.push(entry.token) if self._decoder else ""
            yield self._offset + self._lead(piece, entry.token)
            self._offset += len(piece)

    def _prompt_offsets(self, echoed: Collection[object]) -> Iterator[int]:
        """Yield where each token of an echoed prompt starts. A tokenizer may add spaces, and normalise the text."""
        text, added = self._prompt
        decoder, offset = self._tokenizer.stream() if self._tokenizer else None, 0
        for index, token in enumerate(self.request.prompt[: len(echoed)]):  # a timeout may leave some unread
            piece = decoder.push(token) if decoder and index >= added else ""
            if not text.startswith(piece, offset):
                if text.startswith(piece.removeprefix(" "), offset):
                    piece = piece.removeprefix(" ")
                else:
                    offset = max(offset, text.find(piece, offset, offset + len(piece) + _MAX_DRIFT))
            yield min(offset + self._lead(piece, token), len(text))
            offset += len(piece)

    def _lead(self, piece: str, token: int) -> int:
        """Count the characters that a token releases before its own: those for bytes that made no character."""
        own = _token_text(self._tokenizer, token)
        return len(piece) - len(own) if piece.endswith(own) else 0


class ChatChoice(Choice):
    id_prefix, reply_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def whole(self, generation: Generation) -> Json:
        content = generation.text or (None if generation.call_deltas else "")
        message = {"role": "assistant", "content": content, "refusal": None, **_reasoning(generation.reasoning)}
        if generation.call_deltas:
            message["tool_calls"] = [_call(call) for call in generation.call_deltas]
        return self._choice(self._logprobs(generation.text_logprobs), generation.finish_reason, message=message)

    def _opening(self, first: Chunk) -> list[Json]:
        return [self._choice(None, None, delta={"role": "assistant", "content": ""})]

    def _delta(self, chunk: Chunk) -> Json:
        delta = {"content": chunk.text, **_reasoning(chunk.reasoning)}
        if chunk.call_deltas:
            delta["tool_calls"] = [{"index": call.number} | _call(call) for call in chunk.call_deltas]
        return self._choice(self._logprobs(chunk.text_logprobs), chunk.finish_reason, delta=delta)

    def _text_field(self, text: str) -> str:
        return f'"delta":{{"content":{json.dumps(text)}}}'

    def _logprobs(self, entries: Sequence[TokenLogprob] | None) -> Json | None:
        if entries is None:
            return None
        content = logprob_objects(self._tokenizer, entries)
        return {"content": content if len(entries) > _FEW else list(content), "refusal": None}


def _call(call: CallDelta) -> Json:
    if not call.id:
        return {"function": {"arguments": call.arguments}}
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _reasoning(text: str | None) -> Json:
    """Clients look for it under vLLM's name, or under llama.cpp's."""
    return {"reasoning": text, "reasoning_content": text} if text else {}
