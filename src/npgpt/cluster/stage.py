"""One stage of a pipeline: the actor that holds consecutive layers, and what passes between such actors."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from npgpt.backends.cache_layout import CacheGroup
from npgpt.backends.ops import Stage
from npgpt.backends.step import Output, Span
from npgpt.cluster.nodes import Share, WorkerInfo, on_this_node
from npgpt.errors import NpgptError
from npgpt.loading.load import build_backend, open_text_model
from npgpt.loading.options import LoadOptions


class Packet(NamedTuple):
    """A micro-batch on its way. After the first stage, its spans' inputs are rows, as `backends.stages` says."""

    spans: list[Span]
    layers: list[np.ndarray]  # if needed: from each stage so far, [blocks, wanted rows, width]
    qkv: dict[int, np.ndarray]  # if needed: by block, [wanted rows, columns]


class StageInfo(NamedTuple):
    worker: WorkerInfo
    precision: str
    weight_bytes: int
    groups: Sequence[CacheGroup]
    budget: int
    arithmetic: str


class StageActor:
    def load(self, options: LoadOptions, blocks: range, share: Share) -> StageInfo:
        try:
            spec = open_text_model(options)
            self._stage = Stage.of_blocks(blocks, spec.architecture.dims)
            self._backend = backend = build_backend(spec, share.fit(options), stage=self._stage)
        except NpgptError as error:
            raise on_this_node(error) from None
        worker = WorkerInfo.of(backend)
        self._info = StageInfo(
            worker, backend.precision, backend.weight_bytes, backend.groups, backend.budget, backend.arithmetic
        )
        return self._info

    def info(self) -> StageInfo:
        return self._info

    def step(self, packet: Packet) -> Packet | Output:
        """Run a micro-batch. Results are copies, since Ray may still be sending them when the next step begins."""
        spans, earlier, qkv = packet
        if self._stage.head:
            output = self._backend.step(spans)
            return Output(
                hidden=output.hidden.copy(),
                logits=None if output.logits is None else output.logits.copy(),
                layers=None if output.layers is None else np.concatenate([*earlier, output.layers]),
                qkv=None if output.qkv is None else {**qkv, **output.qkv},
            )

        output = self._backend.step([span._replace(wanted=len(span.inputs)) for span in spans])  # the next needs all
        ends = np.cumsum([len(span.inputs) for span in spans])
        wanted = [row for span, end in zip(spans, ends, strict=True) for row in range(end - span.wanted, end)]
        if output.layers is not None:
            earlier = [*earlier, output.layers[:, wanted]]
        qkv = qkv | {block: rows[wanted] for block, rows in (output.qkv or {}).items()}
        rows = np.split(output.hidden.copy(), ends[:-1])
        return Packet([span._replace(inputs=each) for span, each in zip(spans, rows, strict=True)], earlier, qkv)

    def read_pages(self, pages: Sequence[int | None]) -> list[bytes]:
        return self._backend.read_pages(pages)

    def write_pages(self, pages: Sequence[int | None], parts: Sequence[bytes]) -> None:
        self._backend.write_pages(pages, parts)

    def release(self, group: int, pages: Sequence[int]) -> None:
        if hasattr(self, "_backend"):
            self._backend.release(group, pages)
