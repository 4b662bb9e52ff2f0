"""The step contract: what the engine asks of any backend."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from npgpt.backends.ops import ModelDims
from npgpt.kernels.calls import PAGE as PAGE  # cache slots in a page
from npgpt.kernels.calls import head_entries

MAX_ROWS = 256  # tokens in a step
MAX_OUTPUTS = 64  # tokens whose logits a step returns


class Span(NamedTuple):
    """Consecutive tokens of one sequence. Backends trust every number here: the engine checks them."""

    inputs: Sequence[int] | np.ndarray  # a list of ids, or float32 [tokens, width] to use in place of embeddings
    slot: int  # the first token's place in its sequence, for the cache, the causal mask and rotary
    position: int  # the first token's row in a learned position table; for text it equals `slot`
    pages: Sequence[int]  # the sequence's cache pages, covering at least slots 0 to slot + tokens - 1
    wanted: int  # how many of the last tokens get an output row


class Output(NamedTuple):
    """The wanted rows, span after span. The arrays may be views that the next step overwrites."""

    hidden: np.ndarray  # [rows, width]: after the final norm, or after the last block of a backend with no head
    logits: np.ndarray | None  # [rows, vocab], if the backend has the head
    layers: np.ndarray | None = None  # [blocks, rows, width] if traced: what went into each block


class Backend(Protocol):
    """Runs consecutive blocks; the embedding too if they start the model, and the head if they end it.

    One thread at a time may use it. In a forked child it works with a new thread team.
    """

    def step(self, spans: Sequence[Span], *, trace: bool = False, pause: Callable[[], None] | None = None) -> Output:
        """Run at most MAX_ROWS tokens, of which a backend with the head may be asked for MAX_WANTED.

        Spans of one sequence come in order. A long step calls `pause` a few times a second; if that raises, or
        Ctrl-C arrives, the step is abandoned and may be run again.
        """

    def release(self, pages: Sequence[int]) -> None:
        """Give the memory of these pages back to the system. They may be used again."""

    def close(self) -> None: ...


def page_bytes(dims: ModelDims, layers: int, quantised: bool) -> int:
    """The memory that one page of cache takes: float16 in a quantised model, else float32."""
    return layers * dims.kv_heads * head_entries(dims.head_size) * (2 if quantised else 4)
