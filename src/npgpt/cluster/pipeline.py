"""A backend whose layers live on Ray actors. To the engine it is like any other."""

import os
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import numpy as np

from npgpt.backends.step import Output, Span
from npgpt.bulk.recipe import Recipe
from npgpt.cluster.connection import connect
from npgpt.cluster.nodes import Share, node_cpus, report_kernel_sets
from npgpt.cluster.splits import count_micro_batches, split_spans
from npgpt.cluster.stage import Packet, Report, Stage
from npgpt.errors import NpgptError
from npgpt.system.arrays import ceil_div

_PLACING_SECONDS = 30
_NAP = 0.2

Pause = Callable[[], None] | None


class StageLost(NpgptError):
    """A stage of a pipeline ended or stopped answering. The request was sound, and may be made again."""


class Pipeline:
    """Ray never restarts a stage by itself: that would empty its cache unseen. A loss fails the step, upon which the
    engine forgets every page, the prefix cache's too; the next step first puts a new actor in the lost one's place.
    """

    def __init__(self, address: str | None, recipe: Recipe, layers: list[range], step_timeout: float) -> None:
        self.layers, self._recipe, self._step_timeout = layers, recipe, step_timeout
        self.pages: int | None = None
        self.reports: list[Report] = []
        self._process, self._ending = os.getpid(), ExitStack()
        self._actors: list[Any] = [None] * len(layers)
        self._whole = False
        try:
            self._ray = self._ending.enter_context(connect(address))
            self._reserve()
            self._mend(None)
        except BaseException:
            self.close()
            raise
        self.pages = min(report.pages for report in self.reports)

    def step(self, spans: Sequence[Span], *, trace: bool = False, pause: Pause = None) -> Output:
        if not self._connected:
            raise NpgptError("a pipeline works only in the process that loaded it, and while Ray is connected")
        if not self._whole:
            self._mend(pause)
        # Every call is queued now. An actor runs its calls in order, each once the stage before it has the input ready.
        results = []
        count = count_micro_batches(sum(len(span.inputs) for span in spans), len(self._actors))
        for batch in split_spans(spans, count):
            flowing = Packet(batch, [] if trace else None)
            for actor in self._actors:
                flowing = actor.step.remote(flowing)
            results.append(flowing)
        try:
            outputs = self._get(results, pause, self._step_timeout)
        except self._ray.exceptions.RayError as error:
            self._whole = False
            lost = self._lost(error)
            for result in results:  # Ray prints each error that nobody asked for
                with suppress(self._ray.exceptions.RayError):
                    self._ray.get(result, timeout=_NAP)
            raise lost from error
        if len(outputs) == 1:
            return outputs[0]
        hidden, logits, layers = zip(*outputs, strict=True)
        return Output(np.concatenate(hidden), np.concatenate(logits), np.concatenate(layers, 1) if trace else None)

    def release(self, pages: Sequence[int]) -> None:
        if self._connected:
            for actor in filter(None, self._actors):
                actor.release.options(num_returns=0).remote(list(pages))

    def close(self) -> None:
        if self._process == os.getpid():
            self._ending.close()

    @property
    def _connected(self) -> bool:
        return self._process == os.getpid() and self._ray.is_initialized()

    def _reserve(self) -> None:
        """Have Ray set an equal share aside for each stage, on as many nodes as there are."""
        ray, stages, cpus = self._ray, len(self.layers), node_cpus(self._ray)
        crowd = ceil_div(stages, len(cpus))
        each = min(cpus) // crowd or min(cpus) * 100 // crowd / 100
        self._share = Share(min(each, self._recipe.threads or each), crowd)
        self._group = ray.util.placement_group([{"CPU": self._share.cpus}] * stages, strategy="SPREAD")
        self._ending.callback(lambda: self._connected and ray.util.remove_placement_group(self._group))
        if not self._group.wait(_PLACING_SECONDS):
            raise NpgptError(self._no_room())
        nodes = ray.util.placement_group_table(self._group)["bundles_to_node_id"]
        here = ray.get_runtime_context().get_node_id()
        # Neighbours share a node where some must, and the head is on ours if it can be: logits are the largest message.
        self._bundles = sorted(range(stages), key=lambda bundle: (nodes[bundle] == here, nodes[bundle]))

    def _mend(self, pause: Pause) -> None:
        """Start each stage that isn't running, and wait for them all. If cut short, it may be called again."""
        answers = [self._answer(stage, pause) for stage in range(len(self.layers))]
        try:
            self.reports = self._get(answers, pause, None)
        except self._ray.exceptions.RayError as error:
            cause = getattr(error, "cause", None)
            if self.pages is None:  # the first load
                raise NpgptError(
                    str(cause) if isinstance(cause, NpgptError) else f"a stage failed to load: {_gist(error)}"
                ) from error
            raise StageLost(f"a lost stage of the pipeline can't be started again: {_gist(error)}") from error
        self._whole = True
        report_kernel_sets(report.where for report in self.reports)

    def _answer(self, stage: int, pause: Pause) -> Any:
        """The reference to a stage's report: from the actor that it has, or else from a new one."""
        ray = self._ray
        if actor := self._actors[stage]:
            with suppress(ray.exceptions.RayError):
                self._get([answer := actor.report.remote()], pause, self._step_timeout)
                return answer
            ray.kill(actor)
        place = ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy(self._group, self._bundles[stage])
        actor = ray.remote(Stage).options(num_cpus=self._share.cpus, max_restarts=0, scheduling_strategy=place).remote()
        answer = actor.load.remote(self._recipe, self.layers[stage], self._share, self.pages)
        self._actors[stage] = actor
        return answer

    def _get(self, references: list[Any], pause: Pause, seconds: float | None) -> list[Any]:
        ray, began = self._ray, time.monotonic()
        placed = began
        while True:
            try:
                return ray.get(references, timeout=_NAP)
            except ray.exceptions.GetTimeoutError:
                if seconds is not None and time.monotonic() > began + seconds:
                    raise
            if pause:
                pause()
            if self._whole or ray.util.placement_group_table(self._group)["state"] == "CREATED":
                placed = time.monotonic()
            elif time.monotonic() > placed + _PLACING_SECONDS:  # a node has gone, and no other can take its stages
                raise StageLost(self._no_room())

    def _lost(self, error: Exception) -> StageLost:
        what = f"a stage of the pipeline was lost ({_gist(error)})"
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


def _gist(error: BaseException) -> str:
    """Ray's messages run to many lines, with tracebacks."""
    while isinstance(cause := getattr(error, "cause", None), BaseException):
        error = cause
    return str(error).strip().partition("\n")[0].rstrip(".")[:500] or type(error).__name__
