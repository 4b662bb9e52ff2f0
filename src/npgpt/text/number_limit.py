"""Ends a JSON number that a model would go on with for ever. llguidance's numbers have any length."""

import math
import re
from collections.abc import Collection, Sequence

import numpy as np
from numpy.typing import NDArray

MAX_INTEGER_DIGITS, MAX_FRACTION_DIGITS, MAX_EXPONENT_DIGITS = 20, 24, 3  # any 64-bit integer or float fits
TAIL_BYTES = 128  # of a text, which hold a whole number

_LAST_NUMBER = re.compile(rb'(?<![\w".+-])-?\d+(?:\.\d*)?(?:[eE][+-]?\d*)?\Z')
_WITHIN_LIMITS = re.compile(
    rb"-?\d{1,%d}(\.\d{1,%d})?([eE][+-]?\d{1,%d})?" % (MAX_INTEGER_DIGITS, MAX_FRACTION_DIGITS, MAX_EXPONENT_DIGITS)
)


class NumberLimit:
    """Narrows the masks of one vocabulary. `spellings` has each token's bytes."""

    def __init__(self, spellings: Sequence[bytes], end_ids: Collection[int]) -> None:
        self._end_ids = [token for token in end_ids if token < len(spellings)]
        digits = {token: found[0] for token, text in enumerate(spellings) if (found := re.match(rb"\d+", text))}
        self._digits = sorted(digits.items(), key=lambda entry: -len(entry[1]))  # that tokens begin with
        self._foreign = np.array([text[:1] not in b"0123456789.eE+-,]})\n" for text in spellings])

    def narrow(self, allowed: NDArray[np.bool_], tail: bytes, may_be_last: bool, texts: tuple[bytes, ...]) -> None:
        """Bar the tokens that would make the number at the end of `tail` too long, or infinite.

        Digits are a JSON number, and not part of a string or of free text, if the grammar lets only more of a number
        follow them, or what follows a value. With `may_be_last`, that includes the end of the text. After one of
        `texts`, they are part of a string all the same.
        """
        if not (number := _LAST_NUMBER.search(tail)) or tail.endswith(texts, 0, number.start()):
            return
        barred, has_exponent = [], b"e" in number[0].lower()
        for token, digits in self._digits:
            longer = number[0] + digits
            if not (_WITHIN_LIMITS.fullmatch(longer) and math.isfinite(float(longer))):
                barred.append(token)
            elif not has_exponent:  # the shorter ones fit too
                break
        if not barred:
            return
        foreign = allowed & self._foreign
        foreign[self._end_ids] &= not may_be_last
        if not foreign.any() and allowed.sum() > allowed[barred].sum():  # a schema's `minimum` may ask for more
            allowed[barred] = False
