"""The operations of the native backend. They compute nothing: each adds kernel calls to a list."""

from typing import Any

import numpy as np

from npgpt.backends.cache_layout import PAGE, CacheLayout, key_frames
from npgpt.backends.native.batch import Batch
from npgpt.backends.native.plan import Buffer, Call, Columns, Streams
from npgpt.backends.ops import Activation, AttentionSpec, Linear, Norm, Rotary
from npgpt.kernels import calls, registry
from npgpt.kernels.sets import Tuning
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
FLOAT_TILE_TOKENS = 8  # each row of floats takes a register for its address, and x86 has too few for more
_ROWS_IN_CHUNK = 4  # for the kernels that work token by token
_HEADS_IN_CHUNK = 6  # that share a KV head


def activations(width: int) -> Buffer:
    """A new buffer of float32 rows.

    A row has room for a whole tile after any column. Its stride is never a power of two, which would crowd the CPU's
    cache.
    """
    return Buffer(width, stride=round_up(width, GROUP) + TILE + PANEL)


def rope_lanes(rotary: Rotary, slots: np.ndarray, long: bool = False) -> np.ndarray:
    """RoPE's table as the kernels read it: in whole vectors, and with adjacent pairs' entries doubled."""
    table = rotary.table(slots, long)
    if rotary.adjacent or rotary.dims == 2:
        table = table.repeat(2, axis=2)
        table[:, 1, ::2] *= -1
    lanes = np.zeros((len(slots), 2, round_up(table.shape[2], PANEL)), np.float32)
    lanes[:, 0] = 1
    lanes[..., : table.shape[2]] = table
    return lanes


class Recorder:
    def __init__(
        self, weights: Weights, batch: Batch, layout: CacheLayout, cache: np.ndarray, threads: int, tuning: Tuning
    ) -> None:
        self._weights, self._batch = weights, batch
        self._threads, self._tuning = threads, tuning
        self._layout, self._cache = layout, cache
        self._layer = 0  # the next to attend
        self._slots = round_up(batch.slots, PAGE)
        self._tokens = batch.all if layout.layers else batch.wanted
        self._makers: dict[Buffer, int] = {}  # the last call that writes each buffer
        self._biases: dict[Buffer, np.ndarray | None] = {}  # of the matmuls that made them
        self._constants: dict[tuple[float, int], np.ndarray] = {}

        self.calls: list[Call] = []
        self.embedded: list[Buffer] = []  # where rows that are given in place of ids must be put
        self.matrix_inputs: dict[str, tuple[int, Buffer]] = {}  # each matrix's input, and the call after its maker
        self.rope: dict[Rotary, np.ndarray] = {}  # position tables, for the backend to fill as far as steps reach
        self.alibi: dict[AttentionSpec, np.ndarray] = {}
        self.scratch_floats = max(tuning.streams * tuning.block * TILE, (PANEL + 1) * GROUP)  # what a thread needs

    def embed(self, tokens: Linear, positions: Linear | None = None, *, gain: float = 1) -> Buffer:
        out = activations(tokens.inputs)
        for table in filter(None, (tokens, positions)):
            projection, first = self._weights.projections[table.key], 0
            factor = np.float32(gain if table is tokens else 1)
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
                    scale=self._vector(projection.scale, part.columns, default=1) * factor,
                    mean_row=self._vector(projection.mean_row, part.columns) * factor,
                )
                kernel = registry.EMBED.variant(part.format)
                self.calls.append(Call(kernel, arguments, self._tokens.pieces, label="embedding"))
                first += part.rows
        self._makers[out] = len(self.calls) - 1
        self.embedded.append(out)
        return out

    def norm(self, x: Any, norm: Norm, *, add: Any = None) -> Buffer:
        out, affine = activations(x.width), self._weights.norms[norm.key]
        arguments = calls.Normalise(
            out=out,
            x=x,
            stride=x.stride,
            width=x.width,
            weight=self._vector(affine.weight + norm.offset if norm.offset else affine.weight, x.width),
            bias=None if norm.rms else self._vector(affine.bias, x.width),
            epsilon=norm.epsilon,
            add=add,
        )
        self._add(Call(registry.NORMALISE.variant(), arguments, self._tokens.rows, _ROWS_IN_CHUNK, label="norm"), out)
        return out

    def linear(
        self, x: Any, weight: Linear, *, activation: Activation | None = None, times: Any = None, add: Any = None
    ) -> Buffer:
        self.matrix_inputs[weight.key] = self._makers.get(x, -1) + 1, x
        out, projection, tuning = activations(weight.outputs), self._weights.projections[weight.key], self._tuning
        self._biases[out] = projection.bias
        formats = dict.fromkeys(part.format for part in projection.parts)
        inputs = {each: self._quantise(x, projection, each) if each.integer else x for each in formats}
        # A part writes whole tiles. Where it ends within one, the next part overwrites the excess.
        bias = self._vector(projection.bias, out.width, spare=TILE if len(projection.parts) > 1 else 0)
        first = 0
        for part in projection.parts:
            tiles = ceil_div(part.rows, TILE)
            parts = max(ceil_div(tiles, tuning.streams), min(tiles, tuning.chunks * self._threads))
            arguments = calls.Matmul(
                out=Columns(out, first),
                out_stride=out.stride,
                x=inputs[part.format],
                x_stride=inputs[part.format].stride,
                tokens=self._tokens.rows,
                weights=part.data,
                panel_stride=part.panel_stride,
                inputs=part.columns,
                tiles=tiles,
                parts=parts,
                gain=part.gain,
                bias=bias[first:],
                activation=_ACTIVATIONS[activation],
                times=times and Columns(times, first),
                add=add and Columns(add, first),
                add_stride=out.stride,
                prefetch=tuning.prefetch,
                pass_bytes=tuning.pass_bytes,
                tile_tokens=tuning.tile_tokens if part.format.integer else FLOAT_TILE_TOKENS,
                has_offsets=projection.mean_row is not None,
            )
            call = Call(
                registry.MATMUL.variant(part.format),
                arguments,
                self._tokens.rows,
                block=tuning.block,
                parts=parts,
                label="matmul " + ".".join(name for name in weight.key.split(".")[-2:] if not name.isdigit()),
                work=part.rows * part.columns,
                weight_bytes=part.data.nbytes,
                streams=Streams(part.data.ctypes.data, parts * part.data.strides[0], part.data.nbytes // 2),
            )
            self._add(call, out, fuse=len(projection.parts) == 1 and self._is_gate(call, times, x))
            first += part.rows
        return out

    def _is_gate(self, call: Call, times: Buffer | None, x: Buffer) -> bool:
        """Whether a matmul is multiplied by the output of the last call, and is cut into the same chunks."""
        if times is None or times is x or self._makers.get(times) != len(self.calls) - 1:
            return False
        last = self.calls[-1]
        alike = isinstance(last.arguments, calls.Matmul) and last.arguments.tiles == call.arguments.tiles
        return alike and last.arguments.out.first == 0 and self._makers.get(x) != len(self.calls) - 1

    def _by_groups(self, call: Call, x: Buffer) -> Call | None:
        """The matmul that makes x, cut so that each chunk makes whole groups of it, if that leaves enough chunks."""
        matmuls = [call, *call.fused]
        if not all(isinstance(each.arguments, calls.Matmul) for each in matmuls):
            return None
        tiles, (chunks, spare) = call.arguments.tiles, divmod(call.parts, GROUP // PANEL)
        if spare or tiles % call.parts or tiles * TILE != x.width or chunks < self._tuning.chunks * self._threads:
            return None
        first, *fused = (
            each._replace(arguments=each.arguments._replace(parts_in_chunk=GROUP // PANEL)) for each in matmuls
        )
        return first._replace(parts=chunks, fused=tuple(fused))

    def _add(self, call: Call, out: Buffer, fuse: bool = False) -> None:
        self.calls.append(self.calls.pop().fuse(call) if fuse else call)
        self._makers[out] = len(self.calls) - 1

    def _quantise(self, x: Buffer, projection: Projection, format: Format) -> Buffer:
        """Quantise activations to int8, as a matrix in an integer format needs them."""
        groups = ceil_div(x.width, GROUP)
        words = (groups + 1) * calls.group_words(format)
        out = Buffer(words, stride=words)
        arguments = calls.QuantiseActivations(
            out=out,
            tokens=self._tokens.rows,
            x=x,
            x_stride=x.stride,
            groups=groups,
            shift=self._vector(projection.shift, x.width),
            scale=self._vector(projection.scale, x.width, default=1),
            mean_row=None if projection.mean_row is None else self._vector(projection.mean_row, x.width),
        )
        kernel = registry.QUANTISE_ACTIVATIONS.variant(format)
        call = Call(kernel, arguments, self._tokens.rows, _ROWS_IN_CHUNK, label="quantise activations")
        maker = self.calls[self._makers[x]] if x in self._makers else None
        if maker and maker.items is not call.items:  # it ran on all tokens, and only the wanted ones go on
            maker = None
        if maker and isinstance(maker.arguments, calls.Normalise):
            self.calls[self._makers[x]] = maker.fuse(call)
        elif maker and projection.mean_row is None and (regrouped := self._by_groups(maker, x)):
            parts = regrouped.parts
            self.calls[self._makers[x]] = regrouped.fuse(call._replace(arguments=arguments._replace(parts=parts)))
        else:
            self._add(call, out)
        return out

    def attention(self, qkv: Any, heads: AttentionSpec) -> Buffer:
        out, layout, rotary = activations(heads.count * heads.size), self._layout, heads.rotary
        splits = ceil_div(heads.count // heads.kv_count, _HEADS_IN_CHUNK)
        if rotary and rotary not in self.rope:
            self.rope[rotary] = aligned_zeros(
                (2 * self._slots if rotary.long_divisors else self._slots, *rope_lanes(rotary, np.arange(1)).shape[1:])
            )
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
            qk_norms=self._qk_norms(heads.qk_norms) if heads.qk_norms else None,
            centred=bool(heads.qk_norms and not heads.qk_norms[0].rms),
            epsilon=heads.qk_norms[0].epsilon if heads.qk_norms else 0,
            rope=self.rope[rotary] if rotary else None,
            rope_width=self.rope[rotary].shape[2] if rotary else 0,
            partner=rotary.dims // 2 if rotary and not rotary.adjacent else 1,
            key_frames=key_frames(heads, self._biases.get(qkv)) if layout.format.coded else None,
            alibi=self.alibi.get(heads),
            alibi_stride=self._slots,
        )
        kernel = registry.STORE_KV.variant(layout.format)
        self.calls.append(
            Call(kernel, arguments, self._tokens.pieces, parts=heads.kv_count, by_part=True, label="KV store")
        )
        self._layer += 1
        if self._layer == len(layout.layers):  # no later layer needs the other tokens' keys
            self._tokens = self._batch.wanted
        call = Call(
            registry.ATTEND.variant(layout.format),
            arguments,
            self._tokens.pieces,
            parts=heads.kv_count * splits,
            by_part=True,
            label="attention",
            work_by_slot=2 * out.width,
        )
        self._add(call, out)
        self.scratch_floats = max(self.scratch_floats, calls.attention_scratch(heads.size))
        return out

    def _qk_norms(self, norms: tuple[Norm, Norm]) -> np.ndarray:
        vectors = np.zeros((2, 2, round_up(norms[0].width, GROUP)), np.float32)
        for (weight, bias), norm in zip(vectors[..., : norms[0].width], norms, strict=True):
            affine = self._weights.norms[norm.key]
            weight[:], bias[:] = affine.weight + norm.offset, 0 if affine.bias is None else affine.bias
        return vectors

    def _vector(self, values: np.ndarray | None, size: int, default: float = 0, spare: int = 0) -> np.ndarray:
        """`size` float32 values, padded with zeros to whole groups and by at least `spare`."""
        padded = round_up(size + spare, GROUP)
        if values is not None:
            return np.ascontiguousarray(np.pad(values, (0, padded - size)) if padded > size else values, np.float32)
        if (default, size) not in self._constants:
            self._constants[default, size] = aligned_zeros((round_up(size + TILE, GROUP),))
            self._constants[default, size][:size] = default
        return self._constants[default, size]
