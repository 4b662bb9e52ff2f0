"""Requests whose prompt, which is read once, goes on in several ways: a search's beams, or given tails."""

from abc import ABC, abstractmethod
from array import array
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from npgpt.backends.step import Need, Output, Span
from npgpt.engine.cache.kinds import PageTables
from npgpt.engine.request import MAX_BRANCHES, Chunk
from npgpt.engine.sequence import RunningSequence
from npgpt.system.checks import check_int

_TAIL_ROWS = 32  # half of a step's rows of logits: other requests have the rest


class _Branch(NamedTuple):
    tables: PageTables
    depth: int  # the tokens that it has run since the prompt
    ids: Sequence[int]  # that the next step runs

    @property
    def end(self) -> int:
        return self.depth + len(self.ids)


class BranchingSequence(RunningSequence, ABC):
    """Its own tables hold the prompt. Each branch shares them, and has a span in each later step."""

    branches: Sequence[_Branch] = ()

    @abstractmethod
    def _next_branches(self, logits: np.ndarray) -> list[_Branch]:
        """The branches of the next step, or none if it has ended the request."""

    @property
    def outputs(self) -> int:
        """The rows of its branches in the next step."""
        return sum(len(branch.ids) for branch in self.branches)

    def branch_spans(self) -> list[Span]:
        return [self._branch_span(*branch) for branch in self.branches]

    def _branch_span(self, tables: PageTables, depth: int, ids: Sequence[int]) -> Span:
        request, recurrent, slot = self._request, self._recurrent, self.filled + depth
        own = self.long, recurrent.state(tables, slot) if recurrent else None, request.adapter, request.steer
        return Span(array("i", ids), slot, len(self.tokens) + depth, tables.pages, len(ids), Need.LOGITS, *own)

    def commit_branches(self, logits: np.ndarray) -> None:
        """Go on from a step that gave the rows of its branches, or else the prompt's last."""
        if self._recurrent:
            for branch in self.branches:
                self._recurrent.advance(branch.tables, self.filled + branch.end)
        self._set_branches(self._next_branches(logits))
        self.tables.room = 0  # so that the queue calls `extend`

    def extend(self, length: int, spare: int, alone: bool) -> bool:
        if not self.branches:
            return super().extend(length, spare, alone)
        for ready, branch in enumerate(self.branches):
            start, end = self.filled + branch.depth, self.filled + branch.end
            if branch.tables.room < end and not self.cache.extend(branch.tables, start, end, spare, alone):
                if not (ready and self._request.tails):
                    return False
                self._set_branches(self.branches[:ready])  # the other tails wait for a later step
                break
        return True

    def close(self) -> None:
        self._set_branches(())
        super().close()

    def _set_branches(self, branches: Sequence[_Branch]) -> None:
        kept = {branch.tables for branch in branches}
        for branch in self.branches:
            if branch.tables not in kept:
                self.cache.close(branch.tables)
        self.branches = branches

    def _sample(self, output: Output, row: int, drawn: int | None = None) -> int:
        assert output.logits is not None
        self.commit_branches(output.logits[row : row + 1])
        return -1


class SearchSequence(BranchingSequence):
    """Its request chooses each step's branches. After a preemption it makes them again, from `state.branchings`."""

    def _next_branches(self, logits: np.ndarray) -> list[_Branch]:
        state, request, depth = self.state, self._request, self.branches[0].end if self.branches else 0
        if depth == len(state.branchings):
            assert request.branch
            given = request.branch(depth, logits)
            if not given or depth + 1 == request.max_tokens:
                state.transcript.add(Chunk("", [], "length" if given else "stop"))
                return []
            check_int("the number of branches", len(given), 1, MAX_BRANCHES)
            for row, token in given:
                check_int("a branch", row, 0, len(logits) - 1)
                check_int("an id", token, 0, logits.shape[1] - 1)
            state.branchings.append(list(given))
        parents = [branch.tables for branch in self.branches] or [self.tables]
        childless = dict(enumerate(parents)) if depth else {}  # a first child takes over its parent branch's tables
        return [
            _Branch(childless.pop(row) if row in childless else self.cache.fork(parents[row]), depth, [token])
            for row, token in state.branchings[depth]
        ]


class TailsSequence(BranchingSequence):
    """Each step has the next few tokens of the tails, in their order. A tail is a branch while it is read.

    After a preemption it goes on from the start of the first tail that is unfinished.
    """

    def _next_branches(self, logits: np.ndarray) -> list[_Branch]:
        state, tails = self.state, self._request.tails
        assert tails
        if not self.branches:
            tails.take(None, 0, logits)
        start = 0  # in the first tail that is unfinished
        for branch in self.branches:
            tails.take(state.tails_read, branch.depth, logits[: len(branch.ids)])
            logits = logits[len(branch.ids) :]
            if branch.end == len(tails.ids[state.tails_read]):
                state.tails_read += 1
            else:  # only the last can be
                start = branch.end
        branches, rows = list[_Branch](), _TAIL_ROWS
        while rows and (tail := state.tails_read + len(branches)) < len(tails.ids):
            ids = tails.ids[tail][start : start + rows]
            branches.append(_Branch(self.branches[-1].tables if start else self.cache.fork(self.tables), start, ids))
            start, rows = 0, rows - len(ids)
        if not branches:
            state.transcript.add(Chunk("", [], "stop"))
        return branches
