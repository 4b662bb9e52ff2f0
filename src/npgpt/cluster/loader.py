"""Loads a model as a pipeline of stages."""

from collections.abc import Generator, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from npgpt.binding.spec import ModelSpec
from npgpt.bulk.answers import Result, answer_rows
from npgpt.bulk.rows import Row
from npgpt.cluster.pipeline import Pipeline, StageLost, split_layers
from npgpt.loading.draft import DraftSpec
from npgpt.loading.load import load_text_model
from npgpt.loading.options import LoadKeywords, LoadOptions, with_signature
from npgpt.model import Model
from npgpt.system.checks import check_float, check_int

STEP_TIMEOUT = 600


@dataclass(frozen=True, kw_only=True)
class ClusterKeywords(LoadKeywords):
    stages: int
    address: str | None = None
    step_timeout: float = STEP_TIMEOUT


@with_signature(ClusterKeywords)
def load(keywords: ClusterKeywords) -> Model:
    """`npgpt.load`, with the layers dealt to `stages` Ray actors. `threads` and `kv_memory` are each stage's.

    A `draft` model runs in this process.

    `address` is a Ray head's HOST:PORT, "auto", or "local" to start a Ray that ends with the model. Without one, the
    process's own connection is used, or else "auto".
    """
    step_timeout = check_float("step_timeout", keywords.step_timeout, 0.001, 1e9)
    return _load(LoadOptions.of(keywords), keywords.stages, keywords.address, step_timeout)


def answer_on_stages(
    address: str, stages: int, options: LoadOptions, rows: Iterable[Row], defaults: Mapping[str, Any]
) -> Generator[Result, None, None]:
    """A bulk job through one pipeline. Rows that a lost stage fails are run again."""
    with _load(options, stages, address, STEP_TIMEOUT) as model:
        yield from answer_rows(model, rows, defaults, transient=(StageLost,))


def _load(options: LoadOptions, stages: int, address: str | None, step_timeout: float) -> Model:
    def build_pipeline(spec: ModelSpec, options: LoadOptions, _: DraftSpec | None) -> Pipeline:
        count = check_int("stages", stages, 1, spec.architecture.dims.layers)
        return Pipeline(address, options.pinned(spec), split_layers(spec.architecture, count), step_timeout)

    return Model(load_text_model(options, build_pipeline))
