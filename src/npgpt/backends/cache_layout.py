"""What a page of the KV cache holds. The memory check, the page budget and both backends go by this one value."""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import numpy as np

from npgpt.backends.ops import AttentionSpec, Network, Stage, list_stage
from npgpt.kernels.calls import PAGE as PAGE  # cache slots in a page
from npgpt.kernels.calls import head_entries
from npgpt.kernels.registry import CACHE_FORMATS
from npgpt.system.arrays import ceil_div, round_up
from npgpt.weights.format import GROUP, Format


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
        entries = (layer.kv_count * head_entries(self.format, layer.size) for layer in self.layers)
        return [0, *accumulate(count * self.format.element_bytes for count in entries)]

    @property
    def page_bytes(self) -> int:
        return self.offsets[-1]


def cache_format(name: str | None, quantised: bool) -> Format:
    """The format of this name. By default the cache is exact, unless npgpt has rounded the weights anyway."""
    return CACHE_FORMATS[name or ("float16" if quantised else "float32")]


def key_frames(heads: AttentionSpec, qkv_bias: np.ndarray | None) -> np.ndarray:
    """[KV heads, 2, size in whole groups]: an offset and an axis of length 1, by which an int8 cache keeps its keys.

    Some models' keys are a large constant plus a small signal, and their queries are huge along one direction, which
    would magnify any rounding error there. The biases show both. So a key loses its offset, which the softmax ignores,
    and its coordinate along the axis is kept as a float. This holds only where RoPE leaves the dimensions alone.
    """
    frames = np.zeros((heads.kv_count, 2, round_up(heads.size, GROUP)), np.float32)
    if qkv_bias is not None and not heads.qk_norms:
        queries, keys, _ = np.split(qkv_bias.reshape(-1, heads.size), [heads.count, heads.count + heads.kv_count])
        still = slice(heads.rotary.dims if heads.rotary else 0, heads.size)
        axes = queries.reshape(heads.kv_count, -1, heads.size)[..., still].mean(1, dtype=np.float64)
        frames[:, 0, still] = keys[:, still]
        frames[:, 1, still] = axes / (np.sqrt(np.square(axes).sum(1, keepdims=True)) + 1e-30)
    return frames


def pages_for(slots: int) -> int:
    return ceil_div(slots, PAGE)
