"""Checked access to a model's config.json."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from npgpt.backends.ops import Activation, ModelDims
from npgpt.errors import BadCheckpoint

MAX_LAYERS = 1024
MAX_HEADS = 512
MAX_TAPS = 64  # of a convolution
MAX_SIZE = 1 << 24  # of any dimension

_ACTIVATIONS: dict[str, Activation] = {
    "gelu": "gelu_erf",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_python": "gelu_erf",
    "gelu_python_tanh": "gelu_tanh",
    "gelu_accurate": "gelu_tanh",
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
        if type(value) not in (int, float) or not 0 <= value < 1e30:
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
            raise BadCheckpoint(f"config.json sets {name} to {value!r:.200}, which npgpt does not implement")

    def dims(self, *, kv_heads: int | None = None, head_size: int | None = None, **defaults: int) -> ModelDims:
        """The sizes that every family has, under any family's spelling."""
        layers = self.size(
            "num_hidden_layers", "n_layer", "num_layers", default=defaults.get("layers"), most=MAX_LAYERS
        )
        width = self.size("hidden_size", "n_embd", "n_embed", default=defaults.get("width"))
        heads = self.size("num_attention_heads", "n_head", "num_heads", default=defaults.get("heads"), most=MAX_HEADS)
        vocab = self.size("vocab_size", default=defaults.get("vocab"))
        context = self.size("max_position_embeddings", "n_positions", default=defaults.get("context", 2048))
        if head_size is None and width % heads:
            raise BadCheckpoint(f"config.json: a width of {width} can't be split among {heads} heads")
        if kv_heads and heads % kv_heads:
            raise BadCheckpoint(f"config.json: {heads} heads can't be split among {kv_heads} key-value heads")
        return ModelDims(layers, width, heads, kv_heads or heads, head_size or width // heads, vocab, context)

    def optional_size(self, *names: str) -> int | None:
        return None if self.find(*names)[1] is None else self.size(*names)

    def numbers(self, name: str, count: int) -> tuple[float, ...]:
        """A list of `count` positive numbers."""
        values = self.find(name)[1]
        if not isinstance(values, list) or len(values) != count or not all(map(_is_positive, values)):
            raise _bad(name, values, f"a list of {count} positive numbers")
        return tuple(map(float, values))

    def positive(self, *names: str, default: float | None = None) -> float:
        name, value = self.find(*names, default=default)
        if not _is_positive(value):
            raise _bad(name, value, "a positive number")
        return float(value)

    def count(self, name: str, default: int = 0, most: int = MAX_SIZE) -> int:
        """A size that may be 0."""
        return self.size(name, default=default, most=most) if self.find(name, default=default)[1] != 0 else 0

    def layer_numbers(self, name: str, default: Iterable[int] = ()) -> list[int]:
        values = self.find(name, default=list(default))[1]
        if not isinstance(values, list):
            raise _bad(name, values, "a list of layers")
        return values

    def by_layer(self, name: str, layers: int, choices: tuple[Any, ...], default: Callable[[int], int]) -> list[int]:
        """For each layer, the index of the one of `choices` that a list has for it."""
        values = self.find(name, default=[choices[default(n)] for n in range(layers)])[1]
        if not isinstance(values, list) or len(values) < layers or any(value not in choices for value in values):
            raise _bad(name, values, f"a list with {' or '.join(map(repr, choices))} for each of {layers} layers")
        return [choices.index(value) for value in values[:layers]]

    def sliding_layers(self, layers: int, default: Callable[[int], bool]) -> list[int]:
        return self.by_layer("layer_types", layers, ("full_attention", "sliding_attention"), default)

    def section(self, name: str) -> "Config":
        """The settings of an object, over those around it."""
        values = self.find(name, default={})[1]
        if not isinstance(values, Mapping):
            raise _bad(name, values, "an object")
        return Config({**self._values, **values})

    def over(self, **values: Any) -> "Config":
        """Put these settings in the place of its own."""
        return Config({**self._values, **values})

    def with_defaults(self, defaults: Mapping[str, Any]) -> "Config":
        """Fill in the settings that are left out. One that is null stays so."""
        return Config({**defaults, **self._values})


def _is_positive(value: Any) -> bool:
    return type(value) in (int, float) and 1e-30 < value < 1e30


def _bad(name: str, value: Any, expected: str) -> BadCheckpoint:
    found = "is missing" if value is None else f"is {value!r:.80}"
    return BadCheckpoint(f"config.json: {name} {found}; it must be {expected}")
