"""The step contract: what the engine asks of any backend."""

from collections.abc import Callable, Mapping, Sequence
from enum import Flag, auto
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np

if TYPE_CHECKING:
    from npgpt.backends.cache_layout import CacheGroup

MAX_ROWS = 256  # tokens in a step
MAX_SEQUENCES = 64  # that run at once


class Need(Flag):
    """What a span wants back for its wanted tokens, besides their hidden states."""

    HIDDEN = 0  # nothing else, so the head's matmul may be skipped
    LOGITS = auto()
    LAYERS = auto()  # what goes into each block
    MATRIX_INPUTS = auto()  # what goes into each matrix, for calibration


class Span(NamedTuple):
    """Consecutive tokens of one sequence. Backends trust every number here: the engine checks them."""

    inputs: Sequence[int] | np.ndarray  # a list of ids, or float32 [tokens, width] to use in place of embeddings
    slot: int  # the first token's place in its sequence, for the cache and the causal mask
    position: int  # the first token's position, for RoPE or a learned table; for text it equals `slot`
    tables: Sequence[Sequence[int]]  # its pages in each cache group, to its last token. One out of sight may be any
    wanted: int  # how many of the last tokens get an output row
    need: Need = Need.LOGITS
    long: bool = False  # whether its sequence is past the model's short context


class Output(NamedTuple):
    """The wanted rows, span after span. What no span needs is None. The next step may overwrite the arrays."""

    hidden: np.ndarray  # [rows, width]: after the final norm, or after the last block of a stage with no head
    logits: np.ndarray | None = None  # [rows, vocab]
    layers: np.ndarray | None = None  # [blocks, rows, width]
    matrix_inputs: Mapping[str, np.ndarray] | None = None  # [rows, inputs], by the Linear's key


Pause = Callable[[], None] | None


class Backend(Protocol):
    """Runs a stage of a network, and holds its KV cache.

    One thread at a time may use it. In a forked child it works with a new thread team.
    """

    groups: tuple["CacheGroup", ...]
    budget: int  # bytes, for the pages of all groups, and of a draft model's
    precision: str
    arithmetic: str  # names all that decides its bits, besides the weights and npgpt's source
    weight_bytes: int

    def step(self, spans: Sequence[Span], pause: Pause = None) -> Output:
        """Run at most MAX_ROWS tokens.

        Spans of one sequence come in order. A long step calls `pause` a few times a second; if that raises, or
        Ctrl-C arrives, the step is abandoned and may be run again.
        """

    def read_pages(self, pages: Sequence[int]) -> list[bytes]:
        """A copy of one page of each group."""

    def write_pages(self, pages: Sequence[int], parts: Sequence[bytes | memoryview]) -> None:
        """Fill one page of each group with what `read_pages` gave, here or in a backend that is just like this."""

    def release(self, group: int, pages: Sequence[int]) -> None:
        """Give the memory of these pages back to the system. They may be used again."""

    def close(self) -> None: ...


def joint_need(spans: Sequence[Span]) -> Need:
    """All that a step must give for these spans."""
    need = spans[0].need
    for span in spans:
        if span.need is not need:
            need |= span.need
    return need
