"""The step contract: what the engine asks of any backend."""

from collections.abc import Callable, Mapping, Sequence
from enum import Flag, auto
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np

from npgpt.kernels.calls import MAX_PROVISIONAL as MAX_PROVISIONAL

if TYPE_CHECKING:
    from npgpt.backends.cache_layout import CacheGroup

MAX_ROWS = 256  # tokens in a step; an encoder's may have as many as its context
MAX_SEQUENCES = 64  # that run at once


class Need(Flag):
    """What a span wants back for its wanted tokens, besides their hidden states."""

    HIDDEN = 0  # nothing else, so the head's matmul may be skipped
    LOGITS = auto()
    LAYERS = auto()  # what goes into each block
    MATRIX_INPUTS = auto()  # what goes into each matrix, for calibration
    QKV = auto()  # what goes into each attention


class State(NamedTuple):
    """Where a span's recurrent state is: two pages of the last cache group.

    A page holds the state after some token, and the inputs of a few provisional tokens after that. A later span takes
    in as many of those as have turned out right.
    """

    source: int  # is only read, and not at slot 0
    target: int  # may be the source, if `replayed` is 0; but then the step can't be run again
    replayed: int = 0  # of the source's provisional tokens, those that come before the span
    provisional: int = 0  # the last of those and the span's, up to MAX_PROVISIONAL, that the target's state leaves out


class Span(NamedTuple):
    """Consecutive tokens of one sequence. Backends trust every number here: the engine checks them."""

    inputs: Sequence[int] | np.ndarray  # a list of ids, or float32 [tokens, width] to use in place of embeddings
    slot: int  # the first token's place in its sequence, for the cache and the causal mask
    position: int  # the first token's position, for RoPE or a learned table; for text it equals `slot`
    tables: Sequence[Sequence[int]]  # its pages in each KV group, to its last token. One out of sight may be any
    wanted: int  # how many of the last tokens get an output row
    need: Need = Need.LOGITS
    long: bool = False  # whether its sequence is past the model's short context
    state: State | None = None  # if the model has one. Such a sequence has one span in a step
    adapter: int = 0  # which of the weights' named adapters it takes, counted from 1
    steer: Mapping[int, np.ndarray] | None = None  # by block: float32 [width], to add to what goes into it
    given: np.ndarray | None = None  # [tokens, width]: what `Ops.given` gives
    second: int | None = None  # for an encoder: the index of the first token of type 1

    def positions_and_types(self, padding: int | None) -> tuple[np.ndarray, np.ndarray]:
        """Of its tokens. ModelDims explains `padding`."""
        indices = np.arange(len(self.inputs))
        types = indices >= (len(indices) if self.second is None else self.second)
        if padding is None or isinstance(self.inputs, np.ndarray):
            return self.position + indices, types.astype(int)
        counted = np.not_equal(self.inputs, padding)
        return padding + counted.cumsum() * counted, types.astype(int)


class Output(NamedTuple):
    """The wanted rows, span after span. What no span needs is None. The next step may overwrite the arrays."""

    hidden: np.ndarray  # [rows, width]: after the final norm, or after the last block of a stage with no head
    logits: np.ndarray | None = None  # [rows, vocab]
    layers: np.ndarray | None = None  # [blocks, rows, width]
    matrix_inputs: Mapping[str, np.ndarray] | None = None  # [rows, inputs], by the Linear's key
    qkv: Mapping[int, np.ndarray] | None = None  # [rows, columns], by block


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

    def read_pages(self, pages: Sequence[int | None]) -> list[bytes]:
        """A copy of one page of each group. For None, it is empty."""

    def write_pages(self, pages: Sequence[int | None], parts: Sequence[bytes | memoryview]) -> None:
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
