"""Sizes in bytes, as people write them."""

import re

from npgpt.errors import InvalidRequest
from npgpt.system.checks import check_int, short_repr

_SIZE = re.compile(r"\s*([0-9]{1,18}(?:\.[0-9]{1,9})?) ?(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)


def size_in_bytes(name: str, size: int | float | str) -> int:
    """Read the setting `name`: a number of bytes, or text such as "512MB" or "1.5GiB"."""
    if not isinstance(size, str):
        return check_int(name, int(size) if isinstance(size, float) and size.is_integer() else size, 1)
    if not (match := _SIZE.fullmatch(size)):
        raise InvalidRequest(
            f'{name} must be a number of bytes or a size such as "512MB" or "2GiB", not {short_repr(size)}'
        )
    number, unit, binary = match.groups()
    return int(float(number) * (1024 if binary else 1000) ** " kmgt".index((unit or " ").lower()))
