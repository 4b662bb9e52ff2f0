"""What the kernels and their callers agree on: sizes, and each kernel's arguments.

Every kernel is `kernel(arguments, first, last, part, scratch)`: it does one part of the work for items `first` to
`last` (tokens, or pieces of sequences), and may use its thread's scratch memory. Strides count elements. Rows of
activations are padded with zeros to a multiple of GROUP.
"""

from typing import Annotated, Any, NamedTuple

from npgpt.system.arrays import round_up
from npgpt.weights.format import GROUP, PANEL, TILE, Format

PAGE = TILE  # cache slots in a page
PIECE = 24  # the most tokens in a piece, and queries that attend together
KEY_BLOCK = 8 * PAGE  # slots that attention takes at a time. Unlike the tuning, it decides the order of sums
DRAW_BLOCK = 256  # tokens whose weights are summed together, for sampling

NO_ACTIVATION, GELU_TANH, GELU_ERF, RELU, SILU = range(5)

# Pointers, by the type of their elements. A caller gives an array, a plan's buffer, or None for a null pointer.
Floats = Annotated[Any, "float32"]
Words = Annotated[Any, "int32"]
Longs = Annotated[Any, "int64"]
Stored = Annotated[Any, "stored"]  # the element of the kernel's format

# Quantised activations lie as [group][token]. A group, in 32-bit words, is a float32 scale, the sums' starting word,
# then the codes. One more group follows the last, whose scale is the token's `mean_row . x`.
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
    add: Floats


class QuantiseActivations(NamedTuple):
    """Rotates (x - shift) * scale and rounds it to int8, for the integer matmul."""

    out: Words
    tokens: Longs  # the step's count of them
    x: Floats
    x_stride: int
    groups: int
    shift: Floats
    scale: Floats
    mean_row: Floats  # may be absent
    parts: int = 1  # that take the groups in turn; with a mean row, one


class Matmul(NamedTuple):
    """Items are tokens, and the parts share the tiles. out = activation(gain * w @ x + bias) * times + add."""

    out: Floats
    out_stride: int
    x: Floats  # for an integer format, quantised
    x_stride: int
    tokens: Longs
    weights: Stored
    panel_stride: int
    inputs: int
    tiles: int
    parts: int
    gain: float
    bias: Floats
    activation: int
    times: Floats
    add: Floats
    add_stride: int
    prefetch: int  # this and the next two are a Tuning's
    pass_bytes: int
    tile_tokens: int
    has_offsets: int = False  # whether to add each token's `mean_row . x`
    parts_in_chunk: int = 1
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
    qk_norms: Floats  # [query, key][weight, bias][size, in whole groups]
    centred: int  # whether those are LayerNorms
    epsilon: float
    rope: Floats  # [position][cosines, sines][rope_width], from `rope_lanes`
    rope_width: int
    partner: int  # from a pair's first dimension to its second
    key_frames: Floats  # for an int8 cache: [KV head][offset, axis][size, in whole groups]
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


class Draw(NamedTuple):
    """Draws one token from logits, as `engine/sampling.py` does in NumPy, and leaves it in `token`."""

    token: Longs
    logits: Floats
    size: int
    peak: float  # the largest logit
    scale: float  # 1 / temperature
    top_p: float
    min_p: float
    key: int  # of the random numbers


class MultiplyRegisters(NamedTuple):
    """Multiplies as the format's matmul does, but reads no memory. Leaves its count of multiply-adds in `done`."""

    done: Longs
    rounds: int


class ReadMemory(NamedTuple):
    """Reads memory as fast as it can, a part being `size` words from each of several streams."""

    words: Words
    size: int
    streams: int
    stream_stride: int
    ahead: int  # the prefetch distance


class TeamState(NamedTuple):
    """`lead` runs rows `first` to `last` of a plan; `follow` helps it as thread number `first`."""

    state: Longs
    threads: int
    yield_cpu: int  # the address of the system's function that yields the CPU


# A plan's row: a kernel, its arguments, where the step's count of items is, and how to cut the work into chunks.
ROW_KERNEL, ROW_ARGUMENTS, ROW_COUNT, ROW_BLOCK, ROW_PARTS, ROW_BY_PART = range(6)
# Then the three fields of the next matmul's `Streams`, and the address of a row that is fused with this one, or 0.
ROW_UPCOMING, ROW_FUSED, ROW_FIELDS = 6, 9, 10

# The team's shared state, in int64s. What different threads write lies a LINE apart.
LINE = 16
TASK, TASK_ROW, LEADING, STOPPED, UPCOMING = range(5)  # the last has three, as in a row, but with a thread's share
DONE, CURSORS = LINE, 2 * LINE


def head_entries(format: Format, size: int) -> int:
    """Elements that a KV head takes in a page. attention.py has the layout."""
    values = PAGE * round_up(size, TILE)
    return values + (format.nbytes(PAGE, size) + 2 * 4 * PAGE if format.coded else PAGE * size)


def attention_scratch(size: int) -> int:
    """Floats of scratch memory that attention needs, whatever the length of the context."""
    return (2 * PIECE + 2) * round_up(size, GROUP) + PIECE * (KEY_BLOCK + 4 * PANEL)


def group_words(format: Format) -> int:
    """Room for a group of quantised activations: a scale, a starting sum, and codes that a set may widen for int8."""
    return 2 + GROUP // (2 if format.bits == 8 else 4)
