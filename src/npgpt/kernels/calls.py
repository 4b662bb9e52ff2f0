"""What the kernels and their callers agree on: sizes, and each kernel's arguments.

Every kernel is `kernel(arguments, first, last, part, scratch)`: it does one part of the work for items `first` to
`last` (tokens, or pieces of sequences), and may use its thread's scratch memory. Strides count elements. Rows of
activations are padded with zeros to a multiple of GROUP.
"""

from enum import IntEnum
from functools import cache
from typing import Annotated, Any, NamedTuple

import numpy as np

from npgpt.system.arrays import round_up
from npgpt.weights.format import GROUP, PANEL, SCALE_TYPES, TILE, Format

PAGE = TILE  # cache slots in a page
PIECE = 24  # the most tokens in a piece, and queries that attend together
KEY_BLOCK = 8 * PAGE  # slots that attention takes at a time. Unlike the tuning, it decides the order of sums
SCORES = KEY_BLOCK + PANEL  # from one query's scores for a block to the next one's
BYTE_BLOCK = 2 * PAGE  # slots whose probabilities share a scale, with an int8 cache
LONGEST_TURN = 1024  # inputs of unrotated codes whose scales a matmul reads at once; the last turn may be half more
MATMUL_ROOM = 3 * LONGEST_TURN // 16 * TILE  # floats of scratch memory for those, or for unpacked weights
TRIALS_AT_ONCE = 4  # of a group's scales, so that their latencies overlap
MAX_PROVISIONAL = 7  # tokens whose inputs a recurrent state keeps, until it is known whether they count
CHANNELS = 16 * PANEL  # in a chunk of a convolution
DRAW_BLOCK = 256  # tokens whose weights are summed together, for sampling

NO_ACTIVATION, GELU_TANH, GELU_ERF, RELU, SILU, CLAMPED_GATE, CLAMPED_UP, SOFT_CAP = range(8)
ACTIVATIONS = None, "gelu_tanh", "gelu_erf", "relu", "silu"  # the first five, as architectures name them

# Pointers, by the type of their elements. A caller gives an array, a plan's buffer, or None for a null pointer.
Floats = Annotated[Any, "float32"]
FloatRows = Annotated[Any, "float32", "strided"]  # the kernel also gets their stride, as `<name>_stride`
Words = Annotated[Any, "int32"]
Longs = Annotated[Any, "int64"]
Stored = Annotated[Any, "stored"]  # the element of the kernel's format

# Quantised activations lie as [group][token]. A group, in 32-bit words, is a float32 scale, the sums' starting word,
# then the codes. One more group follows the last, whose scale is the token's `mean_row . x`.
X_SCALE, X_START, X_CODES = range(3)

# For another program's codes they lie as [group][term][token]. A term is its codes; then, for each run of them, a
# scale, a starting word and the sum of their values; and last, how many terms its group needs.
RUN_SCALE, RUN_START, RUN_SUM, RUN_WORDS = range(4)
OUTLIER = 16  # a group needs a second term if it has a value this many times the token's mean size

# AMX wants each token's codes on a cache line. So there, a group or a term takes two; and groups start within one.
ALIGNED_TERM, X_ORIGIN = 2 * PANEL, PANEL - X_CODES
# For bfloat16 weights on AMX, they lie as [group][token][half][term][16 words]. A word has inputs k and k + 16.
TERMS = 3  # of bfloat16, whose sum is exactly a float32

# Kernels read a coded format's traits from words that `format_traits` makes. The first 16 are its table, four times.
# A field's place is its byte in a block, or 0 if there is none; a shift is the logarithm of a span of inputs.
HAS_TABLE, LOW_BITS, HIGH_BITS, ZERO_POINT, BLOCK_GROUPS, GROUP_BYTES, SCALE_TYPE = range(PANEL, PANEL + 7)
SCALE_SHIFT, GROUP_SHIFT, SCALES, MULTIPLIERS, MINS, ZEROS = range(SCALE_TYPE + 1, SCALE_TYPE + 7)
FLOAT32_SCALES, FLOAT16_SCALES, BFLOAT16_SCALES, EXPONENT_SCALES = range(len(SCALE_TYPES))

# A segment is a run of rows that go to one expert: this many int64 fields.
SEGMENT_EXPERT, SEGMENT_FIRST, SEGMENT_LAST, SEGMENT_FIELDS = range(4)

# A bundle is so many rows that share an adapter, in rising order, and then its number. The last row may be repeated.
BUNDLE, BUNDLE_ADAPTER, BUNDLE_FIELDS = 4, 4, 5
# A factor is a panel of an adapter's A or B: its address, its type (numbered as scales' are), and the inputs it meets.
FACTOR_WEIGHTS, FACTOR_TYPE, FACTOR_FIRST, FACTOR_COUNT, FACTOR_FIELDS = range(5)

# A piece is a run of one sequence's tokens in a step: this many int64 fields.
PIECE_ROW, PIECE_COUNT, PIECE_SLOT, PIECE_POSITION, PIECE_PAGES, PIECE_END, PIECE_FIELDS = range(7)


class Run(NamedTuple):
    """A span, for a recurrence. Its first `unwanted` tokens have their rows apart from the others'."""

    tokens: int
    unwanted: int
    unwanted_row: int
    wanted_row: int
    source: int  # this and the rest are a State's, but at a sequence's start it is negative
    target: int
    replayed: int
    provisional: int


class Embed(NamedTuple):
    """Items are pieces. Writes or adds a row of a matrix: each token's, or its position's."""

    out: FloatRows
    pieces: Longs
    ids: Longs  # negative where the row is given
    by_position: int
    adds: int
    weights: Stored
    traits: Words
    panel_stride: int
    first_row: int
    rows: int
    columns: int
    gain: float
    rotated: int
    scale: Floats
    mean_row: Floats


class Normalise(NamedTuple):
    """Items are tokens. LayerNorm, or RMSNorm of each of several runs of `width` columns."""

    out: Floats
    x: FloatRows
    width: int
    weight: Floats
    bias: Floats  # absent for RMSNorm
    epsilon: float
    add: Floats
    runs: int = 1


class Scale(NamedTuple):
    """Items are tokens. out = x * factor * sigmoid(gates) + add, where a gate takes `run` columns."""

    out: FloatRows
    x: FloatRows
    width: int
    run: int
    factor: float = 1
    add: Floats = None
    gates: FloatRows = None


class Convolve(NamedTuple):
    """Items are runs, and a part has CHANNELS channels. A state is the last rows of x, in whole groups."""

    out: Floats
    x: FloatRows
    runs: Longs
    states: Floats  # this layer's share of page 0
    page_stride: int
    channels: int  # in whole groups
    taps: int
    weights: Floats  # [tap][channel]
    bias: Floats
    zeros: Floats  # a row of them
    activation: int


class Delta(NamedTuple):
    """Items are runs, with `splits` parts for each value head. recurrent.py says what a state holds."""

    out: FloatRows
    qkv: FloatRows
    gates: FloatRows
    runs: Longs
    states: Floats
    page_stride: int
    head_stride: int  # in a state
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    decays: Floats  # exp(log_decay)
    step_bias: Floats
    splits: int


class QuantiseActivations(NamedTuple):
    """Rotates (x - shift) * scale and rounds it to int8, for the integer matmul."""

    out: Words
    tokens: Longs  # the step's count of them
    x: FloatRows
    groups: int
    shift: Floats
    scale: Floats
    mean_row: Floats  # may be absent
    parts: int = 1  # that take the groups in turn; with a mean row, one
    experts: Longs = None  # each row's, if they have a shift and a scale each


class RoundActivations(NamedTuple):
    """Rounds x to int8, for another program's codes. Where that would lose much, a second term holds the remainder.

    For bfloat16 weights on AMX, it splits x into terms of that type.
    """

    out: Words
    tokens: Longs
    x: FloatRows
    width: int


class Gather(NamedTuple):
    """Items are rows. out[row, k] = x[rows[row], columns[k]] * scale[k]; `rows`, or the other two, may be absent."""

    out: Floats
    x: FloatRows
    width: int
    rows: Longs
    columns: Words
    scale: Floats


class Route(NamedTuple):
    """Chooses each token's experts, and sorts the choices by expert: each becomes a row for their matmuls."""

    experts: int
    chosen: int
    longest_segment: int
    counts: Longs  # receives the number of rows, and of segments
    segments: Longs
    sources: Longs  # each row's token
    row_experts: Longs
    expert_rows: Longs  # [token][choice]: its row
    shares: Floats  # [token][choice]: its weight in the token's output
    tokens: Longs = None  # this and the rest are one layer's own
    logits: FloatRows = None
    renormalise: int = False
    scales: Floats = None  # [expert]


class Combine(NamedTuple):
    """Items are tokens. Sums the rows of each one's experts, by their shares, and adds `add`."""

    out: Floats
    x: FloatRows
    width: int
    expert_rows: Longs
    shares: Floats
    chosen: int
    add: Floats


class Matmul(NamedTuple):
    """Items are tokens, and the parts share the tiles. out = activation(gain * w @ x + bias) * times + add.

    With experts, items are segments, and `tiles` counts one expert's.
    """

    out: FloatRows
    x: FloatRows  # for codes, quantised
    tokens: Longs
    weights: Stored
    traits: Words
    panel_stride: int
    inputs: int
    tiles: int
    parts: int
    gain: float
    bias: Floats
    activation: int
    times: Floats
    add: FloatRows
    prefetch: int  # this and the next two are a Tuning's
    pass_bytes: int
    tile_tokens: int
    has_offsets: int = False  # whether to add each token's `mean_row . x`
    parts_in_chunk: int = 1
    taps: int = 1  # a convolution joins this many runs of `inputs`, `tap_stride` apart
    tap_stride: int = 0
    limit: float = 0  # of the clamped activations, and of the soft cap
    segments: Longs = None
    bundles: Longs = None  # this and the rest are for adapters
    bundle_count: Longs = None
    factors: Longs = None  # [adapter][panel], of B
    reduced: FloatRows = None  # what B multiplies
    affines: Floats = None  # [adapter][gain, bias][output], before the activation; absent if no adapter has them
    row_adapters: Longs = None  # negative for none


class Reduce(NamedTuple):
    """Items are bundles, and a part is a panel. out = scales * (A @ x), with each row's adapter."""

    out: FloatRows
    x: FloatRows
    tokens: Longs  # later rows are not needed
    bundles: Longs
    factors: Longs  # [adapter][panel]
    scales: Floats  # [adapter][panel][16 rows]
    panels: int


class Phase(IntEnum):
    """What a call of `attend` does."""

    WHOLE, SCORES, VALUES = range(3)


class Cut(NamedTuple):
    """How a step cuts a call of `attend`: each piece into `by_queries * runs` items."""

    items: int
    phase: int = Phase.WHOLE
    by_queries: int = 1
    runs: int = 1  # of pages, for the scores; of dimensions, for the values
    rows: int = 0  # of the step, if it has two phases

    @classmethod
    def of(cls, pieces: int, phase: Phase, by_queries: int = 1, runs: int = 1, rows: int = 0) -> "Cut":
        return cls(pieces * by_queries * runs, phase, by_queries, runs, rows)


class Attend(NamedTuple):
    """`store_kv` takes pieces, with a part for each KV head. `attend` takes a Cut's items, with `splits` for each."""

    out: FloatRows
    qkv: FloatRows
    pieces: Longs
    page_tables: Longs  # each piece's sequence has one, which starts at its PIECE_PAGES
    cache: Stored  # this layer's share of page 0
    page_stride: int
    key_panel: int  # this and the next three are a PageLayout's
    extras_start: int
    values_start: int
    head_entries: int
    heads: int
    kv_heads: int
    size: int
    scale: float
    window: int
    ahead: int  # slots that a query sees, from its own on
    soft_cap: float
    query_gains: Floats  # [position]
    qk_norms: Floats  # [query, key][weight, bias][size, in whole groups]
    centred: int  # whether those are LayerNorms
    epsilon: float
    rope: Floats  # [position][cosines, sines][rope_width], from PositionTables
    rope_width: int
    partner: int  # from a pair's first dimension to its second
    key_frames: Floats  # for an int8 cache: [KV head][offset, axis][size, in whole groups]
    score_bias: FloatRows  # [head][the key's slot, less the query's if `relative`]
    relative: int
    sinks: Floats  # [head]
    splits: int = 1
    cut: Longs = None
    scores: Floats = None  # [block][query][SCORES]: what one phase leaves for the next


class QuantiseWeights(NamedTuple):
    """A part is a tile. Rotates (weights - mean_row) / scale and rounds it, with each group's best of several scales.

    The last four are GPTQ's, in the order in which groups are rounded. Without `feedback`, codes are the nearest.
    """

    out: Words
    bits: int
    weights: Stored
    traits: Words
    panel_stride: int
    columns: int
    gain: float
    mean_row: Floats
    inverse_scale: Floats  # 1 / scale
    shift: Floats
    bias_correction: Floats  # receives (weights - mean_row) @ shift
    levels: Words  # INT4's traits
    stretches: Floats  # for each trial, the value that a group's extreme weight is to have
    trials: int  # a multiple of TRIALS_AT_ONCE
    order: Longs
    span: int  # inputs that compensate for each other
    feedback: Floats  # [input][span]: the share that an input takes of the error of each earlier one in its span
    importance: Floats  # [input]: the cost of the squared error that is left in it


class Choice(NamedTuple):
    """How to choose a token from a row of logits."""

    row: int
    size: int  # the tokens that may be chosen
    scale: float  # 1 / temperature, or 0 for the likeliest token
    top_k: int  # or 0
    top_p: float
    min_p: float
    key: int  # of the random numbers


class Draw(NamedTuple):
    """Items are choices. Leaves each one's token, or -1 if its logits hold NaN or have no finite maximum."""

    tokens: Longs
    logits: Longs  # their address, and the bytes from one row to the next
    choices: Longs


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
    """`lead` runs rows `first` to `last` of a plan, for a slice of time; `follow` helps it as thread `first`."""

    state: Longs
    threads: int
    slice_nanoseconds: int
    yield_cpu: int  # this and the rest are addresses of the system's functions
    timespec_get: int
    acquire_lock: int
    release_lock: int


# A plan's row: a kernel, its arguments, where the step's count of items is, and how to cut the work into chunks.
ROW_KERNEL, ROW_ARGUMENTS, ROW_COUNT, ROW_BLOCK, ROW_PARTS, ROW_BY_PART, ROW_NANOSECONDS = range(7)
# Then the three fields of the next matmul's `Streams`, and the address of a row that is fused with this one, or 0.
ROW_UPCOMING, ROW_FUSED, ROW_FIELDS = 7, 10, 11

# The team's shared state, in int64s. What different threads write lies a LINE apart.
LINE = 16
TASK, TASK_ROW, LEADING, STOPPED, UPCOMING = range(5)  # the last has three, as in a row, but with a thread's share
DONE, REACHED, CLOCK = LINE, 2 * LINE, 2 * LINE + 1
OWN_STATE = 4 * LINE  # room for all that, and the size of each thread's own state, which follows
CURSOR, GROUP_DONE, ASLEEP, LOCK = 0, LINE, 2 * LINE, 2 * LINE + 1
PREFETCHED = 3 * LINE  # has two: the weights, and the bytes so far

THREAD_NANOSECONDS = 250  # of a call's work, that repay one more thread
NEIGHBOURS = 4  # queues that a thread drains at once, with its own
QUEUES_IN_GROUP = 8  # whose finished chunks are counted together


class PageLayout(NamedTuple):
    """A KV head's share of a page, in elements. attention.py and int8_attention.py say what its parts hold."""

    key_panel: int  # from the first panel of keys to the second
    extras_start: int
    values_start: int
    head_entries: int  # in all

    @classmethod
    def of(cls, format: Format, size: int) -> "PageLayout":
        keys = format.nbytes(PAGE, size) // format.element_bytes
        values_start = keys + (2 * 4 * PAGE if format.coded else 0)
        return cls(keys // 2, keys, values_start, values_start + PAGE * round_up(size, TILE))


def attention_scratch(size: int) -> int:
    """Floats of scratch memory that attention needs, whatever the length of the context."""
    return (2 * PIECE + 2) * round_up(size, GROUP) + PIECE * (KEY_BLOCK + 4 * PANEL) + 2 * KEY_BLOCK


def convolution_floats(channels: int, taps: int) -> int:
    """In a convolution's state."""
    return (taps - 1 + MAX_PROVISIONAL) * round_up(channels, GROUP)


def delta_floats(key_size: int, value_size: int) -> int:
    """In a value head's state."""
    keys, values = round_up(key_size, PANEL), round_up(value_size, PANEL)
    return key_size * values + MAX_PROVISIONAL * (PANEL + keys + values)


def recurrence_scratch(rows: int, size: int) -> int:
    """Floats of scratch memory, for a convolution of `size` taps or a delta rule with keys of that size."""
    return (rows + MAX_PROVISIONAL + size + 2) * PANEL


def draw_scratch(vocab: int) -> int:
    """Floats of scratch memory that `draw` needs."""
    return 3 * round_up(vocab, DRAW_BLOCK)


def quantiser_scratch(span: int) -> int:
    """Floats of scratch memory that `quantise_weights` needs."""
    return (span + GROUP) * TILE + (TRIALS_AT_ONCE + 1) * (GROUP + 2) * PANEL


def group_words(format: Format) -> int:
    """Room for a group of quantised activations, whose codes a kernel set may widen or align."""
    if not format.coded:
        return TERMS * GROUP // 2
    codes = GROUP // (2 if format.value_bits == 8 else 4)
    terms, about = (1, X_CODES) if format.rotated else (2, GROUP // format.run * RUN_WORDS + 1)
    return terms * max(codes + about, ALIGNED_TERM)


@cache
def format_traits(format: Format) -> np.ndarray | None:
    if not format.coded:
        return None
    traits, places = np.zeros(ZEROS + 1, np.int32), {name: field.start for name, field in format.fields.items()}
    if format.table:
        traits[:PANEL].view(np.uint8)[:] = np.tile(format.table, 4) + format.zero_point
    traits[HAS_TABLE], traits[ZERO_POINT] = bool(format.table), format.zero_point
    traits[LOW_BITS], traits[HIGH_BITS] = format.planes
    traits[BLOCK_GROUPS], traits[GROUP_BYTES] = format.block // GROUP, format.block_bytes * GROUP // format.block
    traits[SCALE_TYPE] = list(SCALE_TYPES).index(format.scale_type)
    traits[SCALE_SHIFT], traits[GROUP_SHIFT] = np.log2([format.fields["scales"].span, format.group])
    traits[SCALES:] = [places.get(name, 0) for name in ("scales", "multipliers", "mins", "zeros")]
    if format.offsets == "zeros":
        traits[MINS] = traits[SCALES]
    return traits
