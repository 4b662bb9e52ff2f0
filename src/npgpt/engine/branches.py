"""A request whose prompt goes on in several ways at once, as in a beam search."""

from array import array
from collections.abc import Sequence

import numpy as np

from npgpt.backends.step import Need, Output, Span
from npgpt.engine.cache.coordinator import CacheCoordinator
from npgpt.engine.cache.kinds import PageTables
from npgpt.engine.request import MAX_BRANCHES, Chunk
from npgpt.engine.sampling import Scratch
from npgpt.engine.sequence import RunningSequence
from npgpt.engine.state import RequestState
from npgpt.system.checks import check_int


class BranchingSequence(RunningSequence):
    """Its own tables hold the prompt. Each branch shares them, and has a span of one token in each later step.

    After a preemption it makes the same branches again, step by step, from the request's `branchings`.
    """

    def __init__(self, state: RequestState, cache: CacheCoordinator, tables: PageTables, scratch: Scratch) -> None:
        super().__init__(state, cache, tables, scratch)
        self.branches: list[PageTables] = []
        self._depth = 0  # the tokens of each branch, of which the last is still to be run

    def choice(self, span: Span, row: int) -> None:
        return None

    @property
    def outputs(self) -> int:
        """The rows of its branches in the next step."""
        return len(self.branches)

    def branch_spans(self) -> list[Span]:
        branches = zip(self.branches, self.state.branchings[self._depth - 1], strict=True)
        return [self._branch_span(tables, [token], self._depth - 1) for tables, (_, token) in branches]

    def _branch_span(self, tables: PageTables, ids: Sequence[int], depth: int) -> Span:
        request, recurrent, slot = self._request, self._recurrent, self.filled + depth
        own = self.long, recurrent.state(tables, slot) if recurrent else None, request.adapter, request.steer
        return Span(array("i", ids), slot, len(self.tokens) + depth, tables.pages, len(ids), Need.LOGITS, *own)

    def commit_branches(self, logits: np.ndarray) -> None:
        """Go on from a step that gave a row for each branch, or else the prompt's last."""
        if self._recurrent:
            for tables in self.branches:
                self._recurrent.advance(tables, self.filled + self._depth)
        if not (branching := self._next_branching(logits)):
            return
        parents = self.branches or [self.tables]
        childless = dict(enumerate(self.branches))  # a first child takes over its parent's tables
        self.branches = [childless.pop(at) if at in childless else self.cache.fork(parents[at]) for at, _ in branching]
        for tables in childless.values():
            self.cache.close(tables)
        self._depth += 1
        self.tables.room = 0  # so that the queue calls `extend`

    def extend(self, length: int, spare: int, alone: bool) -> bool:
        if not self.branches:
            return super().extend(length, spare, alone)
        end = self.filled + self._depth
        return all(each.room >= end or self.cache.extend(each, end - 1, end, spare, alone) for each in self.branches)

    def close(self) -> None:
        for tables in self.branches:
            self.cache.close(tables)
        super().close()

    def _sample(self, output: Output, row: int, drawn: int | None = None) -> int:
        assert output.logits is not None
        self.commit_branches(output.logits[row : row + 1])
        return -1

    def _next_branching(self, logits: np.ndarray) -> list[tuple[int, int]]:
        state, branch = self.state, self._request.branch
        if self._depth == len(state.branchings):
            assert branch
            given = branch(self._depth, logits)
            if not given or self._depth + 1 == self._request.max_tokens:
                state.transcript.add(Chunk("", [], "length" if given else "stop"))
                return []
            check_int("the number of branches", len(given), 1, MAX_BRANCHES)
            rows, vocab = logits.shape
            state.branchings.append(
                [
                    (check_int("a branch", row, 0, rows - 1), check_int("an id", token, 0, vocab - 1))
                    for row, token in given
                ]
            )
        return state.branchings[self._depth]
