"""What a source of guesses must do, and who decides when to draft and which source guesses for each sequence."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from npgpt.backends.step import Pause
from npgpt.engine.drafts.costs import Costs, Estimate
from npgpt.engine.sequence import RunningSequence

MAX_DRAFT = 15
_LONGEST_REST = 7  # steps

Reserve = Callable[[RunningSequence, int], bool]  # makes room in a sequence for a draft of this length, if it can


class Guess(NamedTuple):
    token: int
    evidence: int  # how sure its drafter is, on a scale of that drafter's own


class Record:
    """How one drafter's guesses have fared in one sequence."""

    def __init__(self, chances: Sequence[Estimate]) -> None:
        """`chances` has the chance that a guess is right, by its evidence. Other sequences may share them."""
        self.chances = chances
        self.overall = Estimate(0, weight=12, memory=40)  # whatever the evidence
        self.guesses: list[Guess] = []  # the last ones, whether or not they were worth a row
        self._first = 0  # the index of the token that they start at

    def learn(self, tokens: Sequence[int]) -> list[bool]:
        """Compare the last guesses with what came of them, and start on new ones. Returns which were right."""
        self.overall.fade()
        outcomes = []
        for guess, token in zip(self.guesses, tokens[self._first :], strict=False):
            outcomes.append(guess.token == token)
            self.chances[guess.evidence].add(outcomes[-1])
            self.overall.add(outcomes[-1])
            if not outcomes[-1]:
                break
        self.guesses, self._first = [], len(tokens)
        return outcomes

    def note(self, guess: Guess) -> float:
        """Keep a guess to learn from, and return its chance."""
        self.guesses.append(guess)
        return self.chances[guess.evidence].value


class StepDrafts:
    """The drafts of one step, as they grow."""

    def __init__(self, costs: Costs, sequences: int, rows: int, reserve: Reserve, pause: Pause) -> None:
        self.costs, self.pause = costs, pause
        self._rows, self._reserve, self._row_cost = rows, reserve, costs.row_cost
        self.rate = sequences * max(1, costs.speedup.value)  # tokens for the time of a plain step
        self.least_chance = self._row_cost * self.rate
        self.drafts = defaultdict[RunningSequence, list[int]](list)
        self.chances = defaultdict[RunningSequence, float](lambda: 1.0)  # that all of a draft is right
        self.gain, self.cost = float(sequences), 1.0  # that are expected

    def has_room(self, sequence: RunningSequence) -> bool:
        length = len(self.drafts[sequence]) + 1
        return self._rows > 0 and length <= MAX_DRAFT and self._reserve(sequence, length)

    def offer(self, sequence: RunningSequence, token: int, chance: float) -> bool:
        """Add a guess to a draft, if it is worth a row and there is room."""
        chance *= self.chances[sequence]
        if chance <= self.least_chance or not self.has_room(sequence):
            return False
        self.drafts[sequence].append(token)
        self.chances[sequence] = chance
        self._rows -= 1
        self.gain += chance
        self.cost += self._row_cost
        return True


class Drafter(Protocol):
    """A source of guesses. What it keeps about a sequence, it keeps weakly: a sequence may go at any time."""

    def chance(self, sequence: RunningSequence) -> float:
        """That its next guess for a sequence is right. It is called once a step, before `propose`."""

    def propose(self, sequences: Sequence[RunningSequence], step: StepDrafts) -> None:
        """Offer guesses for the sequences in which its chance was the best."""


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
