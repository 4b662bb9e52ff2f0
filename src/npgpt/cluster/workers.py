"""A bulk job on Ray Data: an engine in each actor, and the input and the output at the driver alone."""

import logging
import pickle
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from npgpt.backends.step import MAX_SEQUENCES
from npgpt.bulk.answers import Result, answer_rows
from npgpt.bulk.rows import Row
from npgpt.cluster.connection import connect
from npgpt.cluster.nodes import Share, WorkerInfo, node_cpus, on_this_node, warn_of_mixed_kernels
from npgpt.errors import NpgptError, Unavailable, import_extra
from npgpt.loading.load import load_text_model
from npgpt.loading.options import LoadOptions
from npgpt.model import Model
from npgpt.system.arrays import ceil_div

_BLOCKS_AT_ONCE = 2  # in an actor: one fills the engine's batch while the other's last rows end
_BLOCK_ROWS = MAX_SEQUENCES // _BLOCKS_AT_ONCE
_ROUND_ROWS, _ROUND_BYTES = 200_000, 64 << 20  # Ray Data can't stream from the driver, so it gets this much at a time
_START_SECONDS = 1800  # for every worker to download and load the model

logger = logging.getLogger(__name__)

_Reply = tuple[list[Result], WorkerInfo]


class Worker:
    """Ray Data's callable. A block is a list of pickled rows, since Arrow has no type for free-form JSON."""

    def __init__(self, options: LoadOptions, share: Share, defaults: Mapping[str, Any]) -> None:
        self._defaults, self._failure = defaults, None
        try:
            self._model = Model(load_text_model(share.fit(options)))
        except NpgptError as error:  # raised here, it would reach the user as a dead actor and a traceback
            self._failure = on_this_node(error)

    def __call__(self, batch: Mapping[str, np.ndarray]) -> dict[str, list[bytes]]:
        return {"reply": [pickle.dumps(self._failure or self._answer(block)) for block in batch["block"]]}

    def _answer(self, block: bytes) -> _Reply:
        rows = map(pickle.loads, pickle.loads(block))
        results = list(answer_rows(self._model, rows, self._defaults))
        return results, WorkerInfo.of(self._model.runtime.engine.backend)


class Workers:
    """An answerer for `bulk.job.run_job`. Ray restarts a worker that dies, and runs its blocks again."""

    def __init__(self, address: str | None, count: int | None = None) -> None:
        self._address, self._count = address, count
        self.seen: set[WorkerInfo] = set()

    def __call__(
        self, options: LoadOptions, rows: Iterable[Row], defaults: Mapping[str, Any]
    ) -> Generator[Result, None, None]:
        with connect(self._address) as ray, _quiet_data() as data:
            count, share = self._plan(node_cpus(ray), options.threads)
            if (free := ray.available_resources().get("CPU", 0)) < count * share.cpus:
                logger.warning("waiting for %g CPUs; the Ray cluster has %g free", count * share.cpus, free)
            for pickled in _rounds(rows):
                size = min(_BLOCK_ROWS, ceil_div(len(pickled), count * _BLOCKS_AT_ONCE))
                blocks = [{"block": pickle.dumps(pickled[at : at + size])} for at in range(0, len(pickled), size)]
                pool = data.ActorPoolStrategy(
                    size=min(count, len(blocks)),
                    max_tasks_in_flight_per_actor=_BLOCKS_AT_ONCE,
                    max_concurrent_calls_per_actor=_BLOCKS_AT_ONCE,
                    enable_true_multi_threading=True,
                )
                replies = data.from_items(blocks, override_num_blocks=len(blocks)).map_batches(
                    Worker,
                    fn_constructor_args=(options, share, dict(defaults)),
                    compute=pool,
                    num_cpus=share.cpus,
                )
                try:
                    for batch in replies.iter_batches(batch_size=None, prefetch_batches=0):
                        for reply in batch["reply"]:
                            yield from self._open(pickle.loads(reply))
                except (
                    ray.exceptions.RayError,
                    data.exceptions.SystemException,
                    data.exceptions.ExecutionTimeoutError,
                ) as error:
                    raise Unavailable(f"the job failed on Ray; run it again to resume. {error}") from error

    def _plan(self, cpus: list[int], threads: int | None) -> tuple[int, Share]:
        """By default a worker is as wide as the smallest node, and there are as many as fit."""
        each = threads or (max(1, min(cpus) // ceil_div(self._count, len(cpus))) if self._count else min(cpus))
        room = sum(count // each for count in cpus)
        if (count := self._count or room or 1) > room:
            raise Unavailable(f"the Ray cluster has room for {room} workers of {each} threads, not {count}")
        return count, Share(each, min(count, max(cpus) // each))

    def _open(self, reply: _Reply | NpgptError) -> list[Result]:
        if isinstance(reply, NpgptError):
            raise reply
        results, where = reply
        if all(known.kernels != where.kernels for known in self.seen):
            warn_of_mixed_kernels([*self.seen, where])
        self.seen.add(where)
        return results


def _rounds(rows: Iterable[Row]) -> Iterator[list[bytes]]:
    pickled, size = list[bytes](), 0
    for row in rows:
        pickled.append(pickle.dumps(row))
        size += len(pickled[-1])
        if len(pickled) == _ROUND_ROWS or size >= _ROUND_BYTES:
            yield pickled
            pickled, size = [], 0
    if pickled:
        yield pickled


@contextmanager
def _quiet_data() -> Iterator[Any]:
    """Yield `ray.data`, with its own bars and notices off."""
    data, notices = import_extra("ray.data", "cluster"), logging.getLogger("ray.data")
    before, level = data.DataContext.get_current(), notices.level
    context = before.copy()
    context.enable_progress_bars = context.print_on_execution_start = False
    context.wait_for_min_actors_s = _START_SECONDS  # else the first to be ready takes all of a short job
    with data.DataContext.current(context):
        notices.setLevel(logging.CRITICAL)
        try:
            yield data
        finally:
            notices.setLevel(level)
