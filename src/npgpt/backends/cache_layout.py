"""What a page of the KV cache holds. The memory check, the page budget and both backends go by this one value."""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

from npgpt.backends.ops import AttentionSpec, Network, Stage, list_stage
from npgpt.kernels.calls import PAGE as PAGE  # cache slots in a page
from npgpt.kernels.calls import head_entries
from npgpt.system.arrays import ceil_div
from npgpt.weights.format import FLOAT16, FLOAT32, Format


@dataclass(frozen=True)
class CacheLayout:
    """A page holds the keys and values of PAGE tokens, layer after layer. Each layer has its own heads and window."""

    format: Format
    layers: tuple[AttentionSpec, ...]

    @classmethod
    def of(cls, network: Network, format: Format, stage: Stage | None = None) -> "CacheLayout":
        return cls(format, tuple(list_stage(network, stage).attentions))

    @cached_property
    def offsets(self) -> list[int]:
        """The byte at which each layer starts in a page, then the one at which the page ends."""
        entries = (layer.kv_count * head_entries(layer.size) for layer in self.layers)
        return [0, *accumulate(count * self.format.element_bytes for count in entries)]

    @property
    def page_bytes(self) -> int:
        return self.offsets[-1]


def default_cache_format(quantised: bool) -> Format:
    """The cache is exact, unless npgpt has rounded the weights anyway."""
    return FLOAT16 if quantised else FLOAT32


def pages_for(slots: int) -> int:
    return ceil_div(slots, PAGE)
