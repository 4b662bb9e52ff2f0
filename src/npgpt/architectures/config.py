"""Checked access to a model's config.json."""

import math
from collections.abc import Mapping
from typing import Any

from npgpt.backends.ops import Activation
from npgpt.errors import NpgptError

MAX_LAYERS = 1024
MAX_SIZE = 1 << 22  # of any dimension

_ACTIVATIONS: dict[str, Activation] = {
    "gelu": "gelu_erf",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
}


class Config:
    """Each getter takes a setting's spellings, best first; a dot reaches into an object. Null means absent."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values = values

    def find(self, *names: str, default: Any = None) -> tuple[str, Any]:
        for name in names:
            value: Any = self._values
            for part in name.split("."):
                value = value.get(part) if isinstance(value, Mapping) else None
            if value is not None:
                return name, value
        return names[0], default

    def size(self, *names: str, default: int | None = None, most: int = MAX_SIZE) -> int:
        name, value = self.find(*names, default=default)
        if type(value) is not int or not 1 <= value <= most:
            raise _bad(name, value, f"a whole number from 1 to {most}")
        return value

    def number(self, *names: str, default: float) -> float:
        name, value = self.find(*names, default=default)
        if type(value) not in (int, float) or not 0 <= value < 1e30 or math.isnan(value):
            raise _bad(name, value, "a number that is not negative")
        return float(value)

    def flag(self, *names: str, default: bool) -> bool:
        name, value = self.find(*names, default=default)
        if value not in (True, False):
            raise _bad(name, value, "true or false")
        return bool(value)

    def activation(self, *names: str, default: str) -> Activation:
        name, value = self.find(*names, default=default)
        if not isinstance(value, str) or value not in _ACTIVATIONS:
            raise _bad(name, value, "one of " + ", ".join(_ACTIVATIONS))
        return _ACTIVATIONS[value]

    def require(self, name: str, *supported: Any) -> None:
        """Refuse a setting that changes the maths, unless it is absent or has a value that we implement."""
        value = self.find(name)[1]
        if value is not None and value not in supported:
            raise NpgptError(f"config.json sets {name} to {value!r:.200}, which npgpt does not implement")


def _bad(name: str, value: Any, expected: str) -> NpgptError:
    found = "is missing" if value is None else f"is {value!r:.80}"
    return NpgptError(f"config.json: {name} {found}; it must be {expected}")
