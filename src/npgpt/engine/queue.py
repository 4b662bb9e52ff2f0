"""The engine's requests: which wait, and which run and hold cache pages."""

from collections import Counter
from typing import NamedTuple

from npgpt.backends.cache_layout import PAGE
from npgpt.backends.step import MAX_SEQUENCES
from npgpt.engine.branches import SearchSequence, TailsSequence
from npgpt.engine.cache.coordinator import LEAST_SHARED, CacheCoordinator
from npgpt.engine.cache.disk import PrefixLoad
from npgpt.engine.cache.keys import common_length
from npgpt.engine.cache.kinds import PageTables
from npgpt.engine.constraint_budget import ConstraintBudget
from npgpt.engine.policy import Shares
from npgpt.engine.sampling import Scratch
from npgpt.engine.sequence import RunningSequence
from npgpt.engine.state import RequestState
from npgpt.errors import ContextTooLong, Unavailable

PATIENCE = 256  # rounds of admission for which a request that doesn't fit lets smaller ones go before it


class _Leader(NamedTuple):
    """A sequence that is computing the first tokens of a request that waits."""

    sequence: RunningSequence
    shared: int  # tokens


class RequestQueue:
    """Admits and preempts, in the order that policy.py gives.

    A sequence that is preempted gives its pages up and waits to be computed again, which gives the same bits. One
    sequence alone always fits, so all end. Any thread may `add`; the rest is for the one that holds the step lock.
    """

    def __init__(self, cache: CacheCoordinator, scratch: Scratch, budget: ConstraintBudget) -> None:
        self._scratch, self._budget = scratch, budget
        self.requests: dict[RequestState, None] = {}  # oldest first
        self.totals = Counter[str]()  # since loading, by their names in `Stats`
        self.starts = 0
        self._has_deadlines = False
        self.restart(cache)

    def restart(self, cache: CacheCoordinator) -> None:
        """Go on with an empty cache. Each running sequence is made anew from its request's tokens."""
        self.cache = cache
        self.running: dict[RequestState, RunningSequence] = {}
        self.loads: dict[RunningSequence, PrefixLoad] = {}  # of those that wait for pages from disk
        self._leaders: dict[RequestState, _Leader] = {}
        self._blocked = Counter[RequestState]()  # how often each has failed to fit

    def add(self, state: RequestState) -> None:
        self._has_deadlines |= state.request.deadline is not None
        self.requests[state] = None

    def fail_all(self, message: str) -> None:
        for state in list(self.requests):
            state.fail(Unavailable(message))

    def refresh(self) -> None:
        """Give each running sequence the pages for its next step, and start those that there is room for."""
        self.time_out()
        for sequence in list(self.running.values()):
            if sequence.state not in self.running:  # preempted just now
                continue
            if sequence.state.done:
                self.remove(sequence.state)
            elif sequence.long != sequence.state.is_long():  # all its keys change, so it starts again
                self._preempt(sequence.state)
            elif sequence in self.loads:
                self._load(sequence)
                self._grow(sequence)
            elif sequence.length > sequence.tables.room:
                self._grow(sequence)
        if len(self.running) < len(self.requests):
            self._admit()

    def remove_ended(self) -> None:
        for state in [state for state in list(self.requests) if state.done]:
            self.remove(state)

    def finish(self, sequence: RunningSequence) -> None:
        """Remove a sequence that has ended. Those that waited for it start first, while it still holds its pages."""
        for state, leader in list(self._leaders.items()):
            if leader.sequence is sequence and len(self.running) <= MAX_SEQUENCES and not state.done:
                self._start(state)
        self.remove(sequence.state)

    def remove(self, state: RequestState) -> None:
        del self.requests[state]
        self._leaders.pop(state, None)
        self._blocked.pop(state, None)
        if state in self.running:
            self._preempt(state)

    def extend(self, sequence: RunningSequence, length: int, spare: int = 0) -> bool:
        """Give a sequence the pages for `length` slots, if the budget and the machine have them."""
        return sequence.extend(length, spare, alone=len(self.running) == 1)

    def time_out(self) -> None:
        if not self._has_deadlines:
            return
        for state in [state for state in list(self.requests) if state.overdue and not state.done]:
            try:
                no_pages = PageTables([], [], [0], set())
                (self.running.get(state) or RunningSequence(state, self.cache, no_pages, self._scratch)).time_out()
            except BaseException as error:
                state.fail_alone(error)
            self.remove(state)

    def _load(self, sequence: RunningSequence) -> None:
        """Give a sequence the pages that have come from disk."""
        load = self.loads[sequence]
        for parts in load.take():
            self._grow(sequence)
            if sequence not in self.loads:
                return
            place = sequence.filled // PAGE
            self.cache.restore(sequence.tables, sequence.keys, place, parts)
            sequence.filled = (place + 1) * PAGE
            if self.cache.resumes(parts):
                self.totals["disk_tokens"] += self._count_cached(sequence)
        if not load.pending:
            sequence.tables.resumptions.add(PAGE * (sequence.filled // PAGE + len(load.unusable)))
            del self.loads[sequence]

    def _grow(self, sequence: RunningSequence) -> None:
        """Give a sequence the pages for its next step, preempting others until it can. It may have to go itself."""
        while sequence.state in self.running and not self.extend(sequence, sequence.length):
            if len(self.running) == 1:
                sequence.state.fail(ContextTooLong("the KV cache can't hold this request's branches; raise kv_memory"))
            self._preempt(Shares(self.running).victim())

    def _admit(self) -> None:
        """Start waiting requests, those with the smallest shares first."""
        waiting: dict[RequestState, None] = {}
        for state in list(self.requests):
            if state not in self.running:
                state.end_if_only_read()
                if state.done:
                    self.remove(state)
                elif not self._follows(state):
                    waiting[state] = None
        blocked = None  # the share of a request that doesn't fit. One with a larger share may not go before it
        while waiting:
            shares = Shares(self.running)
            for state in sorted(waiting, key=shares.of):
                if blocked is not None and shares.of(state) > blocked:
                    return
                del waiting[state]
                if self._finds_leader(state):
                    continue
                if self._start_fairly(state):
                    break  # the shares have changed
                blocked = shares.of(state)
                self._blocked[state] += 1
                if len(self.running) == MAX_SEQUENCES or self._blocked[state] > PATIENCE:
                    return

    def _follows(self, state: RequestState) -> bool:
        """Whether a request is still waiting for its leader."""
        leader = self._leaders.get(state)
        return leader is not None and self._runs(leader.sequence) and leader.sequence.filled < leader.shared

    def _runs(self, sequence: RunningSequence) -> bool:
        return self.running.get(sequence.state) is sequence

    def _finds_leader(self, state: RequestState) -> bool:
        """Have a request wait, if a running sequence is about to compute the tokens that it would start with."""
        prompt, keys = state.request.prompt, state.keys
        for sequence in self.running.values():
            other, ahead = sequence.state.request, slice(sequence.filled, sequence.filled + LEAST_SHARED)
            alike = other.reuse and sequence.keys(-1) == keys(-1)
            if alike and ahead.stop <= state.reusable and prompt[ahead] == other.prompt[ahead]:
                shared = min(state.reusable, common_length(prompt, other.prompt))
                known = max(sequence.filled, PAGE * self.cache.hit(keys, shared // PAGE))
                if shared - known >= LEAST_SHARED:
                    self._leaders[state] = _Leader(sequence, shared)
                    sequence.tables.resumptions |= {shared, shared - shared % PAGE}
                    return True
        return False

    def _start_fairly(self, state: RequestState) -> bool:
        """Start a request, if there is room or others have more than their share."""
        while len(self.running) >= MAX_SEQUENCES or not self._start(state):
            if (victim := Shares(self.running).victim_for(state)) is None:
                return False
            self._preempt(victim)
        return True

    def _start(self, state: RequestState) -> bool:
        """Give a request pages for all its tokens, cached ones first, if each running one can still grow a page."""
        if (leader := self._leaders.get(state)) and self._runs(leader.sequence):
            leader.sequence.offer(leader.shared)
        cache, length = self.cache, state.prefix_rows + state.length
        tables = cache.open(state.keys, state.reusable, length, len(self.running))
        if tables is None:
            return False
        if not cache.extend(tables, tables.cached[0], length, alone=not self.running):
            cache.close(tables)
            return False
        self._leaders.pop(state, None)
        self._blocked.pop(state, None)
        try:
            with self._budget.charging(state):  # one that was preempted takes all its tokens again
                request = state.request
                kind = SearchSequence if request.branch else TailsSequence if request.tails else RunningSequence
                sequence = kind(state, cache, tables, self._scratch)
            if load := cache.load(tables, state.keys, range(sequence.filled // PAGE, state.reusable // PAGE)):
                self.loads[sequence] = load
        except BaseException as error:
            state.fail_alone(error)
            cache.close(tables)
            self.remove(state)
            return True
        self.running[state] = sequence
        self.starts += 1
        if state.cached_tokens is None:
            state.cached_tokens = 0
            self.totals["prompt_tokens"] += len(state.request.prompt)
        self._count_cached(sequence)
        return True

    def _count_cached(self, sequence: RunningSequence) -> int:
        """Note the tokens of its prompt that a sequence has got without computing them, now or before a preemption."""
        state = sequence.state
        new = max(0, min(sequence.filled, len(state.request.prompt)) - state.prompt_read)
        state.prompt_read += new
        state.cached_tokens = (state.cached_tokens or 0) + new
        self.totals["cached_tokens"] += new
        return new

    def _preempt(self, state: RequestState) -> None:
        sequence = self.running.pop(state)
        if not self.loads.pop(sequence, None):  # or else its pages may be ahead of its state
            sequence.offer(sequence.filled)
        sequence.close()
