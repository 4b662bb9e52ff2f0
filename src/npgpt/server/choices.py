"""Writes what the engine generates as OpenAI's `choices`, whole or chunk by chunk."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

from npgpt.engine.request import Chunk, Generation, Request, TokenLogprob
from npgpt.text.tokenizer import Tokenizer

Json = dict[str, Any]
_MIN_LOGPROB = -9999.0  # OpenAI's logprob in place of minus infinity, which JSON lacks


class Choice(ABC):
    """One of a reply's generations."""

    id_prefix: ClassVar[str]
    reply_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, index: int, request: Request, tokenizer: Tokenizer | None) -> None:
        self.index = index
        self.request = request
        self._tokenizer = tokenizer
        self._started = False

    @abstractmethod
    def whole(self, generation: Generation) -> Json: ...

    def pieces(self, chunk: Chunk) -> Iterator[str]:
        """Yield the streamed choices for a chunk, as JSON text."""
        if not self._started:
            self._started = True
            yield from map(json.dumps, self._opening(chunk))
        if chunk.logprobs or chunk.finish_reason:
            yield json.dumps(self._delta(chunk))
        elif chunk.text:  # nearly every token comes this way, so it builds no dict
            yield f'{{"index":{self.index},{self._text_field(chunk.text)},"logprobs":null,"finish_reason":null}}'

    @abstractmethod
    def _opening(self, first: Chunk) -> list[Json]: ...

    @abstractmethod
    def _delta(self, chunk: Chunk) -> Json: ...

    @abstractmethod
    def _text_field(self, text: str) -> str: ...

    def _choice(self, logprobs: Json | None, finish_reason: str | None, **content: Any) -> Json:
        return {"index": self.index, **content, "logprobs": logprobs, "finish_reason": finish_reason}

    def _token_bytes(self, token: int) -> bytes:
        return self._tokenizer.token_bytes(token) if self._tokenizer else b""

    def _token_text(self, token: int) -> str:
        """Return a token's text, or a spelling of its own if it has none or is only part of a character."""
        spelling = self._token_bytes(token)
        try:
            return spelling.decode() or f"token_id:{token}"
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)


class CompletionChoice(Choice):
    id_prefix, reply_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, index: int, request: Request, tokenizer: Tokenizer | None, prompt: str, echo: bool) -> None:
        super().__init__(index, request, tokenizer)
        self._prompt, self._echo = prompt, echo
        self._decoder = tokenizer.stream(continues=not echo) if tokenizer else None
        self._offset = 0 if echo else len(prompt)  # of the next token, in the prompt followed by the new text

    def whole(self, generation: Generation) -> Json:
        entries = generation.logprobs or []
        if not self._echo:
            return self._choice(self._logprobs(entries), generation.finish_reason, text=generation.text)
        logprobs = self._logprobs([*(generation.prompt_logprobs or []), *entries])
        return self._choice(logprobs, generation.finish_reason, text=self._prompt + generation.text)

    def _opening(self, first: Chunk) -> list[Json]:
        if not self._echo:
            return []
        return [self._choice(self._logprobs(first.prompt_logprobs or []), None, text=self._prompt)]

    def _delta(self, chunk: Chunk) -> Json:
        return self._choice(self._logprobs(chunk.logprobs or []), chunk.finish_reason, text=chunk.text)

    def _text_field(self, text: str) -> str:
        return f'"text":{json.dumps(text)}'

    def _logprobs(self, entries: Sequence[TokenLogprob | None]) -> Json | None:
        """Build the logprobs object. An entry of None stands for the prompt's first token, which nothing predicts."""
        if self.request.logprobs is None:
            return None
        tokens = [self.request.prompt[0] if entry is None else entry.token for entry in entries]
        return {
            "tokens": [self._token_text(token) for token in tokens],
            "token_logprobs": [None if entry is None else max(_MIN_LOGPROB, entry.logprob) for entry in entries],
            "top_logprobs": [None if entry is None else self._top_logprobs(entry) for entry in entries],
            "text_offset": [self._advance(token) for token in tokens],
        }

    def _top_logprobs(self, entry: TokenLogprob) -> dict[str, float]:
        """List the likeliest tokens and the chosen one. If two share a text, the likelier keeps it."""
        alternatives: dict[str, float] = {}
        for token, logprob in (*entry.top, (entry.token, entry.logprob)):
            alternatives.setdefault(self._token_text(token), max(_MIN_LOGPROB, logprob))
        return alternatives

    def _advance(self, token: int) -> int:
        offset = self._offset
        self._offset += len(self._decoder.push(token)) if self._decoder else 0
        return offset


class ChatChoice(Choice):
    id_prefix, reply_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def whole(self, generation: Generation) -> Json:
        message = {"role": "assistant", "content": generation.text, "refusal": None}
        return self._choice(self._logprobs(generation.logprobs), generation.finish_reason, message=message)

    def _opening(self, first: Chunk) -> list[Json]:
        return [self._choice(None, None, delta={"role": "assistant", "content": ""})]

    def _delta(self, chunk: Chunk) -> Json:
        return self._choice(self._logprobs(chunk.logprobs), chunk.finish_reason, delta={"content": chunk.text})

    def _text_field(self, text: str) -> str:
        return f'"delta":{{"content":{json.dumps(text)}}}'

    def _logprobs(self, entries: Sequence[TokenLogprob] | None) -> Json | None:
        if entries is None:
            return None
        content = [
            self._entry(entry.token, entry.logprob) | {"top_logprobs": [self._entry(*other) for other in entry.top]}
            for entry in entries
        ]
        return {"content": content, "refusal": None}

    def _entry(self, token: int, logprob: float) -> Json:
        return {
            "token": self._token_text(token),
            "logprob": max(_MIN_LOGPROB, logprob),
            "bytes": list(self._token_bytes(token)),
        }
