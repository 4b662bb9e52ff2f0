"""The operations of the native backend. They compute nothing: each adds kernel calls to a list."""

from collections.abc import Callable
from typing import Any

import numpy as np

from npgpt.backends.cache_layout import CacheLayout, key_frames
from npgpt.backends.native.adapters import AdapterRows
from npgpt.backends.native.attention_cuts import AttentionCuts
from npgpt.backends.native.batch import Batch
from npgpt.backends.native.matmuls import Epilogue, Matmuls, Rows
from npgpt.backends.native.plan import Buffer, Call, CallList, Columns, activations, fixed_count
from npgpt.backends.native.positions import PositionTables
from npgpt.backends.ops import (
    AttentionSpec,
    Convolution,
    DeltaRule,
    Experts,
    Linear,
    Nonlinearity,
    Norm,
    SideStream,
    SoftCap,
    Vector,
)
from npgpt.backends.step import Span
from npgpt.kernels import calls, registry
from npgpt.kernels.sets import KernelSet
from npgpt.system.arrays import ceil_div, round_up
from npgpt.weights.format import GROUP, PANEL
from npgpt.weights.projection import Weights


class Recorder:
    def __init__(
        self,
        weights: Weights,
        batch: Batch,
        layout: CacheLayout,
        caches: list[np.ndarray],
        threads: int,
        kernel_set: KernelSet,
    ) -> None:
        self._weights, self._batch = weights, batch
        self.plan, self._tuning = CallList(threads), kernel_set.tuning
        self.adapter_rows = AdapterRows(weights, batch)
        self._matmuls = Matmuls(self.plan, kernel_set, weights.float_activations, self.adapter_rows)
        self._layout, self._caches = layout, caches  # of each group
        self._key_frames: dict[int, np.ndarray | None] = {}  # of each entry that has been stored
        self._slots = round_up(batch.slots, calls.BYTE_BLOCK)
        self._cache_writes = len(layout.entries) + len(layout.states)  # that are still to be recorded
        self._tokens = batch.all if self._cache_writes else batch.wanted
        self._biases: dict[Buffer, np.ndarray | None] = {}  # of the matmuls that made them
        self._routings: dict[tuple[int, int], calls.Route] = {}

        self.calls = self.plan.calls
        self.prefill_work = 0  # multiplications for a token whose output is not wanted
        self.streams: dict[SideStream, Any] = {}
        self.embedded: list[Buffer] = []  # where rows that are given in place of ids must be put
        self.host_rows: dict[Buffer, Callable[[Span], Any]] = {}  # buffers that the backend fills with each span's rows
        self.queries: list[tuple[int, Buffer]] = []  # each attention's input, and its first call
        self.matrix_inputs: dict[str, tuple[int, Buffer]] = {}  # each matrix's input, and the call after its maker
        self.tables = PositionTables(batch.slots, self._slots)
        self.attention_cuts: dict[tuple[AttentionSpec, bool], AttentionCuts] = {}  # for it to choose at each step
        self.scratch_floats = self._matmuls.scratch_floats  # what a thread needs

    def buffer(self, width: int) -> Buffer:
        return activations(width, self._batch.rows)

    def embed(
        self, tokens: Linear | None, positions: Linear | None = None, types: Linear | None = None, *, gain: float = 1
    ) -> Buffer:
        tables, batch = [table for table in (tokens, positions, types) if table], self._batch
        out, counted = self.buffer(tables[0].inputs), batch.dims.padding is not None
        if not (lazy := self._weights.projections[tables[0].key]).parts:  # the table stays in its file
            self.host_rows[out] = lambda span: gain * np.concatenate([lazy.read(at, at + 1) for at in span.inputs])
            return out
        ids = {types: batch.types, positions: batch.positions if counted else batch.ids}
        for table in tables:
            projection, first = self._weights.projections[table.key], 0
            factor = np.float32(gain if table is tokens else 1)
            for part in projection.parts:
                arguments = calls.Embed(
                    out=out,
                    pieces=self._batch.pieces,
                    ids=ids.get(table, batch.ids),
                    by_position=table is positions and not counted,
                    adds=table is not tables[0],
                    weights=part.data,
                    traits=calls.format_traits(part.format),
                    panel_stride=part.panel_stride,
                    first_row=first,
                    rows=part.rows,
                    columns=part.columns,
                    gain=part.gain,
                    rotated=part.format.rotated,
                    scale=self.plan.vector(projection.scale, part.columns, default=1) * factor,
                    mean_row=self.plan.vector(projection.mean_row, part.columns) * factor,
                )
                kernel = registry.EMBED.variant(part.format)
                self.plan.add(Call(kernel, arguments, self._tokens.pieces, label="embedding"), out)
                first += part.rows
        self.embedded.append(out)
        return out

    def given(self, width: int) -> Buffer:
        self.host_rows[out := self.buffer(width)] = lambda span: span.given
        return out

    def norm(self, x: Any, norm: Norm, *, add: Any = None) -> Buffer:
        out, (weight, bias) = self.buffer(x.width), norm.affine(self._weights.norms)
        arguments = calls.Normalise(
            out=out,
            x=x,
            width=norm.width,
            weight=self.plan.vector(weight, norm.width),
            bias=None if norm.rms else self.plan.vector(bias, norm.width),
            epsilon=norm.epsilon,
            add=add,
            runs=x.width // norm.width,
        )
        return self._by_tokens(registry.NORMALISE, arguments, out, "norm")

    def _by_tokens(
        self, kernel: registry.Kernel, arguments: Any, out: Buffer, label: str, fuse: bool = False
    ) -> Buffer:
        self.plan.add(self.plan.by_rows(kernel.variant(), arguments, self._tokens.rows, out.width, label), out, fuse)
        return out

    def scale(self, x: Any, factor: float | Vector, *, add: Any = None) -> Buffer:
        value = float(self._weights.norms[factor.key].weight[0]) if isinstance(factor, Vector) else factor
        return self._scale(x, 0, x.width, factor=value, add=add)

    def gate(self, x: Any, gates: Any, *, add: Any = None) -> Buffer:
        return self._scale(x, 0, x.width, run=x.width // gates.width, add=add, gates=gates)

    def columns(self, x: Any, start: int, stop: int) -> Buffer:
        return self._scale(x, start, stop - start)

    def _scale(self, x: Buffer, start: int, width: int, **fields: Any) -> Buffer:
        out = self.buffer(width)
        arguments = calls.Scale(out, Columns(x, start), width, run=width)._replace(**fields)
        return self._by_tokens(registry.SCALE, arguments, out, "scale")

    def join(self, *parts: Any) -> Buffer:
        out, start = self.buffer(sum(part.width for part in parts)), 0
        for x in parts:  # each overwrites what the one before wrote past its end
            arguments = calls.Scale(Columns(out, start), x, x.width, run=x.width)
            self._by_tokens(registry.SCALE, arguments, out, "scale", fuse=start > 0)
            start += x.width
        return out

    def linear(
        self, x: Any, weight: Linear, *, activation: Nonlinearity = None, times: Any = None, add: Any = None
    ) -> Buffer:
        self.matrix_inputs[weight.key] = self.plan.makers.get(x, -1) + 1, x
        if isinstance(activation, SoftCap):
            then = Epilogue(calls.SOFT_CAP, times, add, activation.limit)
        else:
            then = Epilogue(calls.ACTIVATIONS.index(activation), times, add)
        out = self._project(x, weight, Rows(self._tokens.rows), then)
        self._biases[out] = self._weights.projections[weight.key].bias
        return out

    def _project(self, x: Buffer, weight: Linear, rows: Rows, then: Epilogue) -> Buffer:
        label = "matmul " + ".".join([name for name in weight.key.split(".") if not name.isdigit()][-2:])
        return self._matmuls.project(x, self._weights.projections[weight.key], weight.outputs, rows, then, label)

    def experts(self, x: Any, experts: Experts, *, by: Any = None, add: Any = None) -> Buffer:
        self.matrix_inputs[experts.up.key] = self.plan.makers.get(x, -1) + 1, x
        logits = self.linear(by or x, experts.router)
        route = self._routing(experts.router.outputs, experts.chosen)._replace(
            tokens=self._tokens.rows,
            logits=logits,
            renormalise=experts.renormalise,
            scales=self.plan.vector(self._values(experts.scales), logits.width, default=1),
        )
        self.plan.add(Call(registry.ROUTE.variant(), route, fixed_count(1), label="route"))

        rows = Rows(route.counts, route)
        if experts.limit is None:
            after_up, after_gate = Epilogue(), Epilogue(calls.ACTIVATIONS.index(experts.activation))
        else:
            after_up = Epilogue(calls.CLAMPED_UP, limit=experts.limit)
            after_gate = Epilogue(calls.CLAMPED_GATE, limit=experts.limit)
        routed = activations(x.width, len(route.sources))  # a row for each choice of an expert
        gather = calls.Gather(routed, x, x.width, rows=route.sources, columns=None, scale=None)
        self.plan.add(self.plan.by_rows(registry.GATHER.variant(), gather, rows.number, x.width, "gather"), routed)
        up = self._project(routed, experts.up, rows, after_up)
        hidden = self._project(routed, experts.gate, rows, after_gate._replace(times=up))
        each = self._project(hidden, experts.down, rows, Epilogue())

        out = self.buffer(each.width)
        combine = calls.Combine(out, each, out.width, route.expert_rows, route.shares, route.chosen, add)
        width = out.width * route.chosen
        self.plan.add(self.plan.by_rows(registry.COMBINE.variant(), combine, self._tokens.rows, width, "route"), out)
        return out

    def _routing(self, experts: int, chosen: int) -> calls.Route:
        """The arrays that the route kernel fills. Layers of one size use the same ones in turn."""
        if (experts, chosen) not in self._routings:
            rows = self._batch.rows * chosen
            counts, segments = np.zeros(2, np.int64), np.zeros(rows * calls.SEGMENT_FIELDS, np.int64)
            sources, row_experts, expert_rows = np.zeros((3, rows), np.int64)
            arrays = counts, segments, sources, row_experts, expert_rows, np.zeros(rows, np.float32)
            self._routings[experts, chosen] = calls.Route(experts, chosen, self._tuning.block, *arrays)
        return self._routings[experts, chosen]

    def _values(self, vector: Vector | None) -> Any:
        return self._weights.norms[vector.key].weight if vector else None

    def causal_conv(self, x: Any, convolution: Convolution) -> Buffer:
        out, (weight, bias), taps = self.buffer(x.width), self._weights.norms[convolution.weight.key], convolution.taps
        arguments = calls.Convolve(
            out=out,
            x=x,
            **self._state(convolution),
            channels=round_up(x.width, GROUP),
            taps=taps,
            weights=self.plan.vector(weight.reshape(-1, taps).T, x.width),
            bias=self.plan.vector(bias, x.width),
            zeros=self.plan.vector(None, x.width),
            activation=calls.ACTIVATIONS.index(convolution.activation),
        )
        parts = ceil_div(x.width, calls.CHANNELS)
        return self._recur(Call(registry.CONVOLVE.variant(), arguments, self._batch.run_count, parts=parts), out, taps)

    def gated_delta(self, qkv: Any, gates: Any, rule: DeltaRule) -> Buffer:
        out, heads = self.buffer(rule.value_heads * rule.value_size), rule.value_heads
        splits = min(ceil_div(rule.value_size, PANEL), ceil_div(2 * self.plan.threads, heads))
        arguments = calls.Delta(
            out=out,
            qkv=qkv,
            gates=gates,
            **self._state(rule),
            head_stride=calls.delta_floats(rule.key_size, rule.value_size),
            key_heads=rule.key_heads,
            value_heads=heads,
            key_size=rule.key_size,
            value_size=rule.value_size,
            decays=np.exp(self._values(rule.log_decay)),
            step_bias=self._values(rule.step_bias),
            splits=splits,
        )
        call = Call(registry.DELTA.variant(), arguments, self._batch.run_count, parts=heads * splits)
        return self._recur(call, out, rule.key_size)

    def _state(self, layer: Convolution | DeltaRule) -> dict[str, Any]:
        states, stride = self._caches[-1][self._layout.states[layer] :], self._layout.groups[-1].page_bytes // 4
        return {"runs": self._batch.runs, "states": states, "page_stride": stride}

    def _recur(self, call: Call, out: Buffer, size: int) -> Buffer:
        self.scratch_floats = max(self.scratch_floats, calls.recurrence_scratch(self._batch.rows, size))
        self._write_cache(call._replace(label=call.kernel), out)
        return out

    def _write_cache(self, call: Call, out: Buffer | None = None) -> None:
        self.plan.add(call, out)
        self._cache_writes -= 1
        if not self._cache_writes:  # nothing later needs the tokens that have no output
            self._tokens, self.prefill_work = self._batch.wanted, sum(call.work for call in self.calls)

    def store_kv(self, qkv: Any, attention: AttentionSpec, entry: int) -> None:
        self.streams[SideStream.of_entry(entry, attention)] = qkv
        format = self._layout.format
        self._key_frames[entry] = key_frames(attention, self._biases.get(qkv)) if format.coded else None
        arguments, kernel = self._attention_arguments(qkv, attention, entry), registry.STORE_KV.variant(format)
        self._write_cache(
            Call(kernel, arguments, self._tokens.pieces, parts=attention.kv_heads, by_part=True, label="KV store")
        )

    def attend(self, queries: Any, attention: AttentionSpec, entry: int) -> Buffer:
        self.queries.append((len(self.calls), queries))
        out = self.buffer(attention.heads * attention.head_size)
        if (kind := (attention, self._tokens is self._batch.all)) not in self.attention_cuts:
            self.attention_cuts[kind] = AttentionCuts(attention, self._tokens, self._slots, self.plan.threads)
        cuts, kernel = self.attention_cuts[kind], registry.ATTEND.variant(self._layout.format)
        arguments = self._attention_arguments(queries, attention, entry)
        for cut in cuts.cuts:
            own = arguments._replace(out=out, splits=cuts.splits, cut=cut, scores=cuts.scores)
            self.plan.add(Call(kernel, own, cut, parts=cuts.parts, by_part=True, label="attention"), out)
        self.scratch_floats = max(self.scratch_floats, calls.attention_scratch(attention.head_size))
        return out

    def _attention_arguments(self, qkv: Buffer, attention: AttentionSpec, entry: int) -> calls.Attend:
        layout, rotary, norms = self._layout, attention.rotary, attention.qk_norms
        group, start = layout.entries[entry]
        rope = self.tables.rope(rotary) if rotary else None
        window = min(attention.window or self._slots, self._slots)
        return calls.Attend(
            out=None,
            qkv=qkv,
            pieces=self._batch.pieces,
            page_tables=self._batch.page_tables[group],
            cache=self._caches[group][start:],
            page_stride=(layout.step_page_bytes or layout.groups[group].page_bytes) // layout.format.element_bytes,
            **calls.PageLayout.of(layout.format, attention.head_size)._asdict(),
            heads=attention.heads,
            kv_heads=attention.kv_heads,
            size=attention.head_size,
            scale=attention.scale,
            window=window,
            ahead=1 if self._batch.dims.causal else window,
            soft_cap=attention.soft_cap,
            query_gains=self.tables.query_gains(attention) if attention.query_growth else None,
            qk_norms=self._qk_norms(norms) if norms else None,
            centred=bool(norms and not norms[0].rms),
            epsilon=norms[0].epsilon if norms else 0,
            rope=rope,
            rope_width=0 if rope is None else rope.shape[2],
            partner=rotary.dims // 2 if rotary and not rotary.adjacent else 1,
            key_frames=self._key_frames[entry],
            score_bias=self._score_bias(attention),
            relative=attention.buckets is not None,
            sinks=self._values(attention.sinks),
        )

    def _score_bias(self, attention: AttentionSpec) -> np.ndarray | None:
        """A table by head and slot. It starts at slot 0 or, if it is relative, at a query's own slot."""
        if attention.buckets:
            return self.tables.relative_bias(attention, self._values(attention.buckets))[:, self._slots :]
        return self.tables.alibi(attention) if attention.alibi else None

    def _qk_norms(self, norms: tuple[Norm, Norm]) -> np.ndarray:
        vectors = np.zeros((2, 2, round_up(norms[0].width, GROUP)), np.float32)
        for (weight, bias), norm in zip(vectors[..., : norms[0].width], norms, strict=True):
            affine = norm.affine(self._weights.norms)
            weight[:], bias[:] = affine.weight, 0 if affine.bias is None else affine.bias
        return vectors
