"""Runs a plan's rows on a team of threads.

The leader posts each row as a task: a serial number and a count of chunks, in one word. Each thread has its own queue
of the chunks, so that it streams through memory, and then steals what is left in the others'. A chunk is claimed by
moving its queue's cursor, which carries the serial number too: a thread that wakes late can claim nothing stale, and
the leader alone can finish any task.

A thread that waits prefetches the next matmul's weights, so that the memory is not idle between matmuls.
"""

import platform
from typing import Any

from llvmlite import ir
from numba import types

from npgpt.kernels import calls
from npgpt.kernels.calls import CURSORS, DONE, LEADING, LINE, ROW_UPCOMING, STOPPED, TASK, TASK_ROW, UPCOMING
from npgpt.kernels.dsl.jit import INT, Pointer, call, i32, inline, kernel, primitive
from npgpt.kernels.dsl.memory import address_of, prefetch_bytes, present, to_bytes, to_longs
from npgpt.kernels.dsl.vector import Builder, Value

_SERIAL = 1 << 22  # chunks count below it, serial numbers above
_NEIGHBOURS = 4  # queues that a follower looks at; the leader looks at all
_SPINS = 1000  # about 20 microseconds of waiting, after which a thread lets others have its CPU
_PREFETCHED_AT_ONCE, _MOST_PREFETCHED = 256, 128 << 10  # bytes of each stream; they should stay in the L2 cache
_YIELDS = 4000  # times that an idle follower does so before it goes to sleep

_acquire = primitive(INT)(lambda b, at: b.load_atomic(at, "acquire", 8))
_release = primitive(types.void)(lambda b, at, value: b.store_atomic(value, at, "release", 8))
_fetch_add = primitive(INT)(lambda b, at, value: b.atomic_rmw("add", at, value, "acq_rel"))
_compare_and_swap = primitive(types.boolean)(
    lambda b, at, old, new: b.extract_value(b.cmpxchg(at, old, new, "acq_rel", "acquire"), 1)
)


@primitive(types.void)
def _call(b: Builder, address: Value, *values: Value) -> None:
    b.call(b.inttoptr(address, ir.FunctionType(ir.VoidType(), [value.type for value in values]).as_pointer()), values)


@primitive(types.void)
def _pause(b: Builder) -> None:
    machine = platform.machine().lower()
    if machine in ("x86_64", "amd64"):
        call(b, "llvm.x86.sse2.pause", ir.VoidType())
    elif machine in ("aarch64", "arm64"):
        call(b, "llvm.aarch64.isb", ir.VoidType(), i32(15))


@inline
def _wait(a: Any, waited: int) -> int:
    if waited < _SPINS:
        _pause()
    else:
        _call(a.yield_cpu)
    return waited + 1


@inline
def _prefetch_next(a: Any, thread: int, progress: tuple[int, int]) -> tuple[int, int]:
    """Prefetch more of this thread's share of the next matmul. `progress` is its weights, and the bytes so far."""
    weights, share = a.state[UPCOMING], a.state[UPCOMING + 1]
    done = progress[1] if weights == progress[0] else 0
    if done >= min(share, _MOST_PREFETCHED):
        return weights, done
    start = to_bytes(weights) + (thread * share + done)
    prefetch_bytes(start, _PREFETCHED_AT_ONCE)
    prefetch_bytes(start + a.state[UPCOMING + 2], _PREFETCHED_AT_ONCE)
    return weights, done + _PREFETCHED_AT_ONCE


@inline
def _run_chunk(row: Pointer, chunk: int, scratch: Pointer) -> None:
    items, size = to_longs(row[calls.ROW_COUNT])[0], row[calls.ROW_BLOCK]
    if row[calls.ROW_BY_PART]:
        part, block = divmod(chunk, (items + size - 1) // size)
    else:
        block, part = divmod(chunk, row[calls.ROW_PARTS])
    first, last = block * size, min((block + 1) * size, items)
    while present(row):
        _call(row[calls.ROW_KERNEL], row[calls.ROW_ARGUMENTS], first, last, part, scratch)
        row = to_longs(row[calls.ROW_FUSED])


@inline
def _drain(a: Any, task: int, queue: int, scratch: Pointer) -> None:
    """Claim and do the chunks that are left in one thread's queue."""
    serial, chunks, cursor = task // _SERIAL * _SERIAL, task % _SERIAL, a.state + (CURSORS + queue * LINE)
    start, stop = (chunks * queue + a.threads - 1) // a.threads, (chunks * (queue + 1) + a.threads - 1) // a.threads
    done = 0
    while True:
        seen = _acquire(cursor)
        chunk = max(seen - serial, start)
        if chunk >= stop:
            break
        if _compare_and_swap(cursor, seen, serial + chunk + 1):
            _run_chunk(to_longs(a.state[TASK_ROW]), chunk, scratch)
            done += 1
    if done:
        _fetch_add(a.state + DONE, done)


def lead_kernel() -> Any:
    @kernel(calls.TeamState)
    def lead(a: Any, first: int, last: int, plan: int, scratch: Pointer) -> None:
        _release(a.state + LEADING, 1)
        prefetched = 0, 0
        for index in range(first, last):
            row = to_longs(plan) + index * calls.ROW_FIELDS
            items, block = to_longs(row[calls.ROW_COUNT])[0], row[calls.ROW_BLOCK]
            chunks = (items + block - 1) // block * row[calls.ROW_PARTS]
            if chunks <= 1 or a.threads == 1:
                for chunk in range(chunks):
                    _run_chunk(row, chunk, scratch)
                continue
            task, goal = (a.state[TASK] // _SERIAL + 1) * _SERIAL + chunks, a.state[DONE] + chunks
            a.state[TASK_ROW] = address_of(row)
            weights, span, half = row[ROW_UPCOMING], row[ROW_UPCOMING + 1], row[ROW_UPCOMING + 2]
            a.state[UPCOMING], a.state[UPCOMING + 1], a.state[UPCOMING + 2] = weights, span // a.threads, half
            _release(a.state + TASK, task)
            for queue in range(a.threads):
                if _acquire(a.state + DONE) < goal:
                    _drain(a, task, queue, scratch)
            waited = 0
            while _acquire(a.state + DONE) < goal:
                prefetched = _prefetch_next(a, 0, prefetched)
                waited = _wait(a, waited)
        _release(a.state + LEADING, 0)

    return lead


def follow_kernel() -> Any:
    @kernel(calls.TeamState)
    def follow(a: Any, thread: int, last: int, part: int, scratch: Pointer) -> None:
        finished, waited, prefetched = 0, 0, (0, 0)
        while not _acquire(a.state + STOPPED) and (waited < _SPINS + _YIELDS or _acquire(a.state + LEADING)):
            task = _acquire(a.state + TASK)
            if task == finished:
                prefetched = _prefetch_next(a, thread, prefetched)
                waited = _wait(a, waited)
                continue
            for queue in range(thread, thread + min(a.threads, _NEIGHBOURS)):
                _drain(a, task, queue % a.threads, scratch)
            finished, waited = task, 0

    return follow
