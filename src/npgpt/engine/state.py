"""The part of a request's state that lasts, whether or not it holds cache pages."""

import os
import time

from npgpt.engine.cache.keys import Keys
from npgpt.engine.request import Chunk, Generation, Request
from npgpt.engine.transcript import Transcript


class RequestState:
    """A submitted request, and what it has given so far.

    It changes by single assignments, so Ctrl-C can't leave it half done. All else (pages, penalties, held-back text)
    is in a `RunningSequence`, which can be thrown away and made again from this.
    """

    def __init__(self, request: Request, short_context: int | None = None, call: object = None) -> None:
        self.request, self._short_context = request, short_context
        self.call = request.call or call or object()
        seed = request.sampling.seed
        self.seed = int.from_bytes(os.urandom(8)) if seed is None else seed
        self.transcript = Transcript(request)
        self.error: BaseException | None = None
        self.cancelled = False
        self.cached_tokens: int | None = None  # set when it first runs
        self.prompt_read = 0  # the tokens of its prompt that it has had in the cache
        self.first_token_time: float | None = None
        self.drafted_tokens = self.accepted_tokens = 0
        self.unread = request.reader.first if request.reader else len(request.prompt)  # the next prompt row to read
        if request.prompt_logprobs is not None:
            self.unread = 0
        self.prefix_rows = 0 if request.prefix is None else len(request.prefix)
        self.branchings: list[list[tuple[int, int]]] = []  # what its `branch` function has given, by depth
        self.tails_read = 0
        self._longest_tail = max(map(len, request.tails.ids), default=0) if request.tails else 0
        self._keys: dict[bool, Keys] = {}
        self.end_if_only_read()

    @property
    def generated(self) -> int:
        """How many chunks it has given."""
        return self.transcript.progress.chunks

    @property
    def length(self) -> int:
        """The prompt's tokens and the new ones."""
        return len(self.request.prompt) + self.generated

    @property
    def first_wanted(self) -> int:
        """The first token whose output is still needed."""
        return self.unread if self.unread < len(self.request.prompt) else self.length - 1

    @property
    def done(self) -> bool:
        return self.cancelled or self.error is not None or self.transcript.progress.finish_reason is not None

    @property
    def overdue(self) -> bool:
        return self.request.deadline is not None and time.monotonic() >= self.request.deadline

    @property
    def reusable(self) -> int:
        """How many of its first tokens it may take from other requests."""
        return self.first_wanted if self.request.reuse else 0

    def ready(self, known: int) -> bool:
        """Whether a reader that has seen `known` chunks has something to wake up for."""
        return self.generated > known or self.done

    def is_long(self, more: int = 0) -> bool:
        """Whether the sequence, with `more` tokens, is past the context that LongRoPE's short divisors serve."""
        more += len(self.branchings) + self._longest_tail
        return self._short_context is not None and self.length + more > self._short_context

    @property
    def keys(self) -> Keys:
        """The prefix cache's names for its pages. Long sequences share none with short ones."""
        request, long = self.request, self.is_long()
        if long not in self._keys:
            self._keys[long] = Keys(request.prompt, self.transcript.tokens, request.cache_salt, request.adapter, long)
        return self._keys[long]

    def fail(self, error: BaseException) -> None:
        if not self.done:
            self.error = error

    def fail_alone(self, error: BaseException) -> None:
        """Take the blame for an error in this request's own code. That may be a Rust panic, which is no Exception."""
        if isinstance(error, KeyboardInterrupt | SystemExit):  # no fault of the request that they land in
            raise error
        self.fail(error)

    def end_if_only_read(self) -> None:
        """A request for no tokens ends once its prompt has been read."""
        if not self.request.max_tokens and self.unread == len(self.request.prompt) and not self.generated:
            self.transcript.add(Chunk("", [], "length"))

    def result(self) -> Generation:
        if self.error is not None:
            raise self.error
        return self.transcript.generation(
            cached_tokens=self.cached_tokens or 0,
            drafted_tokens=self.drafted_tokens,
            accepted_tokens=self.accepted_tokens,
        )
