"""The names under which full pages are found again."""

from array import array
from collections.abc import Callable, Sequence
from hashlib import blake2b

Keys = Callable[[int], bytes]  # gives the key of a sequence's page, by its index


def root_key(salt: str, long: bool) -> bytes:
    """What a sequence's chain of keys starts from: all but its tokens that decides whose pages it may share."""
    return blake2b(bytes([long]) + salt.encode(), digest_size=20, person=b"root").digest()


def page_key(previous: bytes, tokens: Sequence[int]) -> bytes:
    """Hash a page's tokens, chained to the key of the page before it."""
    return blake2b(previous + array("q", tokens).tobytes(), digest_size=20).digest()
