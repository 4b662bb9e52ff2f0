"""The operations of the native backend. They compute nothing: each adds kernel calls to a plan."""

from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from npgpt.backends.native.batch import PIECES, ROWS, WANTED_PIECES, WANTED_ROWS, Batch
from npgpt.backends.native.plan import Call, Plan
from npgpt.backends.ops import Activation, AttentionSpec, Linear, Norm, Rotary
from npgpt.backends.step import MAX_ROWS
from npgpt.kernels import calls
from npgpt.kernels.calls import BLOCK, GROUP, PAGE, PANEL, TILE
from npgpt.system.arrays import aligned_zeros, ceil_div, round_up
from npgpt.weights.matrix import Matrix
from npgpt.weights.projection import Projection, Weights

_ACTIVATIONS = {
    None: calls.NO_ACTIVATION,
    "gelu_tanh": calls.GELU_TANH,
    "gelu_erf": calls.GELU_ERF,
    "relu": calls.RELU,
    "silu": calls.SILU,
}
_CHUNKS_FOR_THREAD = 4  # at least, where a matrix has the tiles, so that threads end together
_ROWS_IN_CHUNK = 4  # for the kernels that work token by token
_HEADS_IN_CHUNK = 6  # that share a KV head


class Buffer(NamedTuple):
    """Rows of activations, padded with zeros. The stride is never a power of two, which would crowd the CPU's cache."""

    memory: np.ndarray
    width: int

    @property
    def stride(self) -> int:
        return self.memory.shape[1]

    @property
    def values(self) -> np.ndarray:
        return self.memory[:, : self.width]


def panel_stride(matrix: Matrix) -> int:
    """In the elements that a kernel steps by."""
    return matrix.data.strides[0] // (1 if matrix.format.coded else matrix.format.bits // 8)


class Recorder:
    def __init__(
        self, plan: Plan, weights: Weights, batch: Batch, cache: np.ndarray, layers: int, slots: int, threads: int
    ) -> None:
        self._threads = threads
        self._plan, self._weights, self._batch, self._cache = plan, weights, batch, cache
        self._layers, self._layer, self._slots = layers, 0, round_up(slots, PAGE)
        self._rows, self._pieces = (plan.hold(batch.counts[n:]) for n in (ROWS, PIECES))
        self._arrays: dict[object, np.ndarray] = {}
        self._taken = Counter[int]()
        self.turns: dict[Rotary, np.ndarray] = {}  # position tables, for the backend to fill as far as steps reach
        self.alibi: dict[AttentionSpec, np.ndarray] = {}

    def start_stage(self) -> None:
        """Blocks share their buffers. Only a block's last call may overwrite its input, and does so in place."""
        self._taken.clear()

    def buffer(self, width: int, name: object = None) -> Buffer:
        if name is None:
            self._taken[width] += 1
            name = self._taken[width]
        return Buffer(self._array((name, width), (MAX_ROWS, round_up(width, GROUP) + PANEL)), width)

    def embed(self, tokens: Linear, positions: Linear | None = None) -> Buffer:
        hold, out = self._plan.hold, self.buffer(tokens.inputs, "input")
        for table in filter(None, (tokens, positions)):
            projection, first = self._weights.projections[table.key], 0
            _, scale, common = self._input_vectors(projection)
            for part in projection.parts:
                arguments = calls.Embed(
                    out=hold(out.memory),
                    out_stride=out.stride,
                    pieces=hold(self._batch.pieces),
                    ids=hold(self._batch.ids),
                    by_position=table is positions,
                    weights=hold(part.data),
                    panel_stride=panel_stride(part),
                    first_row=first,
                    rows=part.rows,
                    columns=part.columns,
                    gain=part.gain,
                    scale=scale,
                    common=common,
                )
                self._plan.calls.append(Call(f"embed_{part.format.name}", arguments, self._pieces, 1, 1, "embedding"))
                first += part.rows
        return out

    def norm(self, x: Any, norm: Norm) -> Buffer:
        hold, out, (weight, bias) = self._plan.hold, self.buffer(x.width), self._weights.norms[norm.key]
        vectors = self._vector(weight, x.width), hold(None) if norm.rms else self._vector(bias, x.width)
        arguments = calls.Normalise(hold(out.memory), hold(x.memory), x.stride, x.width, *vectors, norm.epsilon)
        self._plan.calls.append(Call("normalise", arguments, self._rows, _ROWS_IN_CHUNK, 1, "norm"))
        return out

    def linear(
        self, x: Any, weight: Linear, *, activation: Activation | None = None, times: Any = None, add: Any = None
    ) -> Buffer:
        hold, out, projection = self._plan.hold, self.buffer(weight.outputs), self._weights.projections[weight.key]
        bias, first = self._vector(projection.bias, out.width), 0
        offsets = hold(self._array("offsets", (MAX_ROWS,)))
        formats = dict.fromkeys(part.format for part in projection.parts)
        inputs = {f: self._round(x, projection, f.name, offsets) if f.integer else x.memory for f in formats}
        label = "matmul " + ".".join(name for name in weight.key.split(".")[-2:] if not name.isdigit())
        for part in projection.parts:
            tiles = len(part.data) // 2
            parts = max(ceil_div(tiles, calls.MOST_TILES), min(tiles, _CHUNKS_FOR_THREAD * self._threads))
            arguments = calls.Matmul(
                out=hold(out.memory[:, first:]),
                out_stride=out.stride,
                x=hold(inputs[part.format]),
                x_stride=inputs[part.format].shape[1],
                weights=hold(part.data),
                panel_stride=panel_stride(part),
                inputs=part.columns,
                tiles=tiles,
                parts=parts,
                gain=part.gain,
                bias=bias + 4 * first,
                offsets=offsets if part.format.integer else hold(None),
                activation=_ACTIVATIONS[activation],
                times=hold(times and times.memory[:, first:]),
                add=hold(add and add.memory[:, first:]),
                add_stride=out.stride,
            )
            work = part.rows * part.columns
            self._plan.calls.append(
                Call(
                    f"matmul_{part.format.name}", arguments, self._rows, BLOCK, parts, label, work, 0, part.data.nbytes
                )
            )
            first += part.rows
        return out

    def _round(self, x: Buffer, projection: Projection, format: str, offsets: Any) -> np.ndarray:
        hold, groups = self._plan.hold, ceil_div(x.width, GROUP)
        out = self._array((format, groups), (MAX_ROWS, groups * calls.group_words(format) | PANEL))
        vectors = self._input_vectors(projection)
        arguments = calls.Round(hold(out), out.shape[1], hold(x.memory), x.stride, groups, *vectors, offsets)
        self._plan.calls.append(Call(f"round_{format}", arguments, self._rows, _ROWS_IN_CHUNK, 1, "round to int8"))
        return out

    def attention(self, qkv: Any, heads: AttentionSpec) -> Buffer:
        hold, out, rotary = self._plan.hold, self.buffer(heads.count * heads.size), heads.rotary
        element = np.dtype(np.float16 if self._weights.quantised else np.float32)
        layer_entries, pairs = heads.kv_count * calls.head_entries(heads.size), rotary.dims // 2 if rotary else 0
        splits = ceil_div(heads.count // heads.kv_count, _HEADS_IN_CHUNK)
        if rotary:
            self.turns[rotary] = self._array(rotary, (self._slots, 2, pairs))
        if heads.alibi:
            self.alibi[heads] = self._array(heads, (heads.count, self._slots))
        arguments = calls.Attend(
            out=hold(out.memory),
            out_stride=out.stride,
            qkv=hold(qkv.memory),
            qkv_stride=qkv.stride,
            pieces=hold(self._batch.pieces),
            cache=hold(self._cache.view(element)[self._layer * layer_entries :]),
            page_stride=self._layers * layer_entries,
            heads=heads.count,
            kv_heads=heads.kv_count,
            size=heads.size,
            splits=splits,
            scale=heads.scale,
            window=heads.window or self._slots,
            turns=hold(self.turns[rotary] if rotary else None),
            pairs=pairs,
            pair_stride=2 if rotary and rotary.adjacent else 1,
            partner=1 if rotary and rotary.adjacent else pairs,
            alibi=hold(self.alibi.get(heads)),
            alibi_stride=self._slots,
        )
        self._plan.calls.append(Call(f"remember_{element}", arguments, self._pieces, 1, heads.kv_count, "KV store"))
        self._layer += 1
        if self._layer == self._layers:
            self._rows, self._pieces = (hold(self._batch.counts[n:]) for n in (WANTED_ROWS, WANTED_PIECES))
        parts = heads.kv_count * splits
        self._plan.calls.append(
            Call(f"attend_{element}", arguments, self._pieces, 1, parts, "attention", 0, 2 * out.width)
        )
        return out

    def _array(self, name: object, shape: tuple[int, ...]) -> np.ndarray:
        if name not in self._arrays:
            self._arrays[name] = aligned_zeros(shape)
        return self._arrays[name]

    def _vector(self, values: np.ndarray | None, size: int, default: float = 0) -> Any:
        """The address of `size` float32 values, padded with zeros."""
        padded = round_up(size, GROUP)
        if values is None:
            values = self._array(("constant", default, size), (padded,))
            values[:size] = default
        elif padded > size:
            values = np.pad(values, (0, padded - size))
        return self._plan.hold(np.ascontiguousarray(values, np.float32))

    def _input_vectors(self, projection: Projection) -> tuple[Any, Any, Any]:
        size = projection.parts[0].columns
        shift, scale, common = projection.shift, projection.scale, projection.common
        return self._vector(shift, size), self._vector(scale, size, default=1), self._vector(common, size)


def scratch_floats(head_size: int, slots: int) -> int:
    """What a thread needs for a matmul's tile, or for attention's sums, queries, results and scores."""
    return max(
        calls.MOST_TILES * BLOCK * TILE,
        TILE + calls.PIECE * (2 * round_up(head_size, TILE) + round_up(slots, PAGE) + PANEL),
    )
