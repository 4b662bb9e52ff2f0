"""Loads a model as a pipeline of stages."""

import os
from collections.abc import Generator, Iterable, Mapping
from typing import Any, Literal

from npgpt.bulk.answers import Result, answer_rows
from npgpt.bulk.recipe import Recipe
from npgpt.bulk.rows import Row
from npgpt.cluster.pipeline import Pipeline, StageLost
from npgpt.cluster.splits import split_layers
from npgpt.model import Model
from npgpt.system.checks import check_float, check_int

STEP_TIMEOUT = 600


def load(
    model: str | os.PathLike[str],
    *,
    stages: int,
    address: str | None = None,
    quant: Literal["int8", "int4"] | None = None,
    revision: str | None = None,
    threads: int | None = None,
    backend: Literal["native", "numpy"] = "native",
    kv_memory: int | str | None = None,
    nibble_order: str | None = None,
    progress: bool = False,
    step_timeout: float = STEP_TIMEOUT,
) -> Model:
    """`npgpt.load`, with the layers dealt to `stages` Ray actors. `threads` and `kv_memory` are each stage's.

    `address` is a Ray head's HOST:PORT, "auto", or "local" to start a Ray that ends with the model. Without one, the
    process's own connection is used, or else "auto".
    """
    recipe = Recipe(model, quant, revision, threads, backend, kv_memory, nibble_order, progress)
    return _load(recipe, stages, address, check_float("step_timeout", step_timeout, 0.001, 1e9))


def answer_on_stages(
    address: str, stages: int, recipe: Recipe, rows: Iterable[Row], defaults: Mapping[str, Any]
) -> Generator[Result, None, None]:
    """A bulk job through one pipeline. Rows that a lost stage fails are run again."""
    with _load(recipe, stages, address, STEP_TIMEOUT) as model:
        yield from answer_rows(model, rows, defaults, transient=(StageLost,))


def _load(recipe: Recipe, stages: int, address: str | None, step_timeout: float) -> Model:
    source, architecture = spec = recipe.spec()
    layers = split_layers(architecture, check_int("stages", stages, 1, architecture.dims.layers))
    pipeline = Pipeline(address, recipe.pinned(source), layers, step_timeout)
    try:
        assert pipeline.pages
        page_size, precision = max(report.page_size for report in pipeline.reports), pipeline.reports[0].precision
        return Model(spec, pipeline, pages=pipeline.pages, page_size=page_size, precision=precision)
    except BaseException:
        pipeline.close()
        raise
