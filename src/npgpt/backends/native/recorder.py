"""The operations of the native backend. They compute nothing: each adds kernel calls to a list."""

from typing import Any

import numpy as np

from npgpt.backends.cache_layout import CacheLayout, key_frames
from npgpt.backends.native.attention_cuts import AttentionCuts
from npgpt.backends.native.batch import Batch, Routing
from npgpt.backends.native.matmuls import Epilogue, Matmuls, Rows
from npgpt.backends.native.plan import Buffer, Call, CallList, activations, fixed_count
from npgpt.backends.ops import Activation, AttentionSpec, Experts, Linear, Norm, Rotary, SoftCap
from npgpt.kernels import calls, registry
from npgpt.kernels.sets import KernelSet
from npgpt.system.arrays import aligned_zeros, round_up
from npgpt.weights.format import GROUP, PANEL
from npgpt.weights.projection import Weights

_ACTIVATIONS = {
    None: calls.NO_ACTIVATION,
    "gelu_tanh": calls.GELU_TANH,
    "gelu_erf": calls.GELU_ERF,
    "relu": calls.RELU,
    "silu": calls.SILU,
}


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
        self,
        weights: Weights,
        batch: Batch,
        layout: CacheLayout,
        caches: list[np.ndarray],
        threads: int,
        kernel_set: KernelSet,
    ) -> None:
        self._weights, self._batch = weights, batch
        self._plan, self._tuning = CallList(threads), kernel_set.tuning
        self._matmuls = Matmuls(self._plan, kernel_set, weights.float_activations)
        self._layout, self._caches = layout, caches  # of each group
        self._key_frames: dict[int, np.ndarray | None] = {}  # of each entry that has been stored
        self._slots = round_up(batch.slots, calls.BYTE_BLOCK)
        self._tokens = batch.all if layout.entries else batch.wanted
        self._biases: dict[Buffer, np.ndarray | None] = {}  # of the matmuls that made them
        self._routings: dict[tuple[int, int], Routing] = {}

        self.calls = self._plan.calls
        self.prefill_work = 0  # multiplications for a token whose output is not wanted
        self.embedded: list[Buffer] = []  # where rows that are given in place of ids must be put
        self.matrix_inputs: dict[str, tuple[int, Buffer]] = {}  # each matrix's input, and the call after its maker
        self.rope: dict[Rotary, np.ndarray] = {}  # position tables, for the backend to fill as far as steps reach
        self.alibi: dict[AttentionSpec, np.ndarray] = {}
        self.attention_cuts: dict[tuple[AttentionSpec, bool], AttentionCuts] = {}  # for it to choose at each step
        self.scratch_floats = self._matmuls.scratch_floats  # what a thread needs

    def embed(self, tokens: Linear | None, positions: Linear | None = None, *, gain: float = 1) -> Buffer:
        tables = [table for table in (tokens, positions) if table]
        out = activations(tables[0].inputs)
        for table in tables:
            projection, first = self._weights.projections[table.key], 0
            factor = np.float32(gain if table is tokens else 1)
            for part in projection.parts:
                arguments = calls.Embed(
                    out=out,
                    out_stride=out.stride,
                    pieces=self._batch.pieces,
                    ids=self._batch.ids,
                    by_position=table is positions,
                    adds=table is not tables[0],
                    weights=part.data,
                    traits=calls.format_traits(part.format),
                    panel_stride=part.panel_stride,
                    first_row=first,
                    rows=part.rows,
                    columns=part.columns,
                    gain=part.gain,
                    rotated=part.format.rotated,
                    scale=self._plan.vector(projection.scale, part.columns, default=1) * factor,
                    mean_row=self._plan.vector(projection.mean_row, part.columns) * factor,
                )
                kernel = registry.EMBED.variant(part.format)
                self._plan.add(Call(kernel, arguments, self._tokens.pieces, label="embedding"), out)
                first += part.rows
        self.embedded.append(out)
        return out

    def norm(self, x: Any, norm: Norm, *, add: Any = None) -> Buffer:
        out, affine = activations(x.width), self._weights.norms[norm.key]
        arguments = calls.Normalise(
            out=out,
            x=x,
            stride=x.stride,
            width=x.width,
            weight=self._plan.vector(affine.weight + norm.offset if norm.offset else affine.weight, x.width),
            bias=None if norm.rms else self._plan.vector(affine.bias, x.width),
            epsilon=norm.epsilon,
            add=add,
        )
        self._plan.add(
            self._plan.by_rows(registry.NORMALISE.variant(), arguments, self._tokens.rows, x.width, "norm"), out
        )
        return out

    def linear(
        self,
        x: Any,
        weight: Linear,
        *,
        activation: Activation | SoftCap | None = None,
        times: Any = None,
        add: Any = None,
    ) -> Buffer:
        self.matrix_inputs[weight.key] = self._plan.makers.get(x, -1) + 1, x
        if isinstance(activation, SoftCap):
            then = Epilogue(calls.SOFT_CAP, times, add, activation.limit)
        else:
            then = Epilogue(_ACTIVATIONS[activation], times, add)
        out = self._project(x, weight, Rows(self._tokens.rows), then)
        self._biases[out] = self._weights.projections[weight.key].bias
        return out

    def _project(self, x: Buffer, weight: Linear, rows: Rows, then: Epilogue) -> Buffer:
        label = "matmul " + ".".join([name for name in weight.key.split(".") if not name.isdigit()][-2:])
        return self._matmuls.project(x, self._weights.projections[weight.key], weight.outputs, rows, then, label)

    def experts(self, x: Any, experts: Experts, *, add: Any = None) -> Buffer:
        logits, sizes = self.linear(x, experts.router), (experts.router.outputs, experts.chosen)
        routing = self._routings.get(sizes) or self._routings.setdefault(sizes, Routing(*sizes))
        route = calls.Route(
            tokens=self._tokens.rows,
            counts=routing.counts,
            segments=routing.segments,
            sources=routing.sources,
            row_experts=routing.row_experts,
            expert_rows=routing.expert_rows,
            shares=routing.shares,
            logits=logits,
            logits_stride=logits.stride,
            experts=routing.experts,
            chosen=routing.chosen,
            renormalise=experts.renormalise,
            longest_segment=self._tuning.block,
        )
        self._plan.add(Call(registry.ROUTE.variant(), route, fixed_count(1), label="route"))

        rows = Rows(routing.row_count, routing)
        if experts.limit is None:
            after_up, after_gate = Epilogue(), Epilogue(_ACTIVATIONS[experts.activation])
        else:
            after_up = Epilogue(calls.CLAMPED_UP, limit=experts.limit)
            after_gate = Epilogue(calls.CLAMPED_GATE, limit=experts.limit)
        routed = activations(x.width, routing.most_rows)  # a row for each choice of an expert
        gather = calls.Gather(routed, x, x.stride, x.width, rows=routing.sources, columns=None, scale=None)
        self._plan.add(self._plan.by_rows(registry.GATHER.variant(), gather, rows.number, x.width, "gather"), routed)
        up = self._project(routed, experts.up, rows, after_up)
        hidden = self._project(routed, experts.gate, rows, after_gate._replace(times=up))
        each = self._project(hidden, experts.down, rows, Epilogue())

        out = activations(each.width)
        combine = calls.Combine(
            out, each, out.stride, out.width, routing.expert_rows, routing.shares, routing.chosen, add
        )
        width = out.width * routing.chosen
        self._plan.add(self._plan.by_rows(registry.COMBINE.variant(), combine, self._tokens.rows, width, "route"), out)
        return out

    def store_kv(self, qkv: Any, attention: AttentionSpec, entry: int) -> None:
        format = self._layout.format
        self._key_frames[entry] = key_frames(attention, self._biases.get(qkv)) if format.coded else None
        arguments, kernel = self._attention_arguments(qkv, attention, entry), registry.STORE_KV.variant(format)
        self.calls.append(
            Call(kernel, arguments, self._tokens.pieces, parts=attention.kv_heads, by_part=True, label="KV store")
        )
        if len(self._key_frames) == len(self._layout.entries):  # nothing later needs the tokens that have no output
            self._tokens, self.prefill_work = self._batch.wanted, sum(call.work for call in self.calls)

    def attend(self, queries: Any, attention: AttentionSpec, entry: int) -> Buffer:
        out = activations(attention.heads * attention.head_size)
        if (kind := (attention, self._tokens is self._batch.all)) not in self.attention_cuts:
            self.attention_cuts[kind] = AttentionCuts(attention, self._tokens, self._slots, self._plan.threads)
        cuts, kernel = self.attention_cuts[kind], registry.ATTEND.variant(self._layout.format)
        arguments = self._attention_arguments(queries, attention, entry)
        for cut in cuts.cuts:
            own = arguments._replace(out=out, out_stride=out.stride, splits=cuts.splits, cut=cut, scores=cuts.scores)
            self._plan.add(Call(kernel, own, cut, parts=cuts.parts, by_part=True, label="attention"), out)
        self.scratch_floats = max(self.scratch_floats, calls.attention_scratch(attention.head_size))
        return out

    def _attention_arguments(self, qkv: Buffer, attention: AttentionSpec, entry: int) -> calls.Attend:
        layout, rotary, norms = self._layout, attention.rotary, attention.qk_norms
        group, start = layout.entries[entry]
        if rotary and rotary not in self.rope:
            self.rope[rotary] = aligned_zeros(
                (2 * self._slots if rotary.long_divisors else self._slots, *rope_lanes(rotary, np.arange(1)).shape[1:])
            )
        if attention.alibi and attention not in self.alibi:
            self.alibi[attention] = aligned_zeros((attention.heads, self._slots))
        return calls.Attend(
            out=None,
            out_stride=0,
            qkv=qkv,
            qkv_stride=qkv.stride,
            pieces=self._batch.pieces,
            page_tables=self._batch.page_tables[group],
            cache=self._caches[group][start:],
            page_stride=layout.groups[group].page_bytes // layout.format.element_bytes,
            **calls.PageLayout.of(layout.format, attention.head_size)._asdict(),
            heads=attention.heads,
            kv_heads=attention.kv_heads,
            size=attention.head_size,
            scale=attention.scale,
            window=attention.window or self._slots,
            qk_norms=self._qk_norms(norms) if norms else None,
            centred=bool(norms and not norms[0].rms),
            epsilon=norms[0].epsilon if norms else 0,
            rope=self.rope[rotary] if rotary else None,
            rope_width=self.rope[rotary].shape[2] if rotary else 0,
            partner=rotary.dims // 2 if rotary and not rotary.adjacent else 1,
            key_frames=self._key_frames[entry],
            alibi=self.alibi.get(attention),
            alibi_stride=self._slots,
            sinks=self._weights.norms[attention.sinks.key].weight if attention.sinks else None,
        )

    def _qk_norms(self, norms: tuple[Norm, Norm]) -> np.ndarray:
        vectors = np.zeros((2, 2, round_up(norms[0].width, GROUP)), np.float32)
        for (weight, bias), norm in zip(vectors[..., : norms[0].width], norms, strict=True):
            affine = self._weights.norms[norm.key]
            weight[:], bias[:] = affine.weight + norm.offset, 0 if affine.bias is None else affine.bias
        return vectors
