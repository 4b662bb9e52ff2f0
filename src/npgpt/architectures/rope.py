"""Reads RoPE's settings. Each kind of scaling comes down to a divisor for each pair's frequency, and a gain."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from npgpt.architectures.config import MAX_SIZE, Config
from npgpt.backends.ops import Rotary
from npgpt.errors import BadCheckpoint


@dataclass(frozen=True)
class YarnRotary(Rotary):
    context: int = 0  # the original one, stretched: a config's max_position_embeddings may be either


def read_rotary(
    config: Config,
    dims: int,
    head_size: int,
    *,
    adjacent: bool = False,
    section: str = "rope_parameters",
    synonyms: Mapping[str, str] | None = None,
) -> Rotary | None:
    """RoPE over the first `dims` dimensions of each head. `synonyms` are a family's own names for kinds of scaling."""
    base = config.number(
        "rope_scaling.rope_theta", f"{section}.rope_theta", "rope_theta", "rotary_emb_base", default=10000
    )
    if dims % 2 or dims > head_size or base < 1:
        raise BadCheckpoint(f"config.json: rotary can't turn {dims} of a head's {head_size} dimensions by base {base}")
    scaling = _Scaling(config, "rope_scaling" if config.find("rope_scaling")[1] else section)
    name, kind = config.find(f"{scaling.name}.rope_type", f"{scaling.name}.type", default="default")
    kind = (synonyms or {}).get(str(kind), str(kind))
    if kind not in _KINDS:
        raise BadCheckpoint(f"config.json sets {name} to {kind!r:.80}; npgpt implements {', '.join(_KINDS)}")
    return _KINDS[kind](Rotary(dims, base, adjacent), scaling) if dims else None


def rotary_share(config: Config, default: float, *spellings: str) -> float:
    """The share of each head that RoPE turns."""
    nested = (f"{section}.partial_rotary_factor" for section in ("rope_scaling", "rope_parameters"))
    return config.number(*nested, *spellings, "partial_rotary_factor", default=default)


def whole_rotary(config: Config, head_size: int, section: str = "rope_parameters") -> Rotary | None:
    config.require("partial_rotary_factor", 1)
    if config.find(f"{section}.rope_type")[1] != "proportional":
        config.require(f"{section}.partial_rotary_factor", 1)
    return read_rotary(config, head_size, head_size, section=section)


def layer_rotary(config: Config, head_size: int, sliding: int, base: str = "rope_theta") -> Rotary | None:
    """RoPE where each kind of layer has its own. In older configs, sliding layers have a `base`, and no scaling."""
    if config.find("rope_scaling.full_attention")[1]:
        config = config.over(rope_parameters=config.find("rope_scaling")[1], rope_scaling=None)
    flat = config.find("rope_parameters.rope_theta")[1]
    if flat and not config.find("rope_parameters.full_attention")[1]:  # as early versions of transformers 5 save OLMo 3
        config = config.over(rope_theta=flat, rope_scaling=config.find("rope_scaling", "rope_parameters")[1])
    if sliding:
        config = config.over(rope_theta=config.find(base)[1], rope_scaling=None)
    return whole_rotary(config, head_size, f"rope_parameters.{'sliding' if sliding else 'full'}_attention")


class _Scaling:
    """The object of a config that describes the scaling."""

    def __init__(self, config: Config, name: str) -> None:
        config.section(name)  # which must be an object
        self.config, self.name = config, name

    def positive(self, setting: str, default: float | None = None) -> float:
        return self.config.positive(f"{self.name}.{setting}", default=default)

    @property
    def original_context(self) -> int:
        setting = "original_max_position_embeddings"
        return max(2, self.config.size(setting, f"{self.name}.{setting}", "max_position_embeddings"))

    @property
    def stretch(self) -> float:
        """The factor by which the context has grown."""
        return self.positive("factor", self.config.size("max_position_embeddings", default=1) / self.original_context)


def _linear(rotary: Rotary, scaling: _Scaling) -> Rotary:
    return replace(rotary, divisors=(scaling.positive("factor"),) * (rotary.dims // 2))


def _proportional(rotary: Rotary, scaling: _Scaling) -> Rotary:
    """The pairs span the whole head, and only the first few turn."""
    pairs, factor = rotary.dims // 2, scaling.positive("factor", 1)
    turning = int(scaling.positive("partial_rotary_factor", 1) * rotary.dims // 2)
    return replace(rotary, divisors=tuple(factor if pair < turning else math.inf for pair in range(pairs)))


def _blended(rotary: Rotary, factor: float, slowed: np.ndarray) -> Rotary:
    """Move each frequency the `slowed` share of the way to itself over `factor`."""
    slowed = slowed.clip(0, 1)
    return replace(rotary, divisors=tuple((1 / (1 - slowed + slowed / factor)).tolist()))


def _llama3(rotary: Rotary, scaling: _Scaling) -> Rotary:
    """Pairs that turn few times in the original context are slowed, and those that turn often are not."""
    low, high = scaling.positive("low_freq_factor"), scaling.positive("high_freq_factor")
    turns = scaling.original_context * rotary.base ** (-np.arange(0, rotary.dims, 2) / rotary.dims) / (2 * math.pi)
    return _blended(rotary, scaling.positive("factor"), (high - turns) / max(high - low, 1e-9))


def _yarn(rotary: Rotary, scaling: _Scaling) -> Rotary:
    """As Llama 3's, but the blend is linear in the pair's index, and attention is sharpened."""

    def pair_that_turns(times: float) -> float:
        turns = scaling.original_context / (2 * math.pi * times)
        return rotary.dims * math.log(turns) / (2 * max(math.log(rotary.base), 1e-9))

    def sharpening(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(scaling.stretch, 1))

    first, last = pair_that_turns(scaling.positive("beta_fast", 32)), pair_that_turns(scaling.positive("beta_slow", 1))
    if scaling.config.flag(f"{scaling.name}.truncate", default=True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, rotary.dims - 1)
    over, under = (scaling.config.number(f"{scaling.name}.{name}", default=0) for name in ("mscale", "mscale_all_dim"))
    gain = scaling.positive(
        "attention_factor", sharpening(over) / sharpening(under) if over and under else sharpening(1)
    )
    slowed = (np.arange(rotary.dims // 2) - first) / (last - first or 0.001)
    divisors = _blended(rotary, scaling.stretch, slowed).divisors
    context = min(round(scaling.original_context * scaling.stretch), MAX_SIZE)
    return YarnRotary(rotary.dims, rotary.base, rotary.adjacent, divisors, gain=gain, context=context)


def _long_rope(rotary: Rotary, scaling: _Scaling) -> Rotary:
    short, long = (
        scaling.config.numbers(f"{scaling.name}.{each}_factor", rotary.dims // 2) for each in ("short", "long")
    )
    gain = math.sqrt(1 + math.log(max(scaling.stretch, 1)) / math.log(scaling.original_context))
    gain = scaling.positive("attention_factor", gain)
    if short == long:  # nothing changes at the end of the original context
        return replace(rotary, divisors=short, gain=gain)
    return replace(rotary, divisors=short, long_divisors=long, short_context=scaling.original_context, gain=gain)


_KINDS: dict[str, Callable[[Rotary, _Scaling], Rotary]] = {
    "default": lambda rotary, _: rotary,
    "linear": _linear,
    "proportional": _proportional,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _long_rope,
}
