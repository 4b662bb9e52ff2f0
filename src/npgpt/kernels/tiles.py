"""The matmul's inner loops: some tokens times two panels of weights, in the shapes that fit the registers.

Whatever the shape, each output is one running sum: over the inputs for floats, and over the runs' exact integer sums
for codes.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

from npgpt.kernels import calls
from npgpt.kernels.calls import RUN_SCALE, RUN_START, RUN_SUM, RUN_WORDS, X_CODES, X_SCALE, X_START
from npgpt.kernels.dsl.jit import Lanes, Pointer, inline
from npgpt.kernels.dsl.memory import (
    CACHE_LINE,
    address_of,
    float_registers,
    int_registers,
    load,
    opaque,
    prefetch,
    prefetch_bytes,
    store,
    to_halves,
    to_singles,
    to_words,
)
from npgpt.kernels.dsl.vector import fma, ints, to_floats
from npgpt.kernels.simd import has_amx, isa
from npgpt.kernels.weights import RUN_FACTORS, locate_group, read_codes, read_factors
from npgpt.weights.format import GROUP, PANEL, TILE, Format

Strided = tuple[Pointer, int]  # the first row or panel, and the stride to the next
Panels = Any  # strided; then, for unrotated or looked-up codes, their traits, and what `read_factors` or `expand` wrote
Activations = tuple[Pointer, int, int]  # the first, the stride of tokens, and that of groups of inputs
Shape = tuple[int, int]  # tokens and panels
Ahead = tuple[int, int]  # where prefetching starts, from the weights; and each token's share of it, out of WHOLE
Accumulate = Callable[[Strided, Panels, Activations, int, int, Ahead, int], None]

_FEW_TOKENS = 4
_UNROLL = 8  # inputs, for floats
_EXPANDED = GROUP // 4 * TILE  # words that `expand` writes for a group
SHARE_BITS = 16
WHOLE = 1 << SHARE_BITS


@cache
def size_of(format: Format) -> Callable[[Panels, int], int]:
    """`size(weights, inputs)` gives the elements that so many inputs take in a panel."""
    block, block_size = format.block, format.block_bytes // format.element_bytes
    if format.unrotated_codes:
        return inline(lambda weights, inputs: inputs // GROUP * weights[2][calls.GROUP_BYTES])
    return inline(lambda weights, inputs: inputs // block * block_size)


def tiled(add_inputs: Callable[..., None], shapes: tuple[Shape, ...], format: Format) -> Accumulate:
    """`add_inputs(shape, totals, weights, x, inputs, ahead)` adds to one shape's totals, which are in registers."""
    size_in_panel = size_of(format)
    from_panel: Callable[[Panels, int], Panels]
    if format.unrotated_codes or format.table:
        from_panel = inline(
            lambda weights, p: (weights[0] + p * weights[1], weights[1], weights[2], weights[3] + p * PANEL)
        )
    else:
        from_panel = inline(lambda weights, p: (weights[0] + p * weights[1], weights[1]))

    @inline
    def accumulate(
        out: Strided, weights: Panels, x: Activations, count: int, inputs: int, ahead: Ahead, most: int
    ) -> None:
        """out[count, TILE] += x[count, inputs] @ weights, in shapes of at most `most` tokens.

        Meanwhile it prefetches as many weights as it reads. Each shape takes its tokens' share of that, so that the
        memory works all the time, and not only for the first.
        """
        start, totals, size = 0, float_registers(), size_in_panel(weights, inputs)
        for index in range(len(shapes)):
            tokens, panels = shape = shapes[index]
            while tokens <= min(count - start, most):
                own = ahead[0] + (size * start * ahead[1] >> SHARE_BITS), tokens * ahead[1]
                for p in range(0, opaque(2) if panels == 1 else 2, panels):
                    y = out[0] + (start * out[1] + p * PANEL)
                    for n in range(tokens * panels):
                        totals[n] = load(y + (n // panels * out[1] + n % panels * PANEL))
                    add_inputs(shape, totals, from_panel(weights, p), (x[0] + start * x[1], x[1], x[2]), inputs, own)
                    for n in range(tokens * panels):
                        store(y + (n // panels * out[1] + n % panels * PANEL), totals[n])
                start += tokens

    return accumulate


@cache
def accumulator(format: Format, expanded: bool = False) -> Accumulate:
    """`expanded` says that `expand` has looked the codes up."""
    if format.coded:
        add_inputs = _add_rotated(format, expanded) if format.rotated else _add_unrotated(format)
        return tiled(add_inputs, isa().INTEGER_TILES, format)
    return tiled(_add_floats(format), isa().FLOAT_TILES, format)


def expander(format: Format, signed: bool = False, start: int = 0) -> Callable[[Panels, int], None]:
    """`expand(weights, inputs)` writes a tile's values, a byte each, as [4 inputs][2 panels][16 rows].

    They go `start` words into the room. If `signed`, they are taken from their midpoint.
    """
    read, stride, rotated = _value_reader(format), format.block_bytes, format.rotated
    input_bytes, lift = PANEL * format.bits // 8, 0x01010101 * (128 - format.midpoint)
    values = inline(lambda weights, group, quad: (read(weights, group, quad) + lift) ^ 0x80808080) if signed else read

    @inline
    def expand(weights: Panels, inputs: int) -> None:
        for g in range((inputs + GROUP - 1) // GROUP):
            for p in range(2):
                if rotated:
                    group = weights[0] + (p * weights[1] + g * stride)
                else:
                    block, first = locate_group(weights[0] + p * weights[1], weights[2], g)
                    group = block + first * input_bytes
                out = to_words(weights[3]) + (start + g * _EXPANDED + p * PANEL)
                for word in range(GROUP // 8):
                    low, high = values(weights, group, 2 * word), values(weights, group, 2 * word + 1)
                    store(out + 2 * word * TILE, low)
                    store(out + (2 * word + 1) * TILE, high)

    return expand


def code_words(format: Format) -> int:
    """The words that the codes of a group of activations take, for this instruction set."""
    return 2 * isa().PRODUCTS.of(format).steps


def group_stride(format: Format) -> int:
    """The words that one token's group of quantised activations takes, or one term of it."""
    words = code_words(format) + (X_CODES if format.rotated else GROUP // format.run * RUN_WORDS + 1)
    return calls.ALIGNED_TERM if has_amx() else words


def _add_floats(format: Format) -> Callable[..., None]:
    run_bytes, most_tokens = _UNROLL * PANEL * format.element_bytes, isa().FLOAT_TILES[0][0]

    @inline
    def add_input(shape: Shape, totals: Pointer, weights: Panels, x: Activations, k: int) -> None:
        (tokens, panels), column = shape, float_registers()
        for p in range(panels):
            column[p] = load(weights[0] + (p * weights[1] + k * PANEL))
        for t in range(tokens):
            value = (x[0] + t * x[1])[k]
            for p in range(panels):
                totals[t * panels + p] = fma(column[p], value, totals[t * panels + p])

    @inline
    def add_inputs(shape: Shape, totals: Pointer, weights: Panels, x: Activations, inputs: int, ahead: Ahead) -> None:
        for run in range(opaque(inputs // _UNROLL)):
            wanted = ahead[0] + (run * _UNROLL * PANEL * ahead[1] >> SHARE_BITS)
            for p in range(shape[1]):
                prefetch_bytes(weights[0] + (p * weights[1] + wanted), run_bytes)
            # Unrolled further, the largest shapes spill their sums, and run at as little as half the speed.
            for pair in range(opaque(_UNROLL // 2) if 2 * shape[0] > most_tokens else _UNROLL // 2):
                for place in range(2):
                    add_input(shape, totals, weights, x, run * _UNROLL + 2 * pair + place)
        for place in range(opaque(inputs % _UNROLL)):
            add_input(shape, totals, weights, x, inputs // _UNROLL * _UNROLL + place)

    return add_inputs


def _value_reader(format: Format) -> Callable[[Panels, Pointer, int], Lanes]:
    """`values(weights, group, quad)` gives four inputs' values, as the instruction set multiplies them."""
    flip, look_up, planes = isa().PRODUCTS.of(format).flip, isa().look_up, format.planes
    if format.table:
        return inline(lambda weights, group, quad: look_up(load(weights[2]), read_codes(group, planes, quad)) ^ flip)
    return inline(lambda weights, group, quad: read_codes(group, planes, quad) ^ flip)


def _run_multiplier(format: Format, expanded: bool = False) -> Callable[..., None]:
    """`multiply_run(shape, sums, weights, x, run)` adds one run of a group's integer products to `sums`."""
    product = isa().PRODUCTS.of(format)
    multiply, finish, widen, self_term = product.multiply, product.finish, product.widen, product.self_term
    steps, x_step, x_second = product.steps * format.run // GROUP, product.x_step, product.x_second
    in_runs = format.run < GROUP

    values = inline(lambda weights, group, quad: load(group + quad * TILE)) if expanded else _value_reader(format)
    if widen:
        fetch = inline(lambda weights, group, step: widen(values(weights, group, step)))
    else:
        fetch = inline(
            lambda weights, group, step: (values(weights, group, 2 * step), values(weights, group, 2 * step + 1))
        )

    @inline
    def multiply_run(shape: Shape, sums: Pointer, weights: Panels, x: Strided, run: int) -> None:
        tokens, panels = shape
        own, firsts, seconds = int_registers(), int_registers(), int_registers()
        for p in range(panels):
            own[p] = ints(0)
        first = x[0] + run * steps * x_step
        if in_runs and tokens > 1:  # or else LLVM keeps a pointer for each token, and runs out of registers
            first = to_words(opaque(address_of(first)))
        for n in range(opaque(steps) if tokens > 1 else steps):  # unrolled, a large shape spills its sums
            step = run * steps + n
            for p in range(panels):
                firsts[p], seconds[p] = fetch(weights, weights[0] + p * weights[1], step)
                if self_term:
                    own[p] = multiply(own[p], firsts[p], seconds[p], ints(0), ints(0))
            for t in range(tokens):
                codes = first + (t * x[1] + n * x_step)
                for p in range(panels):
                    at = t * panels + p
                    sums[at] = multiply(sums[at], firsts[p], seconds[p], ints(codes[0]), ints(codes[x_second]))
        for at in range(tokens * panels):
            sums[at] = finish(sums[at]) - own[at % panels]

    return multiply_run


@inline
def _prefetch_group(shape: Shape, weights: Panels, stride: int, usual: int, g: int, ahead: Ahead) -> None:
    """`usual` is a constant near the stride, so that the loop over it unrolls."""
    wanted = ahead[0] + (g * stride * ahead[1] >> SHARE_BITS)
    if shape[0] > _FEW_TOKENS:
        for at in range(wanted, wanted + (stride * ahead[1] >> SHARE_BITS), CACHE_LINE):
            for p in range(shape[1]):
                prefetch(weights[0] + (p * weights[1] + at))
    else:
        for p in range(shape[1]):
            prefetch_bytes(weights[0] + (p * weights[1] + wanted), usual)
            if stride > usual:
                prefetch_bytes(weights[0] + (p * weights[1] + wanted + usual), 2 * CACHE_LINE)


def _add_rotated(format: Format, expanded: bool) -> Callable[..., None]:
    """npgpt's own codes: a group is one run, with a float16 scale."""
    multiply_run, stride, words = _run_multiplier(format, expanded), format.block_bytes, group_stride(format)
    from_group: Callable[[Panels, int], Panels]
    if format.table:
        from_group = inline(
            lambda weights, g: (weights[0] + g * stride, weights[1], weights[2], weights[3] + g * _EXPANDED)
        )
    else:
        from_group = inline(lambda weights, g: (weights[0] + g * stride, weights[1]))
    codes_of = inline((lambda group: (to_words(group[3]), PANEL)) if expanded else (lambda group: group))

    @inline
    def add_group(shape: Shape, totals: Pointer, weights: Panels, x: Strided) -> None:
        (tokens, panels), sums = shape, int_registers()
        for n in range(tokens * panels):
            sums[n] = ints(x[0][n // panels * x[1] + X_START])
        multiply_run(shape, sums, codes_of(weights), (x[0] + X_CODES, x[1]), 0)
        for p in range(panels):
            scales = load(to_halves(weights[0] + (p * weights[1] + stride - 2 * PANEL)))
            for t in range(tokens):
                n, x_scale = t * panels + p, to_singles(x[0])[t * x[1] + X_SCALE]
                totals[n] = fma(to_floats(sums[n]), scales * x_scale, totals[n])

    @inline
    def add_inputs(shape: Shape, totals: Pointer, weights: Panels, x: Activations, inputs: int, ahead: Ahead) -> None:
        groups = (inputs + GROUP - 1) // GROUP
        for g in range(groups):
            if shape[0] > _FEW_TOKENS:
                prefetch_bytes(x[0] + min(g + 1, groups - 1) * x[2], 4 * shape[0] * words)
            _prefetch_group(shape, weights, stride, stride, g, ahead)
            add_group(shape, totals, from_group(weights, g), (to_words(x[0]) + g * x[2], x[1]))

    return add_inputs


def _add_unrotated(format: Format) -> Callable[..., None]:
    """Another program's codes. A token that has no second term for a group has one that adds exactly nothing."""
    multiply_run, words, runs_start = _run_multiplier(format), group_stride(format), code_words(format)
    runs, input_bytes = GROUP // format.run, PANEL * format.bits // 8
    length, midpoint = format.run, format.midpoint
    usual_bytes = GROUP * input_bytes + CACHE_LINE  # of a group, with its scales

    @inline
    def add_run(shape: Shape, totals: Pointer, weights: Panels, x: Pointer, run: int, has_offsets: int) -> None:
        (tokens, panels), sums, factors = shape, int_registers(), weights[3] + run * RUN_FACTORS
        about = x + (runs_start + run * RUN_WORDS)
        for n in range(tokens * panels):
            sums[n] = ints(about[n // panels * words + RUN_START])
        multiply_run(shape, sums, weights, (x, words), run)
        for n in range(tokens * panels):
            x_scale = to_singles(about)[n // panels * words + RUN_SCALE]
            totals[n] = fma(to_floats(sums[n]), load(factors + n % panels * PANEL) * x_scale, totals[n])
        if has_offsets:
            for n in range(tokens * panels):
                x_sum = to_singles(about)[n // panels * words + RUN_SUM]
                totals[n] = fma(load(factors + (TILE + n % panels * PANEL)), x_sum, totals[n])

    @inline
    def add_inputs(shape: Shape, totals: Pointer, weights: Panels, x: Activations, inputs: int, ahead: Ahead) -> None:
        groups, (panel, stride, traits, factors) = (inputs + GROUP - 1) // GROUP, weights
        group_bytes, has_offsets = traits[calls.GROUP_BYTES], traits[calls.MINS]
        for g in range(groups):
            if shape[0] > _FEW_TOKENS:
                prefetch_bytes(x[0] + min(g + 1, groups - 1) * x[2], 4 * shape[0] * words)
            _prefetch_group(shape, weights, group_bytes, usual_bytes, g, ahead)
            (block, first), group, terms = locate_group(panel, traits, g), to_words(x[0]) + g * x[2], 1
            for t in range(shape[0]):
                terms = max(terms, group[(t + 1) * words - 1])
            own_factors = factors + g * runs * RUN_FACTORS
            if shape[0] == 1:  # it keeps them in registers
                own_factors = to_singles(float_registers())
                read_factors(own_factors, (block, stride, shape[1]), traits, (first, runs, length), midpoint)
            for term in range(opaque(terms)):
                codes = block + (opaque(first * input_bytes + term) - term)  # or LLVM unpacks once for both, and spills
                own = codes, stride, traits, own_factors
                for run in range(opaque(runs) if shape[0] > 1 else runs):
                    add_run(shape, totals, own, group + term * (x[2] // 2), run, has_offsets)

    return add_inputs
