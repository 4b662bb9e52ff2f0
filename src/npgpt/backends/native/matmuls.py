"""Records a projection as kernel calls: readying its input, then a matmul for each part. It fuses what it can."""

from typing import Any, NamedTuple

import numpy as np

from npgpt.backends.native.adapters import AdapterRows
from npgpt.backends.native.plan import Buffer, Call, CallList, Columns, Streams, activations
from npgpt.kernels import calls, registry
from npgpt.kernels.sets import KernelSet
from npgpt.system.arrays import ceil_div
from npgpt.weights.format import BFLOAT16, GROUP, PANEL, TILE, Format
from npgpt.weights.matrix import InputMap, Matrix
from npgpt.weights.projection import Projection

FLOAT_TILE_TOKENS = 8  # each row of floats takes a register for its address, and x86 has too few for more
_BYTES_A_NANOSECOND = 16  # of weights, that one core reads
_QUANTISING = "quantise activations"


class Rows(NamedTuple):
    """What a matmul runs on: the step's tokens, or else their choices of experts."""

    number: np.ndarray  # its first int64 says how many there are
    routing: calls.Route | None = None


class Epilogue(NamedTuple):
    """What follows the bias: activation(y) * times + add."""

    activation: int = calls.NO_ACTIVATION
    times: Buffer | None = None
    add: Buffer | None = None
    limit: float = 0


class Matmuls:
    def __init__(
        self, plan: CallList, kernel_set: KernelSet, float_activations: bool, adapter_rows: AdapterRows
    ) -> None:
        tuning, self._splits = kernel_set.tuning, kernel_set.splits
        self._plan, self._tuning, self._float_activations = plan, tuning, float_activations
        self._adapter_rows = adapter_rows
        self._least_chunks = tuning.chunks * plan.threads
        self._readied: dict[tuple[Any, ...], Buffer] = {}  # inputs that several matrices may share
        self.scratch_floats = calls.MATMUL_ROOM + tuning.streams * tuning.block * TILE

    def project(
        self, x: Buffer, projection: Projection, outputs: int, rows: Rows, then: Epilogue, label: str
    ) -> Buffer:
        plan, tuning, routing, adapters = self._plan, self._tuning, rows.routing, projection.adapters
        out = activations(outputs, x.rows)
        kinds = {(part.format, part.input_map): part for part in projection.parts}
        inputs = {kind: self._ready(x, projection, part, rows) for kind, part in kinds.items()}
        is_gate = len(projection.parts) == 1 and self._is_gate(ceil_div(outputs, TILE), then.times, x)
        if adapters:  # before the matmul that a gate joins, so that adapters cost the base no fusion
            reduce = self._adapter_rows.reduce(x, adapters, rows.number)
            plan.calls.insert(len(plan.calls) - is_gate, reduce)
            if is_gate and then.times:
                plan.makers[then.times] += 1
        # A part writes whole tiles. Where it ends within one, the next part overwrites the excess.
        size, spare = sum(part.rows for part in projection.parts), TILE if len(projection.parts) > 1 else 0
        bias = plan.vector(projection.bias, size, spare=spare)
        first = 0
        for part in projection.parts:
            experts, chosen = (routing.experts, routing.chosen) if routing else (1, 1)
            tiles, ready = ceil_div(part.rows // experts, TILE), inputs[part.format, part.input_map]
            parts = max(ceil_div(tiles, tuning.streams), min(tiles, self._least_chunks))
            unpacks = part.format.unrotated_codes and self._float_activations
            arguments = calls.Matmul(
                out=Columns(out, first),
                x=Columns(ready, calls.X_ORIGIN) if part.format.rotated else ready,
                tokens=rows.number,
                weights=part.data,
                traits=calls.format_traits(part.format),
                panel_stride=part.panel_stride,
                inputs=part.columns,
                tiles=tiles,
                parts=parts,
                gain=part.gain,
                bias=bias[first:],
                activation=then.activation,
                times=then.times and Columns(then.times, first),
                add=then.add and Columns(then.add, first),
                prefetch=tuning.prefetch,
                pass_bytes=tuning.pass_bytes,
                tile_tokens=tuning.tile_tokens if part.format.coded and not unpacks else FLOAT_TILE_TOKENS,
                has_offsets=projection.mean_row is not None,
                limit=then.limit,
                segments=routing and routing.segments,
            )
            if adapters:
                fields = self._adapter_rows.matmul_fields(reduce.arguments.out, adapters, first, first + part.rows)
                arguments = arguments._replace(**fields)
            streams = Streams(part.data.ctypes.data, parts * part.data.strides[0], part.data.nbytes // 2)
            call = Call(
                (registry.UNPACKING_MATMUL if unpacks else registry.MATMUL).variant(part.format),
                arguments,
                routing.counts[1:] if routing else rows.number,
                block=1 if routing else tuning.block,
                parts=parts,
                label=label,
                work=part.rows * part.columns * chosen // experts,
                nanoseconds=part.data.nbytes // experts // _BYTES_A_NANOSECOND,
                weight_bytes=part.data.nbytes * chosen // experts,
                streams=Streams() if routing else streams,  # nobody knows the experts ahead
            )
            plan.add(call, out, fuse=is_gate)
            first += part.rows
        return out

    def _map_columns(self, x: Buffer, rows: Rows, input_map: InputMap) -> Buffer:
        """Reorder and scale x's columns."""
        out = activations(x.width, x.rows)
        order, scale = np.array(input_map.order, np.int32), np.array(input_map.scale, np.float32)
        arguments = calls.Gather(out, x, x.width, rows=None, columns=order, scale=scale)
        self._plan.add(self._plan.by_rows(registry.GATHER.variant(), arguments, rows.number, x.width, "gather"), out)
        return out

    def _ready(self, x: Buffer, projection: Projection, part: Matrix, rows: Rows) -> Buffer:
        """x, as this part of the projection multiplies it."""
        if part.format.rotated:
            return self._quantise(x, projection, part.format, rows)
        if part.input_map:
            if (mapped := (x, id(rows.number), part.input_map)) not in self._readied:
                self._readied[mapped] = self._map_columns(x, rows, part.input_map)
            x = self._readied[mapped]
        splits = self._splits and part.format == BFLOAT16
        if not splits and (not part.format.coded or self._float_activations):
            return x
        kernel = registry.ROUND_ACTIVATIONS.variant(part.format)
        if (key := (x, id(rows.number), kernel)) not in self._readied:
            out = self._readied[key] = _quantised(x, part.format)
            arguments = calls.RoundActivations(out, rows.number, x, x.width)
            self._add_by_rows(self._plan.by_rows(kernel, arguments, rows.number, x.width, _QUANTISING), x, out)
        return self._readied[key]

    def _quantise(self, x: Buffer, projection: Projection, format: Format, rows: Rows) -> Buffer:
        plan, out = self._plan, _quantised(x, format)
        arguments = calls.QuantiseActivations(
            out=Columns(out, calls.X_ORIGIN),
            tokens=rows.number,
            x=x,
            groups=ceil_div(x.width, GROUP),
            shift=plan.vector(projection.shift, x.width),
            scale=plan.vector(projection.scale, x.width, default=1),
            mean_row=None if projection.mean_row is None else plan.vector(projection.mean_row, x.width),
            experts=rows.routing and rows.routing.row_experts,
        )
        kernel = registry.QUANTISE_ACTIVATIONS.variant(format)
        call = plan.by_rows(kernel, arguments, rows.number, x.width, _QUANTISING)
        maker = self._maker(x, call)
        if maker and projection.mean_row is None and (regrouped := self._by_groups(maker, x)):
            plan.calls[plan.makers[x]] = regrouped.fuse(call.given(parts=regrouped.parts))
        else:
            self._add_by_rows(call, x, out)
        return out

    def _maker(self, x: Buffer, user: Call) -> Call | None:
        """The call that makes x, unless it runs on other items, such as all tokens where only the wanted ones go on."""
        plan = self._plan
        maker = plan.calls[plan.makers[x]] if x in plan.makers and x not in plan.sealed else None
        return maker if maker and maker.items is user.items else None

    def _add_by_rows(self, call: Call, x: Buffer, out: Buffer) -> None:
        """Add a call that takes x row by row. It joins the call that makes x, if that works so too."""
        maker = self._maker(x, call)
        if maker and isinstance(maker.arguments, calls.Normalise | calls.Gather | calls.Scale):
            self._plan.calls[self._plan.makers[x]] = maker.fuse(call)
        else:
            self._plan.add(call, out)

    def _is_gate(self, tiles: int, times: Buffer | None, x: Buffer) -> bool:
        """Whether a matmul is multiplied by the output of the last call, and is cut into the same chunks."""
        makers, end = self._plan.makers, len(self._plan.calls) - 1
        if times is None or times is x or makers.get(times) != end:
            return False
        last = self._plan.calls[end]
        alike = isinstance(last.arguments, calls.Matmul) and last.arguments.tiles == tiles
        return alike and last.arguments.out.first == 0 and makers.get(x) != end

    def _by_groups(self, call: Call, x: Buffer) -> Call | None:
        """The matmul that makes x, cut so that each chunk makes whole groups of it, if that leaves enough chunks."""
        matmuls = [call, *call.fused]
        if not all(isinstance(each.arguments, calls.Matmul) for each in matmuls):
            return None
        tiles, (chunks, spare) = call.arguments.tiles, divmod(call.parts, GROUP // PANEL)
        if spare or tiles % call.parts or tiles * TILE != x.width or chunks < self._plan.threads:
            return None
        first, *fused = (each.given(parts_in_chunk=GROUP // PANEL) for each in matmuls)
        return first._replace(parts=chunks, fused=tuple(fused))


def _quantised(x: Buffer, format: Format) -> Buffer:
    """A buffer for x in int8, or in terms of bfloat16."""
    words = (ceil_div(x.width, GROUP) + 1) * calls.group_words(format)
    return Buffer(words, words, x.rows)
