"""What a request has generated, kept in columns. As objects, a token would take 500 bytes and a logprob 120."""

import functools
from array import array
from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np

from npgpt.engine.request import Chunk, FinishReason, Generation, Request, TokenLogprob
from npgpt.text.reply_parser import CallDelta, ToolCall, join_deltas

_LONGEST_SHARED = 32  # characters. What is shared outlives its request, so it is only what recurs: a token's text


class PackedLogprobs:
    """A list of logprobs that makes each entry as it is read. An entry may be None."""

    def __init__(self) -> None:
        self._numbers = array("d")  # of each entry: its token and logprob, then those of the likeliest
        self._ends = array("q", [0])

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __iter__(self) -> Iterator[TokenLogprob | None]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: int) -> TokenLogprob | None:
        numbers = self._numbers[self._ends[index] : self._ends[index + 1]]
        if not numbers:
            return None
        top = list(zip(map(int, numbers[2::2]), numbers[3::2], strict=True))
        return TokenLogprob(int(numbers[0]), numbers[1], top)

    def put(self, index: int, entry: TokenLogprob | None) -> None:
        """Make this the last entry. After Ctrl-C, some may be put again."""
        del self._ends[index + 1 :], self._numbers[self._ends[index] :]
        if entry:
            self._numbers.extend([entry.token, entry.logprob, *chain.from_iterable(entry.top)])
        self._ends.append(len(self._numbers))


class _Selection:
    """Some entries of a list of logprobs, each made as it is read."""

    def __init__(self, logprobs: PackedLogprobs, indices: Sequence[int]) -> None:
        self._logprobs, self._indices = logprobs, indices

    def __len__(self) -> int:
        return len(self._indices)

    def __iter__(self) -> Iterator[TokenLogprob | None]:
        return map(self._logprobs.__getitem__, self._indices)


class _Progress(NamedTuple):
    chunks: int
    finish_reason: FinishReason | None
    tool_calls: list[ToolCall]


class Transcript:
    """A request's chunks. One thread adds them, while any may read those that `progress` counts."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self.progress = _Progress(0, None, [])  # it changes last, so Ctrl-C can't leave half a chunk
        self.tokens = array("i")
        self._texts: list[str] = []
        self._reasonings: list[str] = []
        self._call_deltas: list[tuple[CallDelta, ...]] = []
        self._text_tokens = array("i")  # indices of the tokens that spell the text
        self._text_ends = array("i", [0])  # how many of those there are after each chunk
        self._hidden: list[np.ndarray | None] = []
        self._logprobs = PackedLogprobs()
        self.prompt_logprobs = PackedLogprobs()
        self.prompt_logprobs.put(0, None)  # nothing predicts the first token

    def add(self, chunk: Chunk, text_tokens: Sequence[int] = ()) -> None:
        """`text_tokens` has the indices of the tokens, perhaps earlier ones, that the chunk's text shows first."""
        index = self.progress.chunks
        if self._request.reply_format:
            self._reasonings[index:] = [_shared_text(chunk.reasoning)]
            self._call_deltas[index:] = [_shared_deltas(chunk.call_deltas)]
            self._text_tokens[self._text_ends[index] :] = array("i", text_tokens)
            self._text_ends[index + 1 :] = array("i", [len(self._text_tokens)])
        if self._request.keep_hidden:
            self._hidden[index:] = [chunk.hidden]
        if chunk.logprobs:
            self._logprobs.put(index, chunk.logprobs[0])
        self.add_text(chunk.text, chunk.tokens, chunk.finish_reason, chunk.tool_calls)

    def add_text(self, text: str, tokens: list[int], reason: FinishReason | None, calls: list[ToolCall]) -> None:
        """Add a chunk that has nothing more."""
        index = self.progress.chunks
        del self.tokens[index:], self._texts[index:]
        self.tokens.fromlist(tokens)
        self._texts.append(_shared_text(text))
        self.progress = _Progress(index + 1, reason, calls)

    def chunk(self, index: int) -> Chunk:
        request, progress = self._request, self.progress
        chunk = Chunk(self._texts[index], self.tokens[index : index + 1].tolist())
        if request.reply_format:
            chunk.reasoning = self._reasonings[index]
            chunk.call_deltas = self._call_deltas[index]
        if request.keep_hidden:
            chunk.hidden = self._hidden[index]
        if request.logprobs is not None:
            chunk.logprobs = [entry] if chunk.tokens and (entry := self._logprobs[index]) else []
            chunk.text_logprobs = self._text_logprobs(index, index + 1) if request.reply_format else chunk.logprobs
        if request.prompt_logprobs is not None and index == 0:
            chunk.prompt_logprobs = self._listed(self.prompt_logprobs)
        if index == progress.chunks - 1:
            chunk.finish_reason, chunk.tool_calls = progress.finish_reason, progress.tool_calls
        return chunk

    def generation(self, **counts: int) -> Generation:
        request, (chunks, finish_reason, tool_calls) = self._request, self.progress
        logprobs = text_logprobs = None if request.logprobs is None else self._listed(self._logprobs, chunks)
        if logprobs is not None and request.reply_format:
            text_logprobs = self._text_logprobs(0, chunks)
        return Generation(
            text="".join(self._texts[:chunks]),
            tokens=self._listed(self.tokens, chunks),
            finish_reason=finish_reason,
            prompt_tokens=len(request.prompt),
            logprobs=logprobs,
            prompt_logprobs=None if request.prompt_logprobs is None else self._listed(self.prompt_logprobs),
            reasoning="".join(self._reasonings[:chunks]) or None,
            tool_calls=tool_calls,
            truncated_tokens=request.truncated_tokens,
            call_deltas=tuple(join_deltas(chain.from_iterable(self._call_deltas[:chunks]))),
            text_logprobs=text_logprobs,
            json_schema=request.json_schema,
            **counts,
        )

    def _text_logprobs(self, start: int, stop: int) -> Any:
        """The logprobs that go with the text of a range of chunks."""
        indices = self._text_tokens[self._text_ends[start] : self._text_ends[stop]]
        return self._listed(_Selection(self._logprobs, indices))

    def _listed(self, column: Iterable[Any], length: int | None = None) -> Any:
        return column if self._request.columnar else list(islice(column, length))


def _shared_text(text: str) -> str:
    return text if len(text) > _LONGEST_SHARED else _interned(text)


def _shared_deltas(deltas: tuple[CallDelta, ...]) -> tuple[CallDelta, ...]:
    unique = any(delta.id or len(delta.arguments) > _LONGEST_SHARED for delta in deltas)
    return deltas if unique else _interned(deltas)


@functools.lru_cache(2**16)
def _interned(value: Hashable) -> Any:
    """One object for equal values. In Python 3.12, `sys.intern` would keep each text for good."""
    return value
