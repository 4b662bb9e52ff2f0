"""Continuous batching: each step advances every decoding request, and prompts share the rows that are left."""

import time
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import FIRST_COMPLETED, wait
from functools import partial
from itertools import accumulate, chain
from typing import NamedTuple

from npgpt.backends.step import MAX_PROVISIONAL, MAX_ROWS, Backend, Need, Output, Pause, Span
from npgpt.engine.branches import BranchingSequence
from npgpt.engine.cache.coordinator import CacheCoordinator, Prefixes
from npgpt.engine.constraint_budget import ConstraintBudget
from npgpt.engine.drafts.speculator import Speculator
from npgpt.engine.policy import share_rows, share_whole
from npgpt.engine.queue import RequestQueue
from npgpt.engine.request import Request
from npgpt.engine.sampling import Scratch
from npgpt.engine.sequence import RunningSequence
from npgpt.engine.state import RequestState
from npgpt.errors import NpgptError

MAX_OUTPUTS = 64  # rows of logits in a step: the memory that they take stays small
_ENCODER_ROWS = 512  # that its texts share. More would gain nothing, and a new request would wait longer
_DISK_SECONDS = 0.005  # that a step waits for pages from disk, when it has nothing to run

Branches = dict[BranchingSequence, list[Span]]


class Stats(NamedTuple):
    running: int
    waiting: int
    pages: int
    pages_used: int
    pages_cached: int  # held for reuse by no request
    prompt_tokens: int = 0  # this and the rest are totals since loading
    cached_tokens: int = 0
    disk_tokens: int = 0  # of the cached ones
    generated_tokens: int = 0
    steps: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0


class _Unwanted(Exception):
    """Nobody waits for the step any more."""


class Scheduler:
    """Puts each step together, and runs it. Any thread may call `stats`; the rest needs the step lock."""

    def __init__(
        self, backends: Sequence[Backend], prefixes: Prefixes, scratch: Scratch, speculator: Speculator | None = None
    ) -> None:
        """`backends` has the model's, and then its draft model's, if there is one."""
        self.backend, self._backends, self._prefixes = backends[0], backends, prefixes
        self._speculator, self._budget, self._draw = speculator, ConstraintBudget(), scratch.draw
        self.queue = RequestQueue(CacheCoordinator(backends, prefixes), scratch, self._budget)
        self._totals = self.queue.totals
        self._dirty = False  # an exception, such as Ctrl-C, may have left the sequences or the pool half changed

    def stats(self) -> Stats:
        queue, cache, running = self.queue, self.queue.cache, len(self.queue.running)
        return Stats(
            running=running,
            waiting=max(0, len(queue.requests) - running),
            pages=sum(group.pages for group in cache.groups),
            pages_used=sum(cache.pool.held),
            pages_cached=cache.pool.cached,
            **self._totals,
        )

    def step(self) -> None:
        """Run the model once on a batch, and let each of its sequences sample."""
        try:
            self._step()
        except NpgptError as error:  # a pipeline has lost a stage, whose pages were to be read or written
            for state in self.queue.running:
                state.fail(error)

    def _step(self) -> None:
        self._begin_changes()
        batch, branches = self._schedule()
        self._dirty = False
        if not batch and not branches:
            wait([load.pending[0] for load in self.queue.loads.values()], _DISK_SECONDS, FIRST_COMPLETED)
            return

        start = time.perf_counter()
        output = self._attempt(partial(self._run, batch, branches), [each.state for each in chain(batch, branches)])
        if output is None:
            return

        self._budget.pay(time.perf_counter() - start)
        self._begin_changes()
        rows = list(accumulate([span.wanted for span in batch.values()], initial=0))
        choices = list(map(RunningSequence.choice, batch, batch.values(), rows))
        drawn = iter(self._draw(output.logits, [*filter(None, choices)]) if output.logits is not None else ())
        for (sequence, span), row, choice in zip(batch.items(), rows, choices, strict=False):
            state, length = sequence.state, len(sequence.tokens)
            try:
                if not state.request.constraint:
                    sequence.commit(span, output, row, next(drawn) if choice else None)
                elif not self._budget.is_spent(state):  # or else a later step runs these rows again
                    with self._budget.charging(state):
                        sequence.commit(span, output, row)
            except BaseException as error:
                state.fail_alone(error)
            self._totals["generated_tokens"] += (generated := len(sequence.tokens) - length)
            if generated > 1:
                self._totals["accepted_tokens"] += generated - 1
            if state.done:
                self.queue.finish(sequence)
        if branches:
            self._commit_branches(branches, output, rows[-1])
        self._totals["steps"] += 1
        self._dirty = False

    def sweep(self, wanted: Sequence[int]) -> None:
        """Remove the requests that were ended from outside, and free idle pages for each size that is `wanted`."""
        self._begin_changes()
        self.queue.remove_ended()
        for size in wanted:
            self.queue.cache.relieve(size)
        self._dirty = False

    def restart_in_child(self) -> None:
        """Drop what belongs to the process that forked this one."""
        self.queue.fail_all("this request belongs to the process that forked this one; make it again")
        self.queue.restart(CacheCoordinator(self._backends, self._prefixes))
        if self._prefixes.store:
            self._prefixes.store.restart()

    def close(self) -> None:
        if self._prefixes.store:
            self._prefixes.store.close()
        for backend in self._backends:
            backend.close()

    def _attempt(self, run: Callable[[Pause], Output], states: Collection[RequestState]) -> Output | None:
        """Run a step for these requests. Returns None if all of them have ended meanwhile, or have failed with it."""

        def pause() -> None:
            if all(state.done or state.overdue for state in states):
                raise _Unwanted

        try:
            return run(pause)
        except _Unwanted:
            return None
        except NpgptError as error:
            self._dirty = True  # a backend that failed may have lost its cache
            for state in states:
                state.fail(error)
            return None

    def _commit_branches(self, branches: Branches, output: Output, row: int) -> None:
        assert output.logits is not None
        for sequence, spans in branches.items():
            end = row + sum(span.wanted for span in spans)
            try:
                sequence.commit_branches(output.logits[row:end])
            except BaseException as error:
                sequence.state.fail_alone(error)
            row = end
            if sequence.state.done:
                self.queue.finish(sequence)

    def _run(self, batch: dict[RunningSequence, Span], branches: Branches, pause: Pause) -> Output:
        """Run a step. Drafts join it only if all its sequences are generating: beside a prompt, no row is cheap."""
        speculator = self._speculator
        generating = (each.decoding and each.state.generated for each in batch)
        if branches or not (speculator and speculator.wants_turn() and all(generating)):
            return self.backend.step(list(chain(batch.values(), *branches.values())), pause)
        drafts = speculator.draft(list(batch), MAX_OUTPUTS - len(batch), self._reserve, pause)
        batch |= {sequence: sequence.span_with_draft(draft) for sequence, draft in drafts.items()}
        start = speculator.clock()
        output = self.backend.step(list(batch.values()), pause)
        drafted = sum(map(len, drafts.values()))
        speculator.record_step(len(batch), drafted, speculator.clock() - start)
        self._totals["drafted_tokens"] += drafted
        return output

    def _reserve(self, sequence: RunningSequence, drafted: int) -> bool:
        """Make room for a draft of this length, if the request can use it and no other would have to give way."""
        if sequence.state.generated + drafted >= sequence.state.request.max_tokens:
            return False
        if drafted > MAX_PROVISIONAL and (sequence.cache.recurrent or sequence.cache.draft_recurrent):
            return False
        if sequence.state.is_long(drafted) != sequence.long or not self._budget.book(sequence.state):
            return False
        self._dirty = True
        has_room = self.queue.extend(sequence, sequence.length + drafted, len(self.queue.running) - 1)
        self._dirty = False
        return has_room

    def _begin_changes(self) -> None:
        if self._dirty:
            self.queue.cache.pool.discard()
            self.queue.restart(CacheCoordinator(self._backends, self._prefixes))
        self._dirty = True

    def _schedule(self) -> tuple[dict[RunningSequence, Span], Branches]:
        starts = self.queue.starts
        self.queue.refresh()
        if self._speculator and self.queue.starts > starts:
            self._speculator.wake()
        self._budget.begin_step(self.queue.running)
        running, loading = self.queue.running, self.queue.loads
        due = [each for state, each in running.items() if each not in loading and self._budget.book(state)]
        batch = {sequence: sequence.decoding_span() for sequence in due if sequence.decoding}
        if len(batch) == len(due):
            return batch, {}
        forked = {each.state: each for each in due if isinstance(each, BranchingSequence) and each.branches}
        sizes = {state: sequence.outputs for state, sequence in forked.items()}
        room = MAX_OUTPUTS - (len(due) - len(forked))  # each other needs a row
        turn, is_second = divmod(self._totals["steps"], 2)
        chosen = share_whole(sizes, room, turn)
        if chosen and sizes[chosen[0]] > room:  # too many branches to go beside the others, so each has a step in turn
            if is_second:
                return {}, {forked[chosen[0]]: forked[chosen[0]].branch_spans()}
            chosen = []
        outputs = len(batch) + sum(sizes[state] for state in chosen)
        prompts = [sequence for sequence in due if sequence not in batch and sequence.state not in forked]
        shares = share_rows(prompts, beside_decoding=bool(outputs))
        readers = [sequence.state.request.reader for sequence in shares]
        headless = not outputs and all(reader and not reader.need for reader in readers)  # its outputs are small
        spare = max(0, MAX_OUTPUTS - outputs - len(shares))  # beyond one for each
        for sequence, rows in shares.items():
            batch[sequence] = sequence.span(rows, rows if headless else 1 + spare)
            spare -= max(0, batch[sequence].wanted - 1)
        return batch, {forked[state]: forked[state].branch_spans() for state in chosen}


class EncoderScheduler(Scheduler):
    """An encoder reads a text whole, in one step, and keeps nothing of it. So no request is ever `running`."""

    def __init__(self, backend: Backend, scratch: Scratch, context: int) -> None:
        super().__init__([backend], Prefixes(), scratch)
        self._rows = max(MAX_ROWS, min(context, _ENCODER_ROWS))

    def step(self) -> None:
        self.queue.time_out()
        self.queue.remove_ended()
        sizes = {state: len(state.request.prompt) for state in list(self.queue.requests)}
        states = share_whole(sizes, self._rows, self._totals["steps"])
        spans = [_whole_span(state.request) for state in states]
        if not spans or (output := self._attempt(partial(self.backend.step, spans), states)) is None:
            return
        for state, end in zip(states, accumulate(map(sizes.__getitem__, states)), strict=True):
            try:
                if reader := state.request.reader:
                    reader.read(reader.first, output, slice(end - sizes[state] + reader.first, end))
            except BaseException as error:
                state.fail_alone(error)
            self._totals["prompt_tokens"] += sizes[state]
            state.unread = state.prompt_read = sizes[state]
            state.end_if_only_read()
            self.queue.remove(state)
        self._totals["steps"] += 1


def _whole_span(request: Request) -> Span:
    ids, need = request.prompt, request.reader.need if request.reader else Need.HIDDEN
    return Span(ids, 0, 0, (), len(ids), need, adapter=request.adapter, steer=request.steer, second=request.second)
