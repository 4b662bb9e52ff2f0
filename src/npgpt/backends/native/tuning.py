"""Measures which `Tuning` suits this CPU, on a made-up network, and keeps the answer beside the compiled kernels."""

import json
import os
import re
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from npgpt.backends.cache_layout import CacheLayout, pages_for
from npgpt.backends.native.backend import NativeBackend
from npgpt.backends.native.team import Team
from npgpt.backends.ops import Linear, ModelDims, Ops, RowRange, Stage, Tensor
from npgpt.backends.step import MAX_ROWS, Need, Span
from npgpt.errors import NpgptError
from npgpt.kernels import library
from npgpt.kernels.sets import KernelSet, Tuning, cpu_name
from npgpt.system.files import atomic_write, exclusive, read_json
from npgpt.system.host import available_memory
from npgpt.system.progress import progress_bar
from npgpt.weights.format import FLOAT16, INT4
from npgpt.weights.matrix import Matrix
from npgpt.weights.projection import Projection, Weights

_SECONDS = 4.0  # after which the choices that are left keep their defaults
_ROUNDS = 12
_LEAST_GAIN, _LEAST_WINS = 1.03, 10  # in the median round, and in rounds: noise alone seldom passes both
_LEAST_WEIGHT_BYTES = 32_000_000  # a smaller model stays in the CPU's cache, and is not worth the wait
_LEAST_FREE_BYTES = 1_000_000_000


class _Trial(NamedTuple):
    """Alternatives for some fields, and the step that they are timed on. None of them is bad on any CPU."""

    tokens: int
    blocks: int
    fields: tuple[str, ...]
    values: tuple[tuple[int, ...], ...]


_TRIALS = (
    _Trial(1, 28, ("prefetch", "streams"), ((768, 2), (2048, 2), (1536, 1), (4096, 1), (8192, 1))),
    _Trial(MAX_ROWS, 2, ("tile_tokens",), ((8,), (6,), (3,))),
    _Trial(MAX_ROWS, 2, ("pass_bytes",), ((6144,), (12288,), (24576,))),
    _Trial(MAX_ROWS, 2, ("block",), ((64,), (128,), (256,))),
    _Trial(1, 28, ("chunks",), ((2,), (4,), (16,))),
)


class _MLPs:
    """A network of MLPs alone, whose 120 MB of weights must come from memory."""

    dims = ModelDims(layers=28, width=1024, heads=1, kv_heads=1, head_size=64, vocab=1, context=MAX_ROWS)

    def __init__(self) -> None:
        shapes = {"up": (4096, 1024), "down": (1024, 4096)}
        self._layers = [
            [Linear((RowRange(f"{n}.{name}", 0, rows, rows),), columns) for name, (rows, columns) in shapes.items()]
            for n in range(self.dims.layers)
        ]
        self.output = self._layers[0][0]
        self.weights = Weights("int4", quantised=True)
        for linear in (each for layer in self._layers for each in layer):
            matrix = Matrix.empty(INT4, linear.outputs, linear.inputs)
            matrix.data[:] = 0x17  # any codes, with a small scale
            self.weights.projections[linear.key] = Projection((matrix,))

    def embed(self, ops: Ops) -> Tensor:
        return ops.embed(self.output)

    def block(self, ops: Ops, x: Tensor, index: int) -> Tensor:
        up, down = self._layers[index]
        return ops.linear(ops.linear(x, up, activation="silu"), down, add=x)

    def head(self, ops: Ops, x: Tensor) -> tuple[Tensor, Tensor]:
        return x, x


def tuning_for(team: Team, weight_bytes: int, progress: bool = False) -> Tuning:
    """This CPU's tuning. The first sizeable model measures it, unless the result could not be kept."""
    if stored := read_tuning(team.kernel_set):
        return stored
    path = tuning_file(team.kernel_set)
    with suppress(NpgptError, OSError):
        read_only = path.parent.exists() and not os.access(path.parent, os.W_OK)
        if weight_bytes >= _LEAST_WEIGHT_BYTES and not read_only and available_memory() >= _LEAST_FREE_BYTES:
            with exclusive(path.with_suffix(".lock"), wait=False, remove=True):  # two would disturb each other
                write_tuning(team.kernel_set, measure_tuning(team, progress))
    return read_tuning(team.kernel_set) or team.kernel_set.tuning


def tuning_file(kernel_set: KernelSet) -> Path:
    return library.cache_folder() / f"{kernel_set.name}-tuning-{re.sub(r'[^A-Za-z0-9]+', '-', cpu_name())}.json"


def read_tuning(kernel_set: KernelSet) -> Tuning | None:
    """The stored tuning, if it holds only values that a measurement could have chosen."""
    with suppress(NpgptError, TypeError):
        stored = Tuning(**read_json(tuning_file(kernel_set)))
        known = all(tuple(getattr(stored, field) for field in trial.fields) in trial.values for trial in _TRIALS)
        if known and all(type(value) is int for value in stored):
            return stored
    return None


def write_tuning(kernel_set: KernelSet, tuning: Tuning) -> None:
    path = tuning_file(kernel_set)
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as file:
        file.write(json.dumps(tuning._asdict()).encode())


def measure_tuning(team: Team, progress: bool = False) -> Tuning:
    """Start from the defaults, and take each alternative that clearly beats the best so far."""
    network, best, deadline = _MLPs(), team.kernel_set.tuning, None
    with closing(team), progress_bar(progress, "Tuning for this CPU", len(_TRIALS), "choice") as advance:
        for trial in _TRIALS:
            candidates = [best._replace(**dict(zip(trial.fields, values, strict=True))) for values in trial.values]
            runs = {tuning: _step_times(network, trial, team, tuning) for tuning in {best, *candidates}}
            for run in runs.values():
                next(run)  # compiles and warms up
            deadline = deadline or time.monotonic() + _SECONDS
            seconds: dict[Tuning, list[float]] = {tuning: [] for tuning in runs}
            for _ in range(_ROUNDS):
                for tuning, run in runs.items():
                    if time.monotonic() > deadline:
                        return best
                    seconds[tuning].append(next(run))
            best = choose(best, seconds)
            advance(1)
    return best


def choose(current: Tuning, seconds: dict[Tuning, list[float]]) -> Tuning:
    """The fastest tuning of those that beat the current one in nearly every round, if there are any."""
    gains = {tuning: np.divide(seconds[current], times) for tuning, times in seconds.items()}
    winners = [
        each for each, gain in gains.items() if np.median(gain) >= _LEAST_GAIN and (gain > 1).sum() >= _LEAST_WINS
    ]
    return max(winners, key=lambda tuning: float(np.median(gains[tuning])), default=current)


def _step_times(network: _MLPs, trial: _Trial, team: Team, tuning: Tuning) -> Iterator[float]:
    pages, stage = range(pages_for(trial.tokens)), Stage(range(trial.blocks))
    backend = NativeBackend(network, network.weights, stage, CacheLayout(FLOAT16, ()), len(pages), team, tuning)
    spans = [Span(np.ones((trial.tokens, network.dims.width), np.float32), 0, 0, pages, trial.tokens, Need.HIDDEN)]
    while True:
        start = time.perf_counter()
        backend.step(spans)
        yield time.perf_counter() - start
