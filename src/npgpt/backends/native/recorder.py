"""The operations of the native backend. They compute nothing: each adds kernel calls to a list."""

from typing import Any

import numpy as np

from npgpt.backends.cache_layout import PAGE, CacheLayout
from npgpt.backends.native.batch import Batch
from npgpt.backends.native.plan import Buffer, Call, Columns
from npgpt.backends.ops import Activation, AttentionSpec, Linear, Norm, Rotary
from npgpt.backends.step import MAX_ROWS
from npgpt.kernels import calls, registry
from npgpt.system.arrays import aligned_zeros, ceil_div, round_up
from npgpt.weights.format import GROUP, PANEL, TILE, Format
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


def activations(width: int) -> Buffer:
    """A new buffer of float32 rows.

    A row has room for a whole tile after any column. Its stride is never a power of two, which would crowd the CPU's
    cache.
    """
    return Buffer(width, stride=round_up(width, GROUP) + TILE + PANEL)


class Recorder:
    def __init__(self, weights: Weights, batch: Batch, layout: CacheLayout, cache: np.ndarray, threads: int) -> None:
        self._weights, self._batch, self._threads = weights, batch, threads
        self._layout, self._cache = layout, cache
        self._layer = 0  # the next to attend
        self._slots = round_up(batch.slots, PAGE)
        self._tokens = batch.all if layout.layers else batch.wanted
        self._offsets = aligned_zeros((MAX_ROWS,))
        self._constants: dict[tuple[float, int], np.ndarray] = {}

        self.calls: list[Call] = []
        self.embedded: list[Buffer] = []  # where rows that are given in place of ids must be put
        self.matrix_inputs: dict[str, tuple[int, Buffer]] = {}  # each matrix's first call, and its input
        self.rope: dict[Rotary, np.ndarray] = {}  # position tables, for the backend to fill as far as steps reach
        self.alibi: dict[AttentionSpec, np.ndarray] = {}
        self.scratch_floats = calls.MOST_TILES * calls.BLOCK * TILE  # what a thread needs

    def embed(self, tokens: Linear, positions: Linear | None = None) -> Buffer:
        out = activations(tokens.inputs)
        for table in filter(None, (tokens, positions)):
            projection, first = self._weights.projections[table.key], 0
            for part in projection.parts:
                arguments = calls.Embed(
                    out=out,
                    out_stride=out.stride,
                    pieces=self._batch.pieces,
                    ids=self._batch.ids,
                    by_position=table is positions,
                    weights=part.data,
                    panel_stride=part.panel_stride,
                    first_row=first,
                    rows=part.rows,
                    columns=part.columns,
                    gain=part.gain,
                    scale=self._vector(projection.scale, part.columns, default=1),
                    mean_row=self._vector(projection.mean_row, part.columns),
                )
                kernel = registry.EMBED.variant(part.format)
                self.calls.append(Call(kernel, arguments, self._tokens.pieces, label="embedding"))
                first += part.rows
        self.embedded.append(out)
        return out

    def norm(self, x: Any, norm: Norm) -> Buffer:
        out, affine = activations(x.width), self._weights.norms[norm.key]
        arguments = calls.Normalise(
            out=out,
            x=x,
            stride=x.stride,
            width=x.width,
            weight=self._vector(affine.weight, x.width),
            bias=None if norm.rms else self._vector(affine.bias, x.width),
            epsilon=norm.epsilon,
        )
        self.calls.append(
            Call(registry.NORMALISE.variant(), arguments, self._tokens.rows, _ROWS_IN_CHUNK, label="norm")
        )
        return out

    def linear(
        self, x: Any, weight: Linear, *, activation: Activation | None = None, times: Any = None, add: Any = None
    ) -> Buffer:
        self.matrix_inputs[weight.key] = len(self.calls), x
        out, projection = activations(weight.outputs), self._weights.projections[weight.key]
        formats = dict.fromkeys(part.format for part in projection.parts)
        inputs = {each: self._quantise(x, projection, each) if each.integer else x for each in formats}
        # A part writes whole tiles. Where it ends within one, the next part overwrites the excess.
        bias = self._vector(projection.bias, out.width, spare=TILE if len(projection.parts) > 1 else 0)
        first = 0
        for part in projection.parts:
            tiles = ceil_div(part.rows, TILE)
            parts = max(ceil_div(tiles, calls.MOST_TILES), min(tiles, _CHUNKS_FOR_THREAD * self._threads))
            arguments = calls.Matmul(
                out=Columns(out, first),
                out_stride=out.stride,
                x=inputs[part.format],
                x_stride=inputs[part.format].stride,
                weights=part.data,
                panel_stride=part.panel_stride,
                inputs=part.columns,
                tiles=tiles,
                parts=parts,
                gain=part.gain,
                bias=bias[first:],
                offsets=self._offsets if part.format.integer else None,
                activation=_ACTIVATIONS[activation],
                times=times and Columns(times, first),
                add=add and Columns(add, first),
                add_stride=out.stride,
            )
            call = Call(
                registry.MATMUL.variant(part.format),
                arguments,
                self._tokens.rows,
                block=calls.BLOCK,
                parts=parts,
                label="matmul " + ".".join(name for name in weight.key.split(".")[-2:] if not name.isdigit()),
                work=part.rows * part.columns,
                weight_bytes=part.data.nbytes,
            )
            self.calls.append(call)
            first += part.rows
        return out

    def _quantise(self, x: Buffer, projection: Projection, format: Format) -> Buffer:
        """Quantise activations to int8, as a matrix in an integer format needs them."""
        groups = ceil_div(x.width, GROUP)
        words = groups * calls.group_words(format)
        out = Buffer(words, stride=words | PANEL)
        arguments = calls.QuantiseActivations(
            out=out,
            out_stride=out.stride,
            x=x,
            x_stride=x.stride,
            groups=groups,
            shift=self._vector(projection.shift, x.width),
            scale=self._vector(projection.scale, x.width, default=1),
            mean_row=self._vector(projection.mean_row, x.width),
            offsets=self._offsets,
        )
        kernel = registry.QUANTISE_ACTIVATIONS.variant(format)
        self.calls.append(Call(kernel, arguments, self._tokens.rows, _ROWS_IN_CHUNK, label="quantise activations"))
        return out

    def attention(self, qkv: Any, heads: AttentionSpec) -> Buffer:
        out, layout, rotary = activations(heads.count * heads.size), self._layout, heads.rotary
        pairs = rotary.dims // 2 if rotary else 0
        splits = ceil_div(heads.count // heads.kv_count, _HEADS_IN_CHUNK)
        if rotary and rotary not in self.rope:
            self.rope[rotary] = aligned_zeros((self._slots, 2, pairs))
        if heads.alibi and heads not in self.alibi:
            self.alibi[heads] = aligned_zeros((heads.count, self._slots))
        arguments = calls.Attend(
            out=out,
            out_stride=out.stride,
            qkv=qkv,
            qkv_stride=qkv.stride,
            pieces=self._batch.pieces,
            cache=self._cache[layout.offsets[self._layer] :],
            page_stride=layout.page_bytes // layout.format.element_bytes,
            heads=heads.count,
            kv_heads=heads.kv_count,
            size=heads.size,
            splits=splits,
            scale=heads.scale,
            window=heads.window or self._slots,
            rope=self.rope[rotary] if rotary else None,
            pairs=pairs,
            pair_stride=2 if rotary and rotary.adjacent else 1,
            partner=1 if rotary and rotary.adjacent else pairs,
            alibi=self.alibi.get(heads),
            alibi_stride=self._slots,
        )
        kernel = registry.STORE_KV.variant(layout.format)
        self.calls.append(Call(kernel, arguments, self._tokens.pieces, parts=heads.kv_count, label="KV store"))
        self._layer += 1
        if self._layer == len(layout.layers):  # no later layer needs the other tokens' keys
            self._tokens = self._batch.wanted
        call = Call(
            registry.ATTEND.variant(layout.format),
            arguments,
            self._tokens.pieces,
            parts=heads.kv_count * splits,
            label="attention",
            work_by_slot=2 * out.width,
        )
        self.calls.append(call)
        scratch = TILE + calls.PIECE * (2 * round_up(heads.size, TILE) + self._slots + PANEL)
        self.scratch_floats = max(self.scratch_floats, scratch)
        return out

    def _vector(self, values: np.ndarray | None, size: int, default: float = 0, spare: int = 0) -> np.ndarray:
        """`size` float32 values, padded with zeros to whole groups and by at least `spare`."""
        padded = round_up(size + spare, GROUP)
        if values is not None:
            return np.ascontiguousarray(np.pad(values, (0, padded - size)) if padded > size else values, np.float32)
        if (default, size) not in self._constants:
            self._constants[default, size] = aligned_zeros((round_up(size + TILE, GROUP),))
            self._constants[default, size][:size] = default
        return self._constants[default, size]
