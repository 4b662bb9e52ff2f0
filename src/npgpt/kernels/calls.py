"""What the kernels and their callers agree on: sizes, and each kernel's arguments.

Every kernel is `kernel(arguments, first, last, part, scratch)`: it does one part of the work for items `first` to
`last` (tokens, or pieces of sequences), and may use its thread's scratch memory. Strides count elements. Rows of
activations are padded with zeros to a multiple of GROUP.
"""

from typing import Annotated, Any, NamedTuple

from npgpt.weights.format import GROUP, TILE, Format

PAGE = TILE  # cache slots in a page
PIECE = 24  # the most tokens in a piece, and queries that attend together
MOST_TILES = 2  # in one call of a matmul
BLOCK = 128  # the most tokens in one call of a matmul

NO_ACTIVATION, GELU_TANH, GELU_ERF, RELU, SILU = range(5)

# Pointers, by the type of their elements. A caller gives an array, a plan's buffer, or None for a null pointer.
Floats = Annotated[Any, "float32"]
Words = Annotated[Any, "int32"]
Longs = Annotated[Any, "int64"]
Stored = Annotated[Any, "stored"]  # the element of the kernel's format

# A group of quantised activations, in 32-bit words: a float32 scale, the sums' starting word, then the codes.
X_SCALE, X_START, X_CODES = range(3)

# A piece is a run of one sequence's tokens in a step: this many int64 fields.
PIECE_ROW, PIECE_COUNT, PIECE_SLOT, PIECE_POSITION, PIECE_PAGES, PIECE_FIELDS = range(6)


class Embed(NamedTuple):
    """Items are pieces. Writes each token's row of a matrix, or adds its position's."""

    out: Floats
    out_stride: int
    pieces: Longs
    ids: Longs  # negative where the row is given
    by_position: int
    weights: Stored
    panel_stride: int
    first_row: int
    rows: int
    columns: int
    gain: float
    scale: Floats
    mean_row: Floats


class Normalise(NamedTuple):
    """Items are tokens. LayerNorm, or RMSNorm."""

    out: Floats
    x: Floats
    stride: int
    width: int
    weight: Floats
    bias: Floats  # absent for RMSNorm
    epsilon: float


class QuantiseActivations(NamedTuple):
    """Rotates (x - shift) * scale and rounds it to int8, for the integer matmul."""

    out: Words
    out_stride: int
    x: Floats
    x_stride: int
    groups: int
    shift: Floats
    scale: Floats
    mean_row: Floats
    offsets: Floats  # receives mean_row . x


class Matmul(NamedTuple):
    """A part has at most MOST_TILES of the `tiles`. out = activation(gain * w @ x + bias + offset) * times + add."""

    out: Floats
    out_stride: int
    x: Floats
    x_stride: int
    weights: Stored
    panel_stride: int
    inputs: int
    tiles: int
    parts: int
    gain: float
    bias: Floats
    offsets: Floats
    activation: int
    times: Floats
    add: Floats
    add_stride: int
    taps: int = 1  # a convolution joins this many runs of `inputs`, `tap_stride` apart
    tap_stride: int = 0


class Attend(NamedTuple):
    """Items are pieces. `store_kv` has a part for each KV head; `attend` has `splits` of them."""

    out: Floats
    out_stride: int
    qkv: Floats
    qkv_stride: int
    pieces: Longs
    cache: Stored  # this layer's share of page 0
    page_stride: int
    heads: int
    kv_heads: int
    size: int
    splits: int
    scale: float
    window: int
    rope: Floats  # [slot][cosines, sines]
    pairs: int
    pair_stride: int  # from one pair to the next
    partner: int  # from a pair's first dimension to its second
    alibi: Floats  # [head][slot]
    alibi_stride: int


class QuantiseWeights(NamedTuple):
    """A part is a panel. Rounds (weights - mean_row) / scale to codes, with each group's best of several scales."""

    out: Words
    bits: int
    weights: Stored
    panel_stride: int
    columns: int
    gain: float
    mean_row: Floats
    inverse_scale: Floats  # 1 / scale
    shift: Floats
    bias_correction: Floats  # receives (weights - mean_row) @ shift


class ReadMemory(NamedTuple):
    """Reads memory as fast as it can, a part being `size` words from each of several streams."""

    words: Words
    size: int
    streams: int
    stream_stride: int


class TeamState(NamedTuple):
    """`lead` runs rows `first` to `last` of a plan; `follow` helps it as thread number `first`."""

    state: Longs
    threads: int
    yield_cpu: int  # the address of the system's function that yields the CPU


# A plan's row: a kernel, its arguments, where the step's count of items is, and how to cut the work into chunks.
ROW_KERNEL, ROW_ARGUMENTS, ROW_COUNT, ROW_BLOCK, ROW_PARTS, ROW_FIELDS = range(6)

# The team's shared state, in int64s. What different threads write lies a LINE apart.
LINE = 16
TASK, TASK_ROW, LEADING, STOPPED = range(4)
DONE, CURSORS = LINE, 2 * LINE


def head_entries(size: int) -> int:
    """Elements that a KV head takes in a page: keys as panels of slots, then values as tiles of dimensions."""
    return PAGE * (size + (size + TILE - 1) // TILE * TILE)


def group_words(format: Format) -> int:
    """Room for a group of quantised activations: a scale, a starting sum, and codes that a set may widen for int8."""
    return 2 + GROUP // (2 if format.bits == 8 else 4)
