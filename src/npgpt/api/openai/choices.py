"""Writes what the engine generates as OpenAI's `choices`, whole or chunk by chunk, and its errors."""

import json
import sys
import time
import uuid
from abc import abstractmethod
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain
from typing import Any, ClassVar

from npgpt.api.call import Call
from npgpt.api.dialect import Reply
from npgpt.api.encoding import Json, event, json_pieces
from npgpt.api.errors import ApiError
from npgpt.engine.request import Chunk, Generation, Request, TokenLogprob
from npgpt.engine.streams import BaseStream
from npgpt.tasks.prompts import Prompt
from npgpt.text.reply_parser import CallDelta
from npgpt.text.tokenizer import Tokenizer

_MIN_LOGPROB = -9999.0  # OpenAI's logprob in place of minus infinity, which JSON lacks
_FEW = 16  # tokens, whose logprobs are encoded in one call
_MAX_DRIFT = 16  # characters by which a prompt may be ahead of its tokens' text
_AFTER = "]}\n\n"  # ends an event, after its choice


def error_object(error: ApiError) -> Json:
    kind = "server_error" if error.status >= 500 else {429: "rate_limit_error"}.get(error.status)
    fields = {"message": str(error), "type": kind or "invalid_request_error", "param": error.param, "code": error.code}
    return {"error": fields}


def prompt_details(cached: int, truncated: int) -> Json:
    """The details of a prompt in OpenAI's `usage`, which has no count of the tokens that were cut."""
    return {"cached_tokens": cached} | ({"truncated_tokens": truncated} if truncated else {})


def input_usage(results: Sequence[Generation]) -> Json:
    return dict.fromkeys(("prompt_tokens", "total_tokens"), sum(out.prompt_tokens for out in results))


class ChoicesReply(Reply):
    """A reply with a choice for each request, `n` for each prompt. All that its events share is encoded once."""

    id_prefix: ClassVar[str]
    reply_object: ClassVar[str]
    chunk_object: ClassVar[str]
    text_field: ClassVar[str]  # of a streamed choice, with %s for its text as JSON

    def __init__(self, call: Call, requests: Sequence[Request], model: str, with_usage: bool) -> None:
        self._n, self._with_usage = call.n, with_usage
        self._tokenizer = requests[0].tokenizer
        self._started = set[int]()
        self._head = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "object": self.chunk_object if call.stream else self.reply_object,
            "created": int(time.time()),
            "model": model,
        }
        shared = json.dumps(self._head | {"usage": None} if with_usage else self._head, separators=(",", ":"))
        self._before = f'data: {shared[:-1]},"choices":['

    @abstractmethod
    def _whole(self, index: int, out: Generation) -> Json: ...

    @abstractmethod
    def _opening(self, index: int, first: Chunk) -> Json | None: ...

    @abstractmethod
    def _delta(self, index: int, chunk: Chunk) -> Json: ...

    def whole(self, streams: Sequence[BaseStream]) -> Json:
        written = (self._whole(index, stream.result()) for index, stream in enumerate(streams))
        return self._head | {"choices": written, "usage": self._usage(streams)}

    def events(self, index: int, chunk: Chunk) -> Iterator[str]:
        if index not in self._started and (opening := self._opening(index, chunk)):
            yield from chain([self._before], json_pieces(opening), [_AFTER])
        self._started.add(index)
        if chunk.logprobs or chunk.finish_reason or chunk.reasoning or chunk.call_deltas:
            yield from chain([self._before], json_pieces(self._delta(index, chunk)), [_AFTER])
        elif chunk.text:  # nearly every token comes this way, so it builds no dict
            text = self.text_field % json.dumps(chunk.text)
            yield f'{self._before}{{"index":{index},{text},"logprobs":null,"finish_reason":null}}{_AFTER}'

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


def _choice(index: int, logprobs: Json | None, finish_reason: str | None, **content: Any) -> Json:
    return {"index": index, **content, "logprobs": logprobs, "finish_reason": finish_reason}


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


def _prompt_text(prompt: Prompt, request: Request, echo: bool, truncate: bool) -> tuple[str, int]:
    """The text that `echo` repeats and `text_offset` counts from, and how many tokens the tokenizer put before it."""
    tokenizer = request.tokenizer
    if tokenizer is None or not (echo or request.logprobs is not None):
        return "", 0
    if echo and truncate:
        return tokenizer.decode(request.prompt), 0
    if isinstance(prompt, str):
        start = tokenizer.prepended
        return prompt, 0 if prompt.startswith(tokenizer.decode(start)) else len(start)
    return tokenizer.decode(prompt), 0


class CompletionReply(ChoicesReply):
    id_prefix, reply_object, chunk_object = "cmpl", "text_completion", "text_completion"
    text_field = '"text":%s'

    def __init__(self, call: Call, requests: Sequence[Request], model: str, with_usage: bool, echo: bool) -> None:
        super().__init__(call, requests, model, with_usage)
        firsts = zip(call.prompts, requests[:: call.n], strict=True)
        prompts = [_prompt_text(prompt, request, echo, call.options["truncate"]) for prompt, request in firsts]
        self._choices = [_Completion(request, *prompts[index // call.n]) for index, request in enumerate(requests)]
        self._echo = echo

    def _whole(self, index: int, out: Generation) -> Json:
        choice = self._choices[index]
        text = choice.prompt + out.text
        logprobs = choice.logprobs(out.prompt_logprobs or (), out.logprobs or (), end=len(text))
        return _choice(index, logprobs, out.finish_reason, text=text if self._echo else out.text)

    def _opening(self, index: int, first: Chunk) -> Json | None:
        choice, echoed = self._choices[index], first.prompt_logprobs or ()
        return _choice(index, choice.logprobs(echoed, ()), None, text=choice.prompt) if self._echo else None

    def _delta(self, index: int, chunk: Chunk) -> Json:
        logprobs = self._choices[index].logprobs((), chunk.logprobs or ())
        return _choice(index, logprobs, chunk.finish_reason, text=chunk.text)


class _Completion:
    """Writes the logprobs of one choice, with the place of each token in its text."""

    def __init__(self, request: Request, prompt: str, added: int) -> None:
        self._request, self._tokenizer = request, request.tokenizer
        self.prompt, self._added = prompt, added
        self._decoder = self._tokenizer.stream(continues=request.continues) if self._tokenizer else None
        unhealed = prompt.encode()[: -request.healed_bytes].decode(errors="ignore") if request.healed_bytes else prompt
        self._offset = len(unhealed)  # of the next new token, in the prompt followed by the new text

    def logprobs(
        self, echoed: Collection[TokenLogprob | None], new: Collection[TokenLogprob], end: int = sys.maxsize
    ) -> Json | None:
        """An entry of None stands for the prompt's first token. Those of a stop string lie past the text's `end`."""
        if self._request.logprobs is None:
            return None
        first = self._request.prompt[0]
        columns = {
            "tokens": (_token_text(self._tokenizer, entry.token if entry else first) for entry in chain(echoed, new)),
            "token_logprobs": (entry and max(_MIN_LOGPROB, entry.logprob) for entry in chain(echoed, new)),
            "top_logprobs": (entry and self._top_logprobs(entry) for entry in chain(echoed, new)),
            "text_offset": (min(at, end) for at in chain(self._prompt_offsets(echoed), self._offsets(new))),
        }
        return columns if len(echoed) + len(new) > _FEW else {name: list(column) for name, column in columns.items()}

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
        text, offset = self.prompt, 0
        decoder = self._tokenizer.stream() if self._tokenizer and echoed else None
        for index, token in enumerate(self._request.prompt[: len(echoed)]):  # a timeout may leave some unread
            piece = decoder.push(token) if decoder and index >= self._added else ""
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


class ChatReply(ChoicesReply):
    id_prefix, reply_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"
    text_field = '"delta":{"content":%s}'

    def _whole(self, index: int, out: Generation) -> Json:
        content = out.text or (None if out.call_deltas else "")
        message = {"role": "assistant", "content": content, "refusal": None, **_reasoning(out.reasoning)}
        if out.call_deltas:
            message["tool_calls"] = [_call(call) for call in out.call_deltas]
        return _choice(index, self._logprobs(out.text_logprobs), out.finish_reason, message=message)

    def _opening(self, index: int, first: Chunk) -> Json:
        return _choice(index, None, None, delta={"role": "assistant", "content": ""})

    def _delta(self, index: int, chunk: Chunk) -> Json:
        delta = {"content": chunk.text, **_reasoning(chunk.reasoning)}
        if chunk.call_deltas:
            delta["tool_calls"] = [{"index": call.number} | _call(call) for call in chunk.call_deltas]
        return _choice(index, self._logprobs(chunk.text_logprobs), chunk.finish_reason, delta=delta)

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
