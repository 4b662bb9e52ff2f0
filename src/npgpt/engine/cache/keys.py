"""The names under which pages are found again."""

from array import array
from collections.abc import Callable, Sequence
from hashlib import blake2b

from npgpt.backends.cache_layout import PAGE

KeyAt = Callable[[int], bytes]  # gives the key of a sequence's page, by its place


class Keys:
    """One sequence's. Each hashes a page's tokens, chained to the key of the page before it."""

    def __init__(self, prompt: Sequence[int], generated: Sequence[int], salt: str, adapter: int, long: bool) -> None:
        """`generated` may grow. The rest is all but the tokens that decides whose pages the sequence may share."""
        self._prompt, self._generated = prompt, generated
        self._chain = [blake2b(f"{long} {adapter} {salt}".encode(), digest_size=20, person=b"root").digest()]

    def __call__(self, place: int) -> bytes:
        """The key of a full page. That of place -1 is the root of the chain."""
        for page in range(len(self._chain) - 1, place + 1):
            self._chain.append(page_key(self._chain[-1], self.tokens(page * PAGE, (page + 1) * PAGE)))
        return self._chain[place + 1]

    def tokens(self, start: int, stop: int) -> "array[int]":
        given = len(self._prompt)
        return array("i", [*self._prompt[start:stop], *self._generated[max(0, start - given) : max(0, stop - given)]])


def page_key(previous: bytes, tokens: "array[int]") -> bytes:
    return blake2b(previous + tokens.tobytes(), digest_size=20).digest()


def common_length(tokens: Sequence[int], others: Sequence[int]) -> int:
    """The length of the prefix that two sequences share."""
    most = min(len(tokens), len(others))
    return next((at for at in range(most) if tokens[at] != others[at]), most)
