"""Guesses that cost nothing to make: the tokens that a constraint forces, or else a repeat of the sequence's own."""

from collections.abc import Iterator, Sequence
from itertools import chain, cycle
from weakref import WeakKeyDictionary

from npgpt.engine.drafts.costs import Estimate
from npgpt.engine.drafts.speculator import MAX_DRAFT, Guess, Record, StepDrafts
from npgpt.engine.sequence import RunningSequence

LONGEST_MATCH = 16  # tokens; a longer one is no better evidence

_FORCED = 0  # other evidence is the bits in the match's length
_PRIORS = 0.9, 0.15, 0.35, 0.6, 0.8, 0.92
_CODE_POINTS = 0x110000


class Lookup:
    """Finds where a sequence's last tokens last stood in that sequence itself, and guesses what followed them."""

    def __init__(self) -> None:
        self._text = ""  # a character a token, so that `rfind` does the search
        self._matched = 0

    def guesses(self, tokens: Sequence[int]) -> Iterator[Guess]:
        new = tokens[len(self._text) :]
        text = self._text = self._text + "".join([chr(token % _CODE_POINTS) for token in new])
        length = min(self._matched + len(new), LONGEST_MATCH)  # a match grows by a token at most
        while length and (start := text.rfind(text[-length:], 0, -1)) < 0:
            length -= 1
        self._matched = length = min(length, len(text))
        followers = cycle(tokens[start + length : start + length + MAX_DRAFT]) if length else iter(())
        return (Guess(token, min(n, LONGEST_MATCH).bit_length()) for n, token in enumerate(followers, length))


class _Guesses(Record):
    def __init__(self) -> None:
        super().__init__([Estimate(prior, weight=4, memory=40) for prior in _PRIORS])
        self.lookup = Lookup()
        self.rest: Iterator[Guess] = iter(())  # after the first


class LookupDrafter:
    def __init__(self) -> None:
        self._records = WeakKeyDictionary[RunningSequence, _Guesses]()

    def chance(self, sequence: RunningSequence) -> float:
        record = self._records.get(sequence) or self._records.setdefault(sequence, _Guesses())
        record.learn(sequence.tokens)
        forced = [Guess(token, _FORCED) for token in sequence.forced_tokens()]
        record.rest = iter(forced) if forced else record.lookup.guesses(sequence.tokens)
        first = next(record.rest, None)
        return record.note(first) if first else 0

    def propose(self, sequences: Sequence[RunningSequence], step: StepDrafts) -> None:
        for sequence in sequences:
            record = self._records[sequence]
            for guess in chain([record.guesses.pop()], record.rest):
                if not step.offer(sequence, guess.token, record.note(guess)):
                    break
