"""A backend whose layers live on Ray actors. To the engine it is like any other."""

import os
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from npgpt.architectures.base import Architecture
from npgpt.backends.ops import smallest_stages
from npgpt.backends.step import Output, Pause, Span, State, joint_need
from npgpt.binding.memory import packed_bytes
from npgpt.cluster.connection import connect
from npgpt.cluster.nodes import Share, node_cpus, warn_of_mixed_kernels
from npgpt.cluster.stage import Packet, StageActor, StageInfo
from npgpt.errors import NpgptError, Unavailable
from npgpt.loading.options import LoadOptions
from npgpt.system.arrays import ceil_div

_PLACING_SECONDS = 30
_POLL_SECONDS = 0.2
_ROWS_WORTH_A_PASS = 4  # a stage reads its weights once a micro-batch, which costs about as much as this many rows


class StageLost(Unavailable):
    """A stage of a pipeline ended or stopped answering. The request was sound, and may be made again."""


class Pipeline:
    """Sends each step through the stages, in micro-batches.

    Ray never restarts a stage by itself: that would empty its cache unseen. A loss fails the step, upon which the
    engine forgets every page, the prefix cache's too; the next step first puts a new actor in the lost one's place.
    """

    def __init__(self, address: str | None, options: LoadOptions, layers: list[range], step_timeout: float) -> None:
        self.layers, self._options, self._step_timeout = layers, options, step_timeout
        self.infos: list[StageInfo] = []
        self._process, self._ending = os.getpid(), ExitStack()
        self._actors: list[Any] = [None] * len(layers)
        self._complete = False
        try:
            self._ray = self._ending.enter_context(connect(address))
            self._reserve()
            self._start_missing(None)
        except BaseException:
            self.close()
            raise
        self.budget = min(info.budget for info in self.infos)  # what fits in it at the largest sizes fits each stage
        self.groups = tuple(
            alike[0]._replace(
                page_bytes=max(each.page_bytes for each in alike), pages=min(each.pages for each in alike)
            )
            for alike in zip(*(info.groups for info in self.infos), strict=True)
        )
        self.arithmetic = repr([(blocks, info.arithmetic) for blocks, info in zip(layers, self.infos, strict=True)])
        self.precision = self.infos[0].precision
        self.weight_bytes = sum(info.weight_bytes for info in self.infos)

    def step(self, spans: Sequence[Span], pause: Pause = None) -> Output:
        self._make_ready(pause)
        # Every call is queued now. An actor runs its calls in order, each once the stage before it has the input ready.
        results = []
        count = count_micro_batches(sum(len(span.inputs) for span in spans), len(self._actors))
        for batch in split_spans(spans, count, whole=not self.groups):
            flowing = Packet(batch, [], {})
            for actor in self._actors:
                flowing = actor.step.remote(flowing)
            results.append(flowing)
        try:
            outputs = self._get(results, pause, self._step_timeout)
        except self._ray.exceptions.RayError as error:
            self._complete = False
            lost = self._lost(error)
            for result in results:  # Ray prints each error that nobody asked for
                with suppress(self._ray.exceptions.RayError):
                    self._ray.get(result, timeout=_POLL_SECONDS)
            raise lost from error
        if len(outputs) == 1:
            return outputs[0]
        hidden, logits, layers, _, qkv = (
            [each for each in field if each is not None] for field in zip(*outputs, strict=True)
        )
        return Output(
            hidden=np.concatenate(hidden),
            logits=np.concatenate(logits) if logits else None,
            layers=np.concatenate(layers, axis=1) if layers else None,
            qkv={block: np.concatenate([each[block] for each in qkv]) for block in qkv[0]} if qkv else None,
        )

    def read_pages(self, pages: Sequence[int | None]) -> list[bytes]:
        """Each stage's parts in turn."""
        answers = self._ask([actor.read_pages.remote(pages) for actor in self._actors])
        return [part for parts in answers for part in parts]

    def write_pages(self, pages: Sequence[int | None], parts: Sequence[bytes | memoryview]) -> None:
        self._make_ready(None)
        shares = ([bytes(part) for part in parts[at : at + len(pages)]] for at in range(0, len(parts), len(pages)))
        self._ask([actor.write_pages.remote(pages, own) for actor, own in zip(self._actors, shares, strict=True)])

    def release(self, group: int, pages: Sequence[int]) -> None:
        if self._connected:
            for actor in filter(None, self._actors):
                actor.release.options(num_returns=0).remote(group, list(pages))

    def close(self) -> None:
        if self._process == os.getpid():
            self._ending.close()

    @property
    def _connected(self) -> bool:
        return self._process == os.getpid() and self._ray.is_initialized()

    def _make_ready(self, pause: Pause) -> None:
        if not self._connected:
            raise Unavailable("a pipeline works only in the process that loaded it, and while Ray is connected")
        if not self._complete:
            self._start_missing(pause)

    def _ask(self, references: list[Any]) -> list[Any]:
        """Wait for calls other than a step. A stage that is lost stays so until a step fails on it."""
        try:
            return self._get(references, None, self._step_timeout)
        except self._ray.exceptions.RayError as error:
            raise StageLost(f"a stage of the pipeline was lost ({_summary(error)}); send the request again") from error

    def _reserve(self) -> None:
        """Have Ray set an equal share aside for each stage, on as many nodes as there are."""
        ray, stages, cpus = self._ray, len(self.layers), node_cpus(self._ray)
        crowd = ceil_div(stages, len(cpus))
        each = min(cpus) // crowd or min(cpus) * 100 // crowd / 100
        self._share = Share(min(each, self._options.threads or each), crowd)
        self._group = ray.util.placement_group([{"CPU": self._share.cpus}] * stages, strategy="SPREAD")
        self._ending.callback(lambda: self._connected and ray.util.remove_placement_group(self._group))
        if not self._group.wait(_PLACING_SECONDS):
            raise Unavailable(self._no_room())
        nodes = ray.util.placement_group_table(self._group)["bundles_to_node_id"]
        here = ray.get_runtime_context().get_node_id()
        # Neighbours share a node where some must, and the head is on ours if it can be: logits are the largest message.
        self._bundles = sorted(range(stages), key=lambda bundle: (nodes[bundle] == here, nodes[bundle]))

    def _start_missing(self, pause: Pause) -> None:
        """Start each stage that isn't running, and wait for them all. If cut short, it may be called again."""
        answers = [self._answer(stage, pause) for stage in range(len(self.layers))]
        try:
            self.infos = self._get(answers, pause, None)
        except self._ray.exceptions.RayError as error:
            cause = getattr(error, "cause", None)
            if not self.infos:  # the first load
                failure = Unavailable(f"a stage failed to load: {_summary(error)}")
                raise (cause if isinstance(cause, NpgptError) else failure) from error
            raise StageLost(f"a lost stage of the pipeline can't be started again: {_summary(error)}") from error
        self._complete = True
        warn_of_mixed_kernels(info.worker for info in self.infos)

    def _answer(self, stage: int, pause: Pause) -> Any:
        """Ask for a stage's StageInfo: from the actor that it has, or else from a new one."""
        ray = self._ray
        if actor := self._actors[stage]:
            with suppress(ray.exceptions.RayError):
                self._get([answer := actor.info.remote()], pause, self._step_timeout)
                return answer
            ray.kill(actor)
        place = ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy(self._group, self._bundles[stage])
        remote = ray.remote(StageActor).options(num_cpus=self._share.cpus, max_restarts=0, scheduling_strategy=place)
        actor = remote.remote()
        options = replace(self._options, kv_memory=self.infos[stage].budget) if self.infos else self._options
        answer = actor.load.remote(options, self.layers[stage], self._share)  # a new stage has a lost one's pages
        self._actors[stage] = actor
        return answer

    def _get(self, references: list[Any], pause: Pause, seconds: float | None) -> list[Any]:
        ray, began = self._ray, time.monotonic()
        placed = began
        while True:
            try:
                return ray.get(references, timeout=_POLL_SECONDS)
            except ray.exceptions.GetTimeoutError:
                if seconds is not None and time.monotonic() > began + seconds:
                    raise
            if pause:
                pause()
            if self._complete or ray.util.placement_group_table(self._group)["state"] == "CREATED":
                placed = time.monotonic()
            elif time.monotonic() > placed + _PLACING_SECONDS:  # a node has gone, and no other can take its stages
                raise StageLost(self._no_room())

    def _lost(self, error: Exception) -> StageLost:
        what = f"a stage of the pipeline was lost ({_summary(error)})"
        if isinstance(error, self._ray.exceptions.GetTimeoutError):
            what = f"the pipeline gave no answer in {self._step_timeout:g} seconds"
            for actor in self._actors:
                self._ray.kill(actor)
            self._actors = [None] * len(self.layers)
        return StageLost(f"{what}; send the request again, and the pipeline will be mended first")

    def _no_room(self) -> str:
        return (
            f"the Ray cluster has had no room for {len(self.layers)} stages of {self._share.cpus:g} CPUs in "
            f"{_PLACING_SECONDS} seconds; add a node, end other jobs, or ask for fewer threads"
        )


def _summary(error: BaseException) -> str:
    """The first line of an error's root cause: Ray's messages run to many lines, with tracebacks."""
    while isinstance(cause := getattr(error, "cause", None), BaseException):
        error = cause
    return str(error).strip().partition("\n")[0].rstrip(".")[:500] or type(error).__name__


def split_layers(architecture: Architecture, stages: int) -> list[range]:
    """Deal the blocks to stages: at least one each, and weights as even as can be with the embedding and the head."""
    embedding, *blocks, head = (
        packed_bytes(architecture, "float16", each) for each in smallest_stages(architecture.dims)
    )
    block = sum(blocks) / len(blocks)
    extras, lengths = [0] * stages, [1] * stages
    extras[0] += embedding
    extras[-1] += head
    for _ in range(len(blocks) - stages):
        lengths[min(range(stages), key=lambda stage: lengths[stage] * block + extras[stage])] += 1
    return [range(start, stop) for start, stop in pairwise([0, *accumulate(lengths)])]


def count_micro_batches(rows: int, stages: int) -> int:
    """Choose how many micro-batches: m of them take (m + stages - 1) * (a pass + rows / m), which this m minimises."""
    return max(1, min(rows, round(((stages - 1) * rows / _ROWS_WORTH_A_PASS) ** 0.5)))


def split_spans(spans: Sequence[Span], count: int, whole: bool = False) -> list[list[Span]]:
    """At most `count` micro-batches with the same tokens in the same order.

    A long span is cut where need be, unless spans must stay `whole`, as an encoder's do, or its state has guesses.
    """
    rows = sum(len(span.inputs) for span in spans)
    batches: list[list[Span]] = [[] for _ in range(count)]
    need = joint_need(spans)  # of every micro-batch, so that their outputs can be joined
    row = 0
    for span in spans:
        length, start, state = len(span.inputs), 0, span.state
        stays_whole = whole or (state and (state.replayed or state.provisional))
        while start < length:
            index = row * count // rows
            batch_end = ceil_div((index + 1) * rows, count)
            stop = length if stays_whole else min(length, start + batch_end - row)
            wanted = max(0, stop - max(start, length - span.wanted))
            inputs, slot, position = span.inputs[start:stop], span.slot + start, span.position + start
            piece = span._replace(inputs=inputs, slot=slot, position=position, wanted=wanted, need=need, state=state)
            batches[index].append(piece)
            state = state and State(state.target, state.target)
            row, start = row + stop - start, stop
    return [batch for batch in batches if batch]
