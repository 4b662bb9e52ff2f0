"""A submitted request, and what it has given so far."""

import os

from npgpt.backends.step import PAGE
from npgpt.engine.pages import page_key
from npgpt.engine.request import Request
from npgpt.engine.results import Chunk, Generation, TokenLogprob


class Job:
    """The lasting part of a request's state. It changes by single assignments, so Ctrl-C can't leave it half done.

    All else (pages, penalties, held-back text) is in a `Run`, which can be thrown away and made again from the job.
    """

    def __init__(self, request: Request) -> None:
        self.request = request
        seed = request.sampling.seed
        self.seed = int.from_bytes(os.urandom(8)) if seed is None else seed
        self.chunks: list[Chunk] = []
        self.error: BaseException | None = None
        self.cancelled = False
        self.cached_tokens: int | None = None  # set when it first runs
        self.prompt_logprobs: list[TokenLogprob | None] | None = None
        self.unread = request.reader.first if request.reader else len(request.prompt)  # the next prompt row to read
        if request.prompt_logprobs is not None:
            self.prompt_logprobs, self.unread = [None] * len(request.prompt), 0
        self.prefix_rows = 0 if request.prefix is None else len(request.prefix)
        self._keys: list[bytes] = []
        self.end_if_only_read()

    @property
    def length(self) -> int:
        """The prompt's tokens and the new ones."""
        return len(self.request.prompt) + len(self.chunks)

    @property
    def first_wanted(self) -> int:
        """The first token whose output is still needed."""
        return self.unread if self.unread < len(self.request.prompt) else self.length - 1

    @property
    def done(self) -> bool:
        chunks = self.chunks
        return self.cancelled or self.error is not None or bool(chunks and chunks[-1].finish_reason)

    def has_news(self, known: int) -> bool:
        return len(self.chunks) > known or self.done

    def page_key(self, index: int) -> bytes:
        """The prefix cache's name for a full page of this sequence."""
        keys, prompt = self._keys, self.request.prompt
        for start in range(len(keys) * PAGE, (index + 1) * PAGE, PAGE):
            chunks = self.chunks[max(0, start - len(prompt)) : max(0, start + PAGE - len(prompt))]
            tokens = [*prompt[start : start + PAGE], *(chunk.tokens[0] for chunk in chunks)]
            keys.append(page_key(keys[-1] if keys else b"", tokens))
        return keys[index]

    def add(self, chunk: Chunk) -> None:
        if not self.chunks:
            chunk.prompt_logprobs = self.prompt_logprobs
        self.chunks.append(chunk)

    def fail(self, error: BaseException) -> None:
        if not self.done:
            self.error = error

    def end_if_only_read(self) -> None:
        """A request for no tokens ends once its prompt has been read."""
        if not self.request.max_tokens and self.unread == len(self.request.prompt) and not self.chunks:
            self.add(Chunk("", [], "length", None if self.request.logprobs is None else []))

    def result(self) -> Generation:
        if self.error is not None:
            raise self.error
        chunks = self.chunks.copy()
        logprobs = [entry for chunk in chunks for entry in chunk.logprobs or ()]
        return Generation(
            text="".join([chunk.text for chunk in chunks]),
            tokens=[token for chunk in chunks for token in chunk.tokens],
            finish_reason=chunks[-1].finish_reason if chunks else None,
            prompt_tokens=len(self.request.prompt),
            cached_tokens=self.cached_tokens or 0,
            logprobs=None if self.request.logprobs is None else logprobs,
            prompt_logprobs=self.prompt_logprobs,
        )
