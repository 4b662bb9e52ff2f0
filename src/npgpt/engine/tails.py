"""A request that reads each of many given ways to go on from its prompt, which it reads once."""

import numpy as np

from npgpt.backends.step import Span
from npgpt.engine.branches import BranchingSequence
from npgpt.engine.cache.kinds import PageTables
from npgpt.engine.request import Chunk

_ROWS = 32  # half of a step's rows of logits: other requests have the rest


class TailsSequence(BranchingSequence):
    """Each step has the next few tokens of the tails, in their order. A tail is a branch while it is read.

    After a preemption it goes on from the start of the first tail that is unfinished.
    """

    _parts: tuple[tuple[int, range], ...] = ()  # of each branch: its tail, and the places in it that the step has

    @property
    def outputs(self) -> int:
        return sum(len(places) for _, places in self._parts)

    def branch_spans(self) -> list[Span]:
        tails = self._request.tails
        assert tails
        return [
            self._branch_span(tables, tails.ids[tail][places.start : places.stop], places.start)
            for tables, (tail, places) in zip(self.branches, self._parts, strict=True)
        ]

    def commit_branches(self, logits: np.ndarray) -> None:
        tails = self._request.tails
        assert tails
        if not self.branches:
            tails.take(None, 0, logits)
        unfinished, start = list[PageTables](), 0
        for tables, (tail, places) in zip(self.branches, self._parts, strict=True):
            tails.take(tail, places.start, logits[: len(places)])
            logits = logits[len(places) :]
            if self._recurrent:
                self._recurrent.advance(tables, self.filled + places.stop)
            if places.stop == len(tails.ids[tail]):
                self.state.tails_read = tail + 1
            else:  # only the last can be
                unfinished, start = [tables], places.stop
        finished, self.branches = self.branches[: len(self.branches) - len(unfinished)], unfinished
        for tables in finished:
            self.cache.close(tables)
        self._plan(start)

    def extend(self, length: int, spare: int, alone: bool) -> bool:
        if not self.branches:
            return super().extend(length, spare, alone)
        for ready, (tables, (_, places)) in enumerate(zip(self.branches, self._parts, strict=True)):
            if not self.cache.extend(tables, self.filled + places.start, self.filled + places.stop, spare, alone):
                if ready:  # the others wait for a later step
                    self._parts = self._parts[:ready]
                    while len(self.branches) > ready:
                        self.cache.close(self.branches.pop())
                return bool(ready)
        return True

    def _plan(self, start: int) -> None:
        """Choose the next step's tokens, from this place in the first tail that is unfinished."""
        tails = self._request.tails
        assert tails
        self._parts, rows = (), _ROWS
        for tail in range(self.state.tails_read, len(tails.ids)):
            if not (places := range(start, min(len(tails.ids[tail]), start + rows))):
                break
            if not start:
                self.branches.append(self.cache.fork(self.tables))
            self._parts += ((tail, places),)
            start, rows = 0, rows - len(places)
        if not self._parts:
            self.state.transcript.add(Chunk("", [], "stop"))
        self.tables.room = 0  # so that the queue calls `extend`
