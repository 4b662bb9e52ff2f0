"""Kernels that find this machine's limits: how fast it reads memory, and how fast it multiplies."""

from typing import Any

from npgpt.kernels import calls
from npgpt.kernels.dsl.jit import Lanes, Pointer, inline, kernel
from npgpt.kernels.dsl.memory import int_registers, load, prefetch, store, to_words
from npgpt.kernels.dsl.vector import bits_of, fma, from_bits, ints
from npgpt.kernels.simd import isa
from npgpt.weights.format import GROUP, PANEL, Format


@kernel(calls.ReadMemory)
def read_memory_kernel(a: Any, first: int, last: int, part: int, scratch: Pointer) -> None:
    words, seen = a.words + part * a.size, ints(0)
    for at in range(0, a.size, PANEL):
        for stream in range(a.streams):
            prefetch(words + (stream * a.stream_stride + at + a.ahead))
            seen = seen ^ load(words + (stream * a.stream_stride + at))
    store(to_words(scratch), seen)


@inline
def _multiply_floats(sums: Lanes, first: Lanes, second: Lanes, x_first: Lanes, x_second: Lanes) -> Lanes:
    return bits_of(
        fma(from_bits(second), from_bits(x_second), fma(from_bits(first), from_bits(x_first), from_bits(sums)))
    )


def multiply_registers_kernel(format: Format) -> Any:
    tokens, panels = (isa().INTEGER_TILES if format.coded else isa().FLOAT_TILES)[0]
    chains = min(tokens * panels, 12)
    multiply, products = _multiply_floats, 2 * PANEL
    if format.coded:
        product = isa().PRODUCTS.of(format)
        multiply, products = product.multiply, GROUP // product.steps * PANEL

    @kernel(calls.MultiplyRegisters)
    def multiply_registers(a: Any, first: int, last: int, part: int, scratch: Pointer) -> None:
        sums, x = int_registers(), ints(0x3F000000 + first)  # as floats, these are near 0.5: none becomes subnormal
        for n in range(chains):
            sums[n] = x + n
        for _ in range(a.rounds):
            for n in range(chains):  # sums stand in for weights: no product can be shared, and no register is spare
                sums[n] = multiply(sums[n], sums[n], sums[(n + 1) % chains], x, x ^ 2)
        for n in range(chains):
            store(to_words(scratch) + n * PANEL, sums[n])
        a.done[0] = a.rounds * chains * products

    return multiply_registers
