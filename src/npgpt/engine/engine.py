"""The engine's front: check requests, queue them, and wait for them in the way that suits the caller."""

import os
import weakref
from collections.abc import Generator, Iterable
from contextlib import closing
from typing import TYPE_CHECKING, TypeVar

from npgpt.backends.cache_layout import longest_sequence
from npgpt.backends.ops import ModelDims
from npgpt.backends.step import MAX_SEQUENCES, Backend
from npgpt.engine import sampling
from npgpt.engine.cache.coordinator import Prefixes
from npgpt.engine.drafts.speculator import Speculator
from npgpt.engine.driver import Driver
from npgpt.engine.request import Generation, Limits, Request
from npgpt.engine.scheduler import EncoderScheduler, Scheduler, Stats
from npgpt.engine.state import RequestState
from npgpt.engine.streams import Stream
from npgpt.errors import NpgptError

if TYPE_CHECKING:
    from npgpt.engine.aio import AsyncBridge, AsyncStream

Key = TypeVar("Key")


class Engine:
    """Runs requests from any thread. It owns the backend, and closes it: on `close`, when dropped, or at exit."""

    def __init__(
        self,
        backend: Backend,
        dims: ModelDims,
        draw: sampling.Draw = sampling.draw_tokens,
        speculator: Speculator | None = None,
        has_head: bool = True,
        draft: Backend | None = None,
        prefixes: Prefixes = Prefixes(),  # noqa: B008
    ) -> None:
        """`draft` is the backend of a draft model that the speculator uses. Its pages share the budget."""
        backends = [backend, draft] if draft else [backend]
        groups = [group for each in backends for group in each.groups]
        self.limits = Limits(dims, longest_sequence(groups, backend.budget, dims.context), has_head)
        scratch = sampling.Scratch(dims.vocab, draw)
        if dims.causal:
            self._driver = Driver(Scheduler(backends, prefixes, scratch, speculator))
        else:
            self._driver = Driver(EncoderScheduler(backend, scratch, dims.context))
        self._bridges: dict[int, AsyncBridge] = {}  # by process: a forked child has none of its parent's threads
        self._finalizer = weakref.finalize(self, self._driver.close)

    @property
    def backend(self) -> Backend:
        return self._driver.scheduler.backend

    def _new_state(self, request: Request, call: object = None) -> RequestState:
        return RequestState(self.limits.check(request), self.limits.dims.short_context, call)

    def stream(self, request: Request) -> Stream:
        state = self._new_state(request)
        stream = Stream(self._driver, state, self)
        self._driver.submit(state)
        return stream

    def astream(self, request: Request) -> "AsyncStream":
        from npgpt.engine.aio import AsyncBridge, AsyncStream

        bridge = self._bridges.get(os.getpid()) or self._bridges.setdefault(os.getpid(), AsyncBridge(self._driver))
        state = self._new_state(request)
        self._driver.submit(state)
        return AsyncStream(self._driver, state, self, bridge)

    def run(self, requests: Iterable[Request]) -> list[Generation]:
        """Run requests together, and return their results in order. The first error cancels the rest."""
        results: dict[int, Generation] = {}
        with closing(self.as_completed(enumerate(requests))) as outcomes:
            for index, outcome in outcomes:
                if isinstance(outcome, NpgptError):
                    raise outcome
                results[index] = outcome
        return [results[index] for index in range(len(results))]

    def as_completed(
        self, requests: Iterable[tuple[Key, Request]]
    ) -> Generator[tuple[Key, Generation | NpgptError], None, None]:
        """Yield each result, or error, as it comes. Reads only as far ahead as keeps MAX_SEQUENCES requests queued."""
        queue, live = iter(requests), dict[RequestState, Key]()
        try:
            while True:
                while len(live) < MAX_SEQUENCES and (entry := next(queue, None)):
                    key, request = entry
                    try:
                        state = self._new_state(request, call=queue)
                    except NpgptError as error:
                        yield key, error
                        continue
                    live[state] = key
                    self._driver.submit(state)
                if not live:
                    return
                self._driver.wait(lambda: any(state.done for state in tuple(live)))
                for state in [state for state in live if state.done]:
                    yield live.pop(state), state.error if isinstance(state.error, NpgptError) else state.result()
        finally:
            self._driver.cancel(live)

    def stats(self) -> Stats:
        return self._driver.scheduler.stats()

    def close(self) -> None:
        """Free the backend. Requests that are under way end with an error."""
        self._driver.close()
        self._finalizer.detach()
