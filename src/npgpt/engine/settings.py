"""The keywords of a generation."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict

from npgpt.engine.checks import real, shown, whole
from npgpt.errors import NpgptError

_LARGEST = 1e6  # of a factor or an offset: adjusted logits then stay far inside float32
_RANGES = {
    "temperature": (0, _LARGEST),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repetition_penalty": (1 / _LARGEST, _LARGEST),
    "frequency_penalty": (-_LARGEST, _LARGEST),
    "presence_penalty": (-_LARGEST, _LARGEST),
}


class Options(TypedDict, total=False):
    """What `generate` and its relatives take."""

    max_tokens: int | None
    temperature: float
    top_p: float
    top_k: int
    min_p: float
    repetition_penalty: float
    frequency_penalty: float
    presence_penalty: float
    logit_bias: Mapping[int, float] | None
    seed: int | None
    stop: str | Sequence[str] | None
    logprobs: int | None
    prompt_logprobs: int | None
    ignore_eos: bool
    json_schema: Mapping[str, Any] | str | None
    regex: str | None


@dataclass(frozen=True)
class Sampling:
    """How the next token is chosen. Making one checks it."""

    temperature: float = 0.8
    top_p: float = 0.95
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: Mapping[int, float] | None = None
    seed: int | None = None

    def __post_init__(self) -> None:
        checked: dict[str, Any] = {name: real(name, getattr(self, name), *span) for name, span in _RANGES.items()}
        checked["top_k"] = whole("top_k", self.top_k, 0)
        if self.seed is not None:
            checked["seed"] = whole("seed", self.seed, 0, 2**64 - 1)
        if self.logit_bias is not None:
            checked["logit_bias"] = _checked_bias(self.logit_bias)
        self.__dict__.update(checked)


def sampling_of(options: Mapping[str, Any]) -> Sampling:
    return Sampling(**{name: options[name] for name in options.keys() & Sampling.__dataclass_fields__.keys()})


def _checked_bias(bias: object) -> dict[int, float]:
    if not isinstance(bias, Mapping):
        raise NpgptError(f"logit_bias must map token ids to numbers, not {shown(bias)}")
    return {
        whole("a token id in logit_bias", token, 0): real("a value in logit_bias", value, -_LARGEST, _LARGEST)
        for token, value in bias.items()
    }
