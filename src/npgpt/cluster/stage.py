"""One stage of a pipeline: the actor that holds consecutive layers, and what passes between such actors."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from npgpt.backends import create_backend
from npgpt.backends.step import Output, Span, page_bytes
from npgpt.bulk.recipe import Recipe
from npgpt.cluster.nodes import Share, WorkerInfo, on_this_node
from npgpt.engine.pages import count_pages
from npgpt.errors import NpgptError
from npgpt.loading.load import load_weights


class Packet(NamedTuple):
    """A micro-batch on its way. After the first stage, its spans' inputs are the residual stream."""

    spans: list[Span]
    traced: list[np.ndarray] | None  # if asked for: from each stage so far, [blocks, wanted rows, width]


class Report(NamedTuple):
    where: WorkerInfo
    precision: str
    weight_bytes: int
    pages: int
    page_size: int


class Stage:
    def load(self, recipe: Recipe, layers: range, share: Share, pages: int | None) -> Report:
        """`pages` is given to a stage that takes a lost one's place."""
        try:
            spec = recipe.spec()
            network, dims = spec.architecture, spec.architecture.dims
            threads = share.fit(recipe).threads or 1
            weights = load_weights(spec, recipe.quant, layers=layers, threads=threads)
            page_size = page_bytes(dims, len(layers), weights.quantised)
            pages = pages or count_pages(dims, page_size, share.fit(recipe).kv_memory)  # of what weights leave
            self._backend = create_backend(
                recipe.backend, network, weights, pages=pages, threads=threads, layers=layers
            )
        except NpgptError as error:
            raise on_this_node(error) from None
        self._is_last = layers.stop == dims.layers
        self._report = Report(WorkerInfo.of(self._backend), weights.precision, weights.nbytes, pages, page_size)
        return self._report

    def report(self) -> Report:
        return self._report

    def step(self, packet: Packet) -> Packet | Output:
        """Results are copies, since Ray may still be sending them when the next step begins."""
        spans, traced = packet
        if self._is_last:
            hidden, logits, layers = self._backend.step(spans, trace=traced is not None)
            assert logits is not None
            if traced is not None and layers is not None:
                layers = np.concatenate([*traced, layers])
            return Output(hidden.copy(), logits.copy(), layers)

        whole = [span._replace(wanted=len(span.inputs)) for span in spans]  # the next stage needs every row
        hidden, _, layers = self._backend.step(whole, trace=traced is not None)
        ends = np.cumsum([len(span.inputs) for span in spans])
        if traced is not None and layers is not None:
            wanted = [row for span, end in zip(spans, ends, strict=True) for row in range(end - span.wanted, end)]
            traced = [*traced, layers[:, wanted]]
        rows = np.split(hidden.copy(), ends[:-1])
        return Packet([span._replace(inputs=each) for span, each in zip(spans, rows, strict=True)], traced)

    def release(self, pages: Sequence[int]) -> None:
        if hasattr(self, "_backend"):
            self._backend.release(pages)
