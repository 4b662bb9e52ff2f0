"""How layers are dealt to stages, and a step's tokens to micro-batches."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

from npgpt.architectures.base import Architecture
from npgpt.backends.step import Span
from npgpt.binding.memory import packed_bytes
from npgpt.system.arrays import ceil_div

_ROWS_WORTH_A_PASS = 4  # a stage reads its weights once a micro-batch, which costs about as much as this many rows


def split_layers(architecture: Architecture, stages: int) -> list[range]:
    """At least one layer each, and weights as even as can be, counting the embedding and the head."""
    count = architecture.dims.layers

    def size(start: int, stop: int) -> int:
        return packed_bytes(architecture, "float16", range(start, stop))

    block, extras, lengths = size(0, 1) - size(0, 0), [0] * stages, [1] * stages
    extras[0] += size(0, 0)
    extras[-1] += size(count, count)
    for _ in range(count - stages):
        lengths[min(range(stages), key=lambda stage: lengths[stage] * block + extras[stage])] += 1
    return [range(start, stop) for start, stop in pairwise([0, *accumulate(lengths)])]


def count_micro_batches(rows: int, stages: int) -> int:
    """m of them take (m + stages - 1) * (a pass + rows / m), which is least at this m."""
    return max(1, min(rows, round(((stages - 1) * rows / _ROWS_WORTH_A_PASS) ** 0.5)))


def split_spans(spans: Sequence[Span], count: int) -> list[list[Span]]:
    """`count` micro-batches with the same tokens in the same order. A long span is cut where need be."""
    rows = sum(len(span.inputs) for span in spans)
    batches: list[list[Span]] = [[] for _ in range(count)]
    row = 0
    for span in spans:
        length, start = len(span.inputs), 0
        while start < length:
            index = row * count // rows
            batch_end = ceil_div((index + 1) * rows, count)
            stop = min(length, start + batch_end - row)
            wanted = max(0, stop - max(start, length - span.wanted))
            piece = Span(span.inputs[start:stop], span.slot + start, span.position + start, span.pages, wanted)
            batches[index].append(piece)
            row, start = row + stop - start, stop
    return batches
