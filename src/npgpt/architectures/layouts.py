"""Ways to describe published matrices. Their quirks end here: a Linear is always [outputs, inputs], q then k then v."""

from dataclasses import replace

from npgpt.backends.ops import Linear, Rows


def linear(name: str, outputs: int, inputs: int, *, bias: bool = False, transposed: bool = False) -> Linear:
    return Linear((Rows(name, 0, outputs, outputs),), inputs, bias, transposed)


def fused_qkv(stored: Linear, sizes: tuple[int, int, int], order: str = "qkv") -> Linear:
    """Regroup outputs that repeat (`sizes` rows of each of `order`) into all queries, all keys, all values."""
    name, total, period = stored.key, stored.outputs, sum(sizes)
    runs, sections = list[Rows](), []
    for index in map(order.index, "qkv"):
        starts = range(sum(sizes[:index]), total, period)
        for start in starts:
            first = runs.pop().start if runs and runs[-1].stop == start else start  # neighbours make one run
            runs.append(Rows(name, first, start + sizes[index], total))
        sections.append(len(starts) * sizes[index])
    return replace(stored, runs=tuple(runs), sections=tuple(sections))


def separate_qkv(module: str, queries: int, keys: int, inputs: int, *, bias: bool = False) -> Linear:
    """The `q_proj`, `k_proj` and `v_proj` of a module as one matrix."""
    sizes = queries, keys, keys
    runs = tuple(Rows(f"{module}.{part}_proj", 0, size, size) for part, size in zip("qkv", sizes, strict=True))
    return Linear(runs, inputs, bias, sections=sizes)
