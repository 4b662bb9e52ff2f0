"""Checked access to a model's config.json."""

from collections.abc import Callable, Iterable, Mapping, Sequence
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

    def _checked(self, names: Sequence[str], default: Any, expected: str, is_valid: Callable[[Any], bool]) -> Any:
        name, value = self.find(*names, default=default)
        if not is_valid(value):
            found = "is missing" if value is None else f"is {value!r:.80}"
            raise BadCheckpoint(f"config.json: {name} {found}; it must be {expected}")
        return value

    def size(self, *names: str, default: int | None = None, most: int = MAX_SIZE) -> int:
        expected = f"a whole number from 1 to {most}"
        return self._checked(names, default, expected, lambda value: type(value) is int and 1 <= value <= most)

    def optional_size(self, *names: str) -> int | None:
        return None if self.find(*names)[1] is None else self.size(*names)

    def count(self, name: str, default: int = 0, most: int = MAX_SIZE) -> int:
        """A size that may be 0."""
        return self.size(name, default=default, most=most) if self.find(name, default=default)[1] != 0 else 0

    def number(self, *names: str, default: float) -> float:
        return float(self._checked(names, default, "a number that is not negative", _is_number))

    def positive(self, *names: str, default: float | None = None) -> float:
        return float(self._checked(names, default, "a positive number", _is_positive))

    def numbers(self, name: str, count: int) -> tuple[float, ...]:
        def is_valid(values: Any) -> bool:
            return isinstance(values, list) and len(values) == count and all(map(_is_positive, values))

        return tuple(map(float, self._checked([name], None, f"a list of {count} positive numbers", is_valid)))

    def flag(self, *names: str, default: bool) -> bool:
        return bool(self._checked(names, default, "true or false", lambda value: value in (True, False)))

    def activation(self, *names: str, default: str) -> Activation:
        known = list(_ACTIVATIONS)
        return _ACTIVATIONS[self._checked(names, default, f"one of {', '.join(known)}", lambda value: value in known)]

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

    def layer_numbers(self, name: str, default: Iterable[int] = ()) -> list[int]:
        return self._checked([name], list(default), "a list of layers", lambda values: isinstance(values, list))

    def by_layer(self, name: str, layers: int, choices: tuple[Any, ...], default: Callable[[int], int]) -> list[int]:
        """For each layer, the index of the one of `choices` that a list has for it."""

        def is_valid(values: Any) -> bool:
            return isinstance(values, list) and len(values) >= layers and all(each in choices for each in values)

        expected = f"a list with {' or '.join(map(repr, choices))} for each of {layers} layers"
        values = self._checked([name], [choices[default(n)] for n in range(layers)], expected, is_valid)
        return [choices.index(value) for value in values[:layers]]

    def sliding_layers(self, layers: int, default: Callable[[int], bool]) -> list[int]:
        return self.by_layer("layer_types", layers, ("full_attention", "sliding_attention"), default)

    def section(self, name: str) -> "Config":
        """The settings of an object, over those around it."""
        values = self._checked([name], {}, "an object", lambda value: isinstance(value, Mapping))
        return Config({**self._values, **values})

    def over(self, **values: Any) -> "Config":
        """Put these settings in the place of its own."""
        return Config({**self._values, **values})

    def with_defaults(self, defaults: Mapping[str, Any]) -> "Config":
        """Fill in the settings that are left out. One that is null stays so."""
        return Config({**defaults, **self._values})


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < 1e30


def _is_positive(value: Any) -> bool:
    return _is_number(value) and value > 1e-30
