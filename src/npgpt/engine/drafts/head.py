"""Guesses by a model's own multi-token head, which reads each token beside the hidden state that gave it."""

from collections import deque
from collections.abc import Sequence

import numpy as np

from npgpt.backends.cache_layout import pages_for
from npgpt.backends.step import MAX_ROWS, Span
from npgpt.engine.drafts.costs import Estimate
from npgpt.engine.drafts.model import NetworkDrafter, Progress
from npgpt.engine.drafts.speculator import MAX_DRAFT
from npgpt.engine.sequence import RunningSequence

_LANES = 8  # sequences at once. In a larger batch no row is cheap
_SLOTS = 256  # in each lane's cache
_TRAIL = MAX_ROWS // _LANES  # hidden states from which a lane starts again, when it is full or has fallen behind
PAGES = _LANES * pages_for(_SLOTS)


class _Lane(Progress):
    def __init__(self, number: int, chances: Sequence[Estimate]) -> None:
        super().__init__(0, chances)
        self.number = number
        self.first = 0  # the index of the token in its first slot
        self.hidden = np.empty(0)  # the head's own last output, which goes with its last guess


class HeadDrafter(NetworkDrafter[_Lane]):
    """Its backend has PAGES pages of its own.

    It sees only generated tokens: a cached prompt has no hidden states, and asking for them would slow prefill.
    """

    def _begin(self, sequence: RunningSequence, chances: Sequence[Estimate]) -> _Lane | None:
        free = set(range(_LANES)) - {lane.number for each, lane in self._records.items() if not each.state.done}
        if not free:
            return None
        sequence.trail = deque(maxlen=_TRAIL)
        return _Lane(min(free), chances)

    def _next_span(self, sequence: RunningSequence, draft: list[int], rows: int) -> Span | None:
        lane, length, trail = self._records[sequence], len(sequence.tokens), sequence.trail
        if not trail or sequence.state.done:
            return None
        if draft:
            inputs, given, start = draft[-1:], lane.hidden, length + len(draft) - 1
        else:
            if lane.known < length - len(trail) or length + MAX_DRAFT > lane.first + _SLOTS:
                lane.known = lane.first = length - len(trail)
            start = min(lane.known, length - 1)
            inputs, given = sequence.tokens[start:].tolist(), np.array(list(trail)[start - length :])
        pages = range(lane.number * pages_for(_SLOTS), (lane.number + 1) * pages_for(_SLOTS))
        return Span(inputs, start - lane.first, start - lane.first, [pages], 1, given=given)

    def _commit(self, sequence: RunningSequence, draft: list[int], span: Span, hidden: np.ndarray) -> None:
        lane = self._records[sequence]
        lane.known, lane.hidden = len(sequence.tokens), hidden.copy()
