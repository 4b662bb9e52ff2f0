"""What the pages of the KV cache hold, and how many there are. The engine and both backends go by these values."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from npgpt.backends.ops import AttentionSpec, Convolution, DeltaRule, Network, Stage
from npgpt.backends.stages import list_stage
from npgpt.backends.step import MAX_ROWS, MAX_SEQUENCES, Span
from npgpt.kernels.calls import PAGE as PAGE  # cache slots in a page
from npgpt.kernels.calls import PageLayout, convolution_floats, delta_floats
from npgpt.kernels.registry import CACHE_FORMATS
from npgpt.system.arrays import ceil_div, round_up
from npgpt.weights.format import GROUP, Format
from npgpt.weights.projection import CacheCheck

RECURRENT = "recurrent"  # the kind of the last group, if the model has such layers: a page is one sequence's state


class CacheGroup(NamedTuple):
    """Layers whose entries lie in the same pages. A sequence has a page table for each group."""

    kind: str  # a key of KINDS, in engine/cache/coordinator.py
    window: int = 0  # the slots that its layers see, if not all
    page_bytes: int = 0
    pages: int = 0  # spans may name pages 0 to pages - 1, whose memory is committed on use

    def most_pages(self, slots: int) -> int:
        """The most that a sequence of this length holds at once."""
        if self.kind == RECURRENT:
            return 2
        return pages_for(min(slots, self.window + MAX_ROWS + PAGE - 1) if self.window else slots)


class CacheEntry(NamedTuple):
    """Where one layer keeps its keys and values."""

    group: int
    start: int  # bytes into a page


@dataclass(frozen=True)
class CacheLayout:
    """A page holds the keys and values of PAGE tokens, for each layer of its group in turn."""

    format: Format
    groups: tuple[CacheGroup, ...]
    entries: Mapping[int, CacheEntry]  # by the number that a family gives `store_kv`
    states: Mapping[Convolution | DeltaRule, int]  # the bytes into a recurrent page at which each has its own
    budget: int = 0  # bytes, for the pages of all groups
    step_page_bytes: int = 0  # an encoder has no groups. Its layers use the same pages in turn, for one step

    @classmethod
    def of(cls, network: Network, format: Format, stage: Stage | None = None, kind: str | None = None) -> "CacheLayout":
        """A stage's layout. Every stage has the whole network's groups, with full attention first.

        With a `kind`, all attention layers share one group.
        """
        own = list_stage(network, stage)
        if not network.dims.causal:
            size = max((_entry_bytes(attention, format) for attention in own.stored.values()), default=0)
            return cls(format, (), dict.fromkeys(own.stored, CacheEntry(0, 0)), {}, step_page_bytes=size)
        whole, context = list_stage(network).stored, network.dims.context
        group_of = {entry: CacheGroup(kind) if kind else _group_for(each, context) for entry, each in whole.items()}
        in_order = sorted(set(group_of.values()), key=lambda group: (group.kind != "full", group))
        sizes, entries = dict.fromkeys(in_order, 0), {}
        for entry, attention in own.stored.items():
            group = group_of[entry]
            entries[entry] = CacheEntry(list(sizes).index(group), sizes[group])
            sizes[group] += _entry_bytes(attention, format)
        starts = list(accumulate(map(_state_bytes, own.recurrences), initial=0))
        if list_stage(network).recurrences:
            sizes[CacheGroup(RECURRENT)] = starts[-1]
        groups = tuple(group._replace(page_bytes=size) for group, size in sizes.items())
        return cls(format, groups, entries, dict(zip(own.recurrences, starts, strict=False)))

    @property
    def page_bytes(self) -> int:
        """Of a page of each group."""
        return sum(group.page_bytes for group in self.groups)

    def with_pages(self, count: int) -> "CacheLayout":
        groups = tuple(group._replace(pages=count) for group in self.groups)
        return replace(self, groups=groups, budget=count * self.page_bytes)

    def within(self, budget: int, context: int, beside: Sequence[CacheGroup] = ()) -> "CacheLayout":
        """This layout with the pages that a budget can fill, which it shares with a draft model's groups."""
        groups = [*self.groups, *beside]
        kv_bytes = sum(group.page_bytes for group in groups if group.kind != RECURRENT)
        longest = longest_sequence(groups, budget, MAX_SEQUENCES * round_up(context, PAGE))

        def count(group: CacheGroup) -> int:
            if group.kind == RECURRENT:
                return min(budget // max(1, group.page_bytes), pages_for(longest) + 2 * MAX_SEQUENCES)
            alike = budget // max(1, kv_bytes)  # short sequences have as many in each group
            return min(max(alike, group.most_pages(longest)), pages_for(longest))

        return replace(self, groups=tuple(group._replace(pages=count(group)) for group in self.groups), budget=budget)


def _entry_bytes(attention: AttentionSpec, format: Format) -> int:
    return attention.kv_heads * PageLayout.of(format, attention.head_size).head_entries * format.element_bytes


def _state_bytes(layer: Convolution | DeltaRule) -> int:
    if isinstance(layer, Convolution):
        return 4 * convolution_floats(layer.channels, layer.taps)
    return 4 * layer.value_heads * delta_floats(layer.key_size, layer.value_size)


def _group_for(attention: AttentionSpec, context: int) -> CacheGroup:
    sliding = CacheGroup("sliding", attention.window or 0)
    return sliding if sliding.most_pages(context) < pages_for(context) else CacheGroup("full")


def sequence_bytes(groups: Sequence[CacheGroup], slots: int) -> int:
    """The most that a sequence of this length holds at once."""
    return sum(group.page_bytes * group.most_pages(slots) for group in groups)


def longest_sequence(groups: Sequence[CacheGroup], budget: int, most: int) -> int:
    """The slots of the longest sequence that fits in a budget, up to `most`."""
    return bisect_right(range(1, most + 1), budget, key=lambda slots: sequence_bytes(groups, slots))


def pages_for(slots: int) -> int:
    return ceil_div(slots, PAGE)


def with_own_pages(spans: Sequence[Span]) -> list[Span]:
    """An encoder's spans, with pages that last for their step."""
    starts = list(accumulate((pages_for(len(span.inputs)) for span in spans), initial=0))
    return [span._replace(tables=[range(*pages)]) for span, pages in zip(spans, pairwise(starts), strict=True)]


def first_visible_page(slot: int, window: int) -> int:
    return max(0, slot + 1 - window) // PAGE


def cache_format(name: str | None, quantised: bool, check: CacheCheck | None) -> Format:
    """The format of this name. By default the cache is exact, unless npgpt has rounded the weights anyway."""
    return CACHE_FORMATS[name or ("int8" if check and check.harmless else "float16" if quantised else "float32")]


def key_frames(attention: AttentionSpec, qkv_bias: np.ndarray | None) -> np.ndarray:
    """[KV heads, 2, size in whole groups]: an offset and an axis of length 1, by which an int8 cache keeps its keys.

    Some models' keys are a large constant plus a small signal, and their queries are huge along one direction, which
    would magnify any rounding error there. The biases show both. So a key loses its offset, which the softmax ignores,
    and its coordinate along the axis is kept as a float. This holds only where RoPE leaves the dimensions alone.
    """
    heads, kv_heads, size = attention.heads, attention.kv_heads, attention.head_size
    frames = np.zeros((kv_heads, 2, round_up(size, GROUP)), np.float32)
    if qkv_bias is not None and not (attention.qk_norms or attention.soft_cap):
        queries, keys, _ = np.split(qkv_bias.reshape(-1, size), [heads, heads + kv_heads])
        still = slice(attention.rotary.dims if attention.rotary else 0, size)
        axes = queries.reshape(kv_heads, -1, size)[..., still].mean(1, dtype=np.float64)
        frames[:, 0, still] = keys[:, still]
        frames[:, 1, still] = axes / (np.sqrt(np.square(axes).sum(1, keepdims=True)) + 1e-30)
    return frames
