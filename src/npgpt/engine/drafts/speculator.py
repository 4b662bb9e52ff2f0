"""Decides when to draft, and which drafter guesses for each sequence."""

import time
from collections.abc import Callable, Sequence

from npgpt.backends.step import Pause
from npgpt.engine.drafts.costs import Costs
from npgpt.engine.drafts.drafter import Drafter, Reserve, StepDrafts
from npgpt.engine.sequence import RunningSequence

_LONGEST_REST = 7  # steps


class Speculator:
    """Drafts for the sequences of one engine."""

    def __init__(self, drafters: Sequence[Drafter], clock: Callable[[], float] = time.perf_counter) -> None:
        """Of drafters whose chances are equal, the first guesses."""
        self._drafters, self.clock = drafters, clock
        self._costs: dict[int, Costs] = {}  # by the bits in the number of sequences
        self._idle = self._resting = 0

    def wants_turn(self) -> bool:
        """Whether to draft for this step. While nothing is worth drafting it looks less and less often."""
        self._resting -= 1
        return self._resting < 0

    def wake(self) -> None:
        """Look at the next step, since there is a new request."""
        self._idle = self._resting = 0

    def draft(
        self, sequences: Sequence[RunningSequence], rows: int, reserve: Reserve, pause: Pause
    ) -> dict[RunningSequence, list[int]]:
        """Guess at most `rows` tokens in all, for a step that runs only these sequences."""
        costs = self._costs_for(len(sequences))
        step = StepDrafts(costs, len(sequences), rows, reserve, pause)
        shares: list[list[RunningSequence]] = [[] for _ in self._drafters]
        for sequence in sequences:
            chances = [drafter.chance(sequence) for drafter in self._drafters]
            if best := max(chances):
                shares[chances.index(best)].append(sequence)
        for drafter, share in zip(self._drafters, shares, strict=True):
            drafter.propose(share, step)
        costs.speedup.add(step.gain / step.cost / len(sequences), weight=step.cost)
        drafts = {sequence: draft for sequence, draft in step.drafts.items() if draft}
        self._idle = 0 if drafts else self._idle + len(sequences)
        self._resting = min(self._idle // 3, _LONGEST_REST)
        return drafts

    def record_step(self, sequences: int, drafted: int, seconds: float) -> None:
        self._costs_for(sequences).record_step(drafted, seconds)

    def _costs_for(self, sequences: int) -> Costs:
        if (size := sequences.bit_length()) not in self._costs:
            self._costs[size] = Costs(sequences)
        return self._costs[size]
