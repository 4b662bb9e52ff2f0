"""Loads a model as a pipeline of stages."""

import os
from collections.abc import Generator, Iterable, Mapping
from typing import Any, Literal

from npgpt.binding.spec import ModelSpec
from npgpt.bulk.answers import Result, answer_rows
from npgpt.bulk.rows import Row
from npgpt.cluster.pipeline import Pipeline, StageLost, split_layers
from npgpt.loading.draft import DraftSpec
from npgpt.loading.load import load_text_model
from npgpt.loading.options import LoadOptions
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
    kv_cache: Literal["float32", "float16", "int8"] | None = None,
    activations: Literal["auto", "float32"] = "auto",
    speculate: bool = True,
    draft: str | os.PathLike[str] | None = None,
    adapter: str | os.PathLike[str] | None = None,
    tokenizer: str | os.PathLike[str] | None = None,
    chat_template: str | os.PathLike[str] | None = None,
    model_defaults: bool = False,
    nibble_order: str | None = None,
    progress: bool = False,
    step_timeout: float = STEP_TIMEOUT,
) -> Model:
    """`npgpt.load`, with the layers dealt to `stages` Ray actors. `threads` and `kv_memory` are each stage's.

    A `draft` model runs in this process.

    `address` is a Ray head's HOST:PORT, "auto", or "local" to start a Ray that ends with the model. Without one, the
    process's own connection is used, or else "auto".
    """
    options = LoadOptions(**{name: value for name, value in locals().items() if name in LoadOptions.__annotations__})
    return _load(options, stages, address, check_float("step_timeout", step_timeout, 0.001, 1e9))


def answer_on_stages(
    address: str, stages: int, options: LoadOptions, rows: Iterable[Row], defaults: Mapping[str, Any]
) -> Generator[Result, None, None]:
    """A bulk job through one pipeline. Rows that a lost stage fails are run again."""
    with _load(options, stages, address, STEP_TIMEOUT) as model:
        yield from answer_rows(model, rows, defaults, transient=(StageLost,))


def _load(options: LoadOptions, stages: int, address: str | None, step_timeout: float) -> Model:
    def build_pipeline(spec: ModelSpec, options: LoadOptions, _: DraftSpec | None) -> Pipeline:
        count = check_int("stages", stages, 1, spec.architecture.dims.layers)
        return Pipeline(address, options.pinned(spec.source), split_layers(spec.architecture, count), step_timeout)

    return Model(load_text_model(options, build_pipeline))
