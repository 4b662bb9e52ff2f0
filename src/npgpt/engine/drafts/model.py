"""Guesses that a network makes: when they are worth its steps, and a smaller model as that network."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Generic, TypeVar
from weakref import WeakKeyDictionary

import numpy as np

from npgpt.backends.cache_layout import PAGE
from npgpt.backends.ops import ModelDims
from npgpt.backends.step import MAX_ROWS, Backend, Span
from npgpt.engine.drafts.costs import Costs, Estimate
from npgpt.engine.drafts.speculator import Guess, Record, StepDrafts
from npgpt.engine.sequence import RunningSequence
from npgpt.errors import BadCheckpoint

_PRIORS = 0.25, 0.35, 0.57, 0.76, 0.92, 0.99  # by the model's confidence, in fifths
_OVERALL_PRIOR = 0.7
_FEW_BEHIND = 2  # tokens
_EXPLORING = 0.015  # the share of the time that may go to guesses that seem not to pay, so that it learns if they do


class Progress(Record):
    def __init__(self, known: int, chances: Sequence[Estimate]) -> None:
        super().__init__(chances)
        self.known = known  # of the sequence's own tokens, those that are in the cache
        self.ahead: list[int] = []  # the guesses that follow them there


Kept = TypeVar("Kept", bound=Progress)


class NetworkDrafter(ABC, Generic[Kept]):
    """It reads a sequence only when it is asked to guess, so it costs nothing while drafts don't pay."""

    def __init__(self, backend: Backend, share: float, clock: Callable[[], float] = time.perf_counter) -> None:
        """`share` is that of the main model's time which a step should take."""
        self._backend, self._share, self._clock = backend, share, clock
        self._records = WeakKeyDictionary[RunningSequence, Kept]()
        self._usual = Estimate(_OVERALL_PRIOR, weight=4, memory=300)  # the chance of a guess, over all sequences
        # Confidence means much the same in any text, but not at any temperature. So the first are for greedy requests.
        self._chances = [[Estimate(prior, weight=4, memory=100) for prior in _PRIORS] for _ in range(2)]
        self._saving_since = clock()  # the time for exploring
        self._step_costs = dict[Costs, Estimate]()

    @abstractmethod
    def _begin(self, sequence: RunningSequence, chances: Sequence[Estimate]) -> Kept | None:
        """A record for a new sequence, if there is room for one."""

    @abstractmethod
    def _next_span(self, sequence: RunningSequence, draft: list[int], rows: int) -> Span | None:
        """At most so many rows, toward the token after a sequence and its draft. It wants a row if it gets there."""

    @abstractmethod
    def _commit(self, sequence: RunningSequence, draft: list[int], span: Span, hidden: np.ndarray) -> None:
        """Go on from a step that ran `span`."""

    def chance(self, sequence: RunningSequence) -> float:
        if not (record := self._records.get(sequence)):
            if not (record := self._begin(sequence, self._chances[sequence.state.request.sampling.temperature > 0])):
                return 0
            self._records[sequence] = record
        record.overall.prior = self._usual.value
        for is_right in record.learn(sequence.tokens):
            self._usual.add(is_right)
        return record.overall.value

    def propose(self, sequences: Sequence[RunningSequence], step: StepDrafts) -> None:
        """Run the model a token at a time, for as long as its next guesses are likely to pay for its step."""
        records, cost = self._records, self._step_cost(step.costs)
        cost.fade()

        def profit(sequence: RunningSequence) -> float:
            return step.chances[sequence] * records[sequence].overall.value - step.least_chance

        exploring = True  # for the first guess alone
        while sequences := [each for each in sequences if (exploring or profit(each) > 0) and step.has_room(each)]:
            start, plain_seconds = self._clock(), step.costs.plain_seconds
            loss = cost.value - sum(max(0, profit(each)) for each in sequences) / step.rate
            if loss >= 0 and not (exploring and 0 < loss * plain_seconds < _EXPLORING * (start - self._saving_since)):
                return
            behind = max(len(each.tokens) - records[each].known for each in sequences)
            guesses, exploring = self._guess(sequences, step), False
            seconds = self._clock() - start
            if behind <= _FEW_BEHIND and plain_seconds:
                cost.add(min(seconds / plain_seconds, 1))
            catching_up = max(0, seconds - cost.value * plain_seconds) if loss >= 0 else 0
            self._saving_since = start + catching_up / _EXPLORING
            step.cost += cost.value
            sequences = [each for each, guess in guesses if step.offer(each, guess.token, records[each].note(guess))]

    def _step_cost(self, costs: Costs) -> Estimate:
        """As a share of the larger model's step, at one size of batch."""
        return self._step_costs.setdefault(costs, Estimate(self._share, weight=2, memory=200))

    def _guess(self, sequences: Sequence[RunningSequence], step: StepDrafts) -> list[tuple[RunningSequence, Guess]]:
        """Guess the token after each sequence and its draft, unless it has more to catch up on than one step holds."""
        spans, rows = dict[RunningSequence, Span](), MAX_ROWS
        for sequence in sequences:
            if rows and (span := self._next_span(sequence, step.drafts[sequence], rows)):
                spans[sequence] = span
                rows -= len(span.inputs)
        if not spans:
            return []
        output, row, guesses = self._backend.step(list(spans.values()), step.pause), 0, []
        assert output.logits is not None
        for sequence, span in spans.items():
            draft = step.drafts[sequence]
            self._commit(sequence, draft, span, output.hidden[row : row + span.wanted])
            if span.wanted:
                with suppress(BadCheckpoint):  # logits that are not finite are no fault of the request's
                    token, confidence = sequence.sampler.guess(output.logits[row], len(draft))
                    guesses.append((sequence, Guess(token, int(5 * min(confidence + 0.02, 1)))))
                row += 1
        return guesses


class ModelDrafter(NetworkDrafter[Progress]):
    """A smaller model. Its cache is the last groups of each sequence's."""

    def __init__(
        self, backend: Backend, dims: ModelDims, share: float, clock: Callable[[], float] = time.perf_counter
    ) -> None:
        super().__init__(backend, share, clock)
        self._dims = dims

    def _begin(self, sequence: RunningSequence, chances: Sequence[Estimate]) -> Progress:
        return Progress(sequence.tables.cached[-1], chances)

    def _commit(self, sequence: RunningSequence, draft: list[int], span: Span, hidden: np.ndarray) -> None:
        record, end = self._records[sequence], span.slot + len(span.inputs)
        known = min(end, len(sequence.tokens))
        if recurrent := sequence.cache.draft_recurrent:
            recurrent.commit(sequence.tables, span)
        sequence.publish(range(min(span.slot, record.known) // PAGE, known // PAGE), draft=True)
        record.known, record.ahead = known, draft[: end - known]

    def _next_span(self, sequence: RunningSequence, draft: list[int], rows: int) -> Span | None:
        if len(sequence.tokens) + len(draft) > (self._dims.short_context or self._dims.context):
            return None
        tokens, record = sequence.tokens, self._records[sequence]
        start = record.known
        for guess, token in zip(record.ahead, [*tokens[start : start + len(record.ahead)], *draft], strict=False):
            if guess != token:
                break
            start += 1
        start = min(start, len(tokens) + len(draft) - 1)
        tables, recurrent = sequence.tables, sequence.cache.draft_recurrent
        if recurrent:
            start = start and max(start, recurrent.settled(tables))  # after Ctrl-C, the record may be behind
            rows = min(rows, tables.next_snapshot(start) - start)
        missing = [*tokens[start : start + rows + 1], *draft[max(0, start - len(tokens)) :]]
        inputs = [token if token < self._dims.vocab else 0 for token in missing[:rows]]  # the other head may be wider
        provisional = max(0, start + len(inputs) + 1 - len(tokens))  # with the last token, which may be run again
        state = recurrent.state(tables, start, provisional) if recurrent else None
        pages = tables.pages[-len(self._backend.groups) :]
        return Span(inputs, start, start, pages, wanted=int(len(missing) <= rows), state=state)
