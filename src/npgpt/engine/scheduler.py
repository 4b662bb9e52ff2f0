"""Continuous batching: each step advances every decoding request, and prompts share the rows that are left."""

import time
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from npgpt.backends.cache_layout import PAGE
from npgpt.backends.step import MAX_ROWS, MAX_SEQUENCES, Backend, Output, Pause, Span
from npgpt.engine.cache.coordinator import CacheCoordinator
from npgpt.engine.constraint_budget import ConstraintBudget
from npgpt.engine.drafts.speculator import Speculator
from npgpt.engine.sampling import Scratch
from npgpt.engine.sequence import RequestState, RunningSequence
from npgpt.errors import NpgptError, Unavailable

IDLE_BYTES = 64 << 20  # of pages that no request holds
MAX_OUTPUTS = 64  # rows of logits in a step: the memory that they take stays small
PREFILL_BESIDE_DECODING = 64  # rows a step, so that a long prompt slows other streams and doesn't stall them


class Stats(NamedTuple):
    running: int
    waiting: int
    pages: int
    pages_used: int
    pages_cached: int  # held for reuse by no request
    prompt_tokens: int  # this and the rest are totals since loading
    cached_tokens: int
    generated_tokens: int
    steps: int
    drafted_tokens: int
    accepted_tokens: int


class _Unwanted(Exception):
    """Nobody waits for the step any more."""


class Scheduler:
    """Decides what each step runs, and runs it.

    Requests start in order of arrival. When pages or the machine's memory run out, the youngest is preempted: it gives
    its own up and waits to be computed again, which gives the same bits. The oldest always fits, so it always ends.

    Any thread may `add` and call `stats`. The rest is for the one that holds the step lock.
    """

    def __init__(self, backends: Sequence[Backend], scratch: Scratch, speculator: Speculator | None = None) -> None:
        """`backends` has the model's, and then its draft model's, if there is one."""
        self.backend, self._backends, self._speculator = backends[0], backends, speculator
        self._cache = self._new_cache()
        self._scratch = scratch
        self._budget = ConstraintBudget()
        self._requests: dict[RequestState, None] = {}  # oldest first
        self._running: dict[RequestState, RunningSequence] = {}
        self._dirty = False  # an exception, such as Ctrl-C, may have left the sequences or the pool half changed
        self._prompt_tokens = self._cached_tokens = self._generated_tokens = self._steps = 0
        self._drafted_tokens = self._accepted_tokens = 0

    def add(self, state: RequestState) -> None:
        self._requests[state] = None

    def stats(self) -> Stats:
        pool, running = self._cache.pool, len(self._running)
        return Stats(
            running=running,
            waiting=max(0, len(self._requests) - running),
            pages=sum(group.pages for group in self._cache.groups),
            pages_used=sum(pool.held),
            pages_cached=pool.cached,
            prompt_tokens=self._prompt_tokens,
            cached_tokens=self._cached_tokens,
            generated_tokens=self._generated_tokens,
            steps=self._steps,
            drafted_tokens=self._drafted_tokens,
            accepted_tokens=self._accepted_tokens,
        )

    def step(self) -> None:
        """Run the model once on a batch, and let each of its sequences sample."""
        self._begin_changes()
        batch = self._schedule()
        self._dirty = False
        if not batch:
            return

        def pause() -> None:
            if all(sequence.state.done for sequence in batch):
                raise _Unwanted

        start = time.perf_counter()
        try:
            output = self._run(batch, pause)
        except _Unwanted:
            return
        except NpgptError as error:
            self._dirty = True  # a backend that failed may have lost its cache
            for sequence in batch:
                sequence.state.fail(error)
            return

        self._budget.pay(time.perf_counter() - start)
        self._begin_changes()
        row = 0
        for sequence, span in batch.items():
            state = sequence.state
            generated, drafted, accepted = state.generated, state.drafted_tokens, state.accepted_tokens
            try:
                if not self._budget.is_spent(state):  # or else a later step runs these rows again
                    with self._budget.charging(state):
                        sequence.commit(span, output, row)
            except BaseException as error:
                state.fail_alone(error)
            row += span.wanted
            self._generated_tokens += len(state.transcript.tokens) - generated
            self._drafted_tokens += state.drafted_tokens - drafted
            self._accepted_tokens += state.accepted_tokens - accepted
            if state.done:
                self._remove(state)
        self._steps += 1
        self._dirty = False

    def sweep(self) -> None:
        """Remove the requests that were ended from outside."""
        self._begin_changes()
        for state in list(self._requests):
            if state.done:
                self._remove(state)
        self._dirty = False

    def fail_all(self, message: str) -> None:
        for state in list(self._requests):
            state.fail(Unavailable(message))

    def forget_pages(self) -> None:
        """Start again with an empty cache. Each running sequence is made anew from its request's tokens."""
        self._running = {}
        self._cache = self._new_cache()

    def close(self) -> None:
        for backend in self._backends:
            backend.close()

    def _new_cache(self) -> CacheCoordinator:
        return CacheCoordinator(self._backends, IDLE_BYTES, keeps_longest=True)

    def _run(self, batch: dict[RunningSequence, Span], pause: Pause) -> Output:
        """Run a step. Drafts join it only if all its sequences are generating: beside a prompt, no row is cheap."""
        speculator = self._speculator
        generating = (each.decoding and each.state.generated for each in batch)
        if not (speculator and speculator.wants_turn() and all(generating)):
            return self.backend.step(list(batch.values()), pause)
        drafts = speculator.draft(list(batch), MAX_OUTPUTS - len(batch), self._reserve, pause)
        batch |= {sequence: sequence.span_with_draft(draft) for sequence, draft in drafts.items()}
        start = speculator.clock()
        output = self.backend.step(list(batch.values()), pause)
        speculator.record_step(len(batch), sum(map(len, drafts.values())), speculator.clock() - start)
        return output

    def _reserve(self, sequence: RunningSequence, drafted: int) -> bool:
        """Make room for a draft of this length, if the request can use it and no other would have to give way."""
        if sequence.state.generated + drafted >= sequence.state.request.max_tokens:
            return False
        if sequence.state.is_long(drafted) != sequence.long or not self._budget.book(sequence.state):
            return False
        self._dirty = True
        has_room = self._extend(sequence, sequence.length + drafted, len(self._running) - 1)
        self._dirty = False
        return has_room

    def _begin_changes(self) -> None:
        if self._dirty:
            self._cache.pool.discard()
            self.forget_pages()
        self._dirty = True

    def _schedule(self) -> dict[RunningSequence, Span]:
        for sequence in list(self._running.values()):
            if sequence.state not in self._running:  # preempted just now
                continue
            if sequence.state.done:
                self._remove(sequence.state)
            elif sequence.long != sequence.state.is_long():  # all its keys change, so it starts again
                self._cache.close(self._running.pop(sequence.state).tables)
            else:
                self._grow(sequence)
        self._budget.begin_step(self._running)
        due = [sequence for state, sequence in self._running.items() if self._budget.book(state)]
        batch = {sequence: sequence.span(1, 1) for sequence in due if sequence.decoding}
        rows = PREFILL_BESIDE_DECODING if batch else MAX_ROWS
        wanted = MAX_OUTPUTS - len(batch)
        prefilling = (sequence for sequence in due if sequence not in batch)
        headless = not batch  # while no span needs logits, outputs are small, and any number may be wanted
        while rows and (wanted > 0 or headless) and (prompt := next(prefilling, None) or self._admit()):
            reader = prompt.state.request.reader
            headless = headless and reader is not None and not reader.need
            if wanted <= 0 and not headless:
                break
            span = batch[prompt] = prompt.span(rows, rows if headless else wanted)
            rows -= len(span.inputs)
            wanted -= span.wanted
        return batch

    def _grow(self, sequence: RunningSequence) -> None:
        """Give a sequence the pages for its next step, preempting the youngest until it can. That may be itself."""
        while sequence.state in self._running:
            if self._extend(sequence, sequence.length):
                return
            self._cache.close(self._running.popitem()[1].tables)

    def _extend(self, sequence: RunningSequence, length: int, spare: int = 0) -> bool:
        """Give a sequence the pages for `length` slots, if the budget and the machine have them."""
        return self._cache.extend(sequence.tables, sequence.filled, length, spare, alone=len(self._running) == 1)

    def _admit(self) -> RunningSequence | None:
        """Start the oldest request that waits, if it fits."""
        if len(self._running) in (len(self._requests), MAX_SEQUENCES):
            return None
        for state in list(self._requests):
            state.end_if_only_read()
            if state.done and state not in self._running:
                self._remove(state)
            elif state not in self._running:
                return self._start(state)
        return None

    def _start(self, state: RequestState) -> RunningSequence | None:
        """Give a request pages for all its tokens, cached ones first, if each running one can still grow a page."""
        cache, length = self._cache, state.prefix_rows + state.length
        reusable = state.first_wanted // PAGE if state.request.reuse else 0
        tables = cache.open(partial(state.page_key, long=state.is_long()), reusable, length, len(self._running))
        if tables is None:
            return None
        sequence = None
        try:
            if cache.extend(tables, tables.cached[0], length, alone=not self._running):
                with self._budget.charging(state):  # one that was preempted takes all its tokens again
                    sequence = self._running[state] = RunningSequence(state, cache, tables, self._scratch)
        except BaseException as error:
            state.fail_alone(error)
        if sequence is None:
            cache.close(tables)
            return None
        if self._speculator:
            self._speculator.wake()
        if state.cached_tokens is None:
            state.cached_tokens = sequence.filled
            self._cached_tokens += sequence.filled
            self._prompt_tokens += len(state.request.prompt)
        return sequence

    def _remove(self, state: RequestState) -> None:
        del self._requests[state]
        if sequence := self._running.pop(state, None):
            self._cache.close(sequence.tables)
