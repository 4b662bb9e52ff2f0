"""Runs a plan's rows on a team of threads.

The leader posts each row as a task: a serial number and counts of threads and of chunks, in one word. Each of those
threads has its own queue of the chunks, so that it streams through memory. Then it steals what is left in its
neighbours' queues and, if the task goes on, in all the others. A chunk is claimed by moving its queue's cursor, which
carries the serial number too: a thread that wakes late can claim nothing stale, and the leader alone can finish a task.

Finished chunks are counted by groups of queues, and then whole groups by one counter, which the leader watches.
A thread that waits prefetches the next matmul's weights, so that the memory is not idle between matmuls. One that has
long been idle sleeps on a lock; each thread that takes part in a task wakes a few others.
"""

import platform
from typing import Any

from llvmlite import ir
from numba import types

from npgpt.kernels import calls
from npgpt.kernels.dsl.jit import INT, Pointer, call, i32, i64, inline, kernel, primitive
from npgpt.kernels.dsl.memory import address_of, prefetch_bytes, present, to_bytes, to_longs
from npgpt.kernels.dsl.vector import Builder, Value

_THREAD, _SERIAL = 1 << 22, 1 << 31  # in a task, chunks count below the first, and threads below the second
_PATIENCE = 200  # some microseconds of waiting, after which a thread looks beyond its neighbours
_SPINS = 1000  # about 20 microseconds, after which it lets others have its CPU
_YIELDS = 4000  # times that an idle follower does so before it goes to sleep
_PREFETCHED_AT_ONCE, _MOST_PREFETCHED = 256, 128 << 10  # bytes of each stream; they should stay in the L2 cache
_CHILDREN = 4  # that a thread wakes
_TIME_UTC = 1

_read = primitive(INT)(lambda b, at: b.load_atomic(at, "seq_cst", 8))
_publish = primitive(types.void)(lambda b, at, value: b.store_atomic(value, at, "release", 8))
_fetch_add = primitive(INT)(lambda b, at, value: b.atomic_rmw("add", at, value, "seq_cst"))
_compare_and_swap = primitive(types.boolean)(
    lambda b, at, old, new: b.extract_value(b.cmpxchg(at, old, new, "seq_cst", "seq_cst"), 1)
)


@primitive(types.void)
def _call(b: Builder, address: Value, *values: Value) -> None:
    b.call(b.inttoptr(address, ir.FunctionType(i64, [value.type for value in values]).as_pointer()), values)


@primitive(types.void)
def _pause(b: Builder) -> None:
    machine = platform.machine().lower()
    if machine in ("x86_64", "amd64"):
        call(b, "llvm.x86.sse2.pause", ir.VoidType())
    elif machine in ("aarch64", "arm64"):
        call(b, "llvm.aarch64.isb", ir.VoidType(), i32(15))


@inline
def _nanoseconds(a: Any) -> int:
    _call(a.timespec_get, a.state + calls.CLOCK, _TIME_UTC)
    return a.state[calls.CLOCK] * 10**9 + a.state[calls.CLOCK + 1] % 2**32


@inline
def _own(a: Any, thread: int) -> Pointer:
    return a.state + (thread + 1) * calls.OWN_STATE


@inline
def _wake_children(a: Any, thread: int, threads: int) -> None:
    for child in range(thread * _CHILDREN + 1, min(threads, (thread + 1) * _CHILDREN + 1)):
        own = _own(a, child)
        if _read(own + calls.ASLEEP) and _compare_and_swap(own + calls.ASLEEP, 1, 0):
            _call(a.release_lock, own[calls.LOCK])


@inline
def _sleep(a: Any, thread: int) -> None:
    """A task that is posted just now goes on without this thread, and the next one wakes it."""
    own = _own(a, thread)
    _fetch_add(own + calls.ASLEEP, 1)
    if not (_read(a.state + calls.STOPPED) and _compare_and_swap(own + calls.ASLEEP, 1, 0)):
        _call(a.acquire_lock, own[calls.LOCK], 1)


@inline
def _prefetch_next(a: Any, thread: int) -> None:
    """Prefetch more of this thread's share of the next matmul."""
    weights, share, progress = a.state[calls.UPCOMING], a.state[calls.UPCOMING + 1], _own(a, thread) + calls.PREFETCHED
    done = progress[1] if weights == progress[0] else 0
    if done < min(share, _MOST_PREFETCHED):
        start = to_bytes(weights) + (thread * share + done)
        prefetch_bytes(start, _PREFETCHED_AT_ONCE)
        prefetch_bytes(start + a.state[calls.UPCOMING + 2], _PREFETCHED_AT_ONCE)
        progress[0], progress[1] = weights, done + _PREFETCHED_AT_ONCE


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
def _threads(task: int) -> int:
    return task % _SERIAL // _THREAD


@inline
def _first_chunk(task: int, queue: int) -> int:
    threads = _threads(task)
    return (task % _THREAD * min(queue, threads) + threads - 1) // threads


@inline
def _count_done(a: Any, task: int, queue: int, chunks: int) -> None:
    if _threads(task) > calls.QUEUES_IN_GROUP:
        first = queue // calls.QUEUES_IN_GROUP * calls.QUEUES_IN_GROUP
        counter = _own(a, first) + calls.GROUP_DONE
        whole = _first_chunk(task, first + calls.QUEUES_IN_GROUP) - _first_chunk(task, first)
        if _fetch_add(counter, chunks) + chunks < whole:
            return
        counter[0], chunks = 0, whole
    _fetch_add(a.state + calls.DONE, chunks)


@inline
def _drain(a: Any, task: int, queue: int, scratch: Pointer) -> None:
    """Claim and do the chunks that are left in one thread's queue."""
    serial, cursor, done = task // _SERIAL * _SERIAL, _own(a, queue) + calls.CURSOR, 0
    start, stop = _first_chunk(task, queue), _first_chunk(task, queue + 1)
    while True:
        seen = _read(cursor)
        chunk = max(seen - serial, start)
        if chunk >= stop:
            break
        if _compare_and_swap(cursor, seen, serial + chunk + 1):
            _run_chunk(to_longs(a.state[calls.TASK_ROW]), chunk, scratch)
            done += 1
    if done:
        _count_done(a, task, queue, done)


@inline
def _take_part(a: Any, task: int, thread: int, until: tuple[Pointer, int, bool], scratch: Pointer) -> None:
    """Work, wait and sleep until a word has a value or, if the last of `until` is false, no longer has it."""
    (word, value, equal), threads = until, _threads(task)
    queues, visited, waited = threads if thread < threads else 0, 0, 0
    _wake_children(a, thread, threads)
    while (_read(word) == value) != equal:
        if visited < queues and (visited < calls.NEIGHBOURS or waited >= _PATIENCE):
            _drain(a, task, (thread + visited) % threads, scratch)
            visited += 1
            continue
        _prefetch_next(a, thread)
        waited += 1
        if waited < _SPINS:
            _pause()
        elif waited < _SPINS + _YIELDS or _read(a.state + calls.LEADING):
            _call(a.yield_cpu)
        else:
            _sleep(a, thread)
            waited = 0


@kernel(calls.TeamState)
def lead_kernel(a: Any, first: int, last: int, plan: int, scratch: Pointer) -> None:
    _publish(a.state + calls.LEADING, 1)
    start, index = _nanoseconds(a), first
    while index < last and (index == first or abs(_nanoseconds(a) - start) < a.slice_nanoseconds):
        row, index = to_longs(plan) + index * calls.ROW_FIELDS, index + 1
        items, block = to_longs(row[calls.ROW_COUNT])[0], row[calls.ROW_BLOCK]
        chunks = (items + block - 1) // block * row[calls.ROW_PARTS]
        threads = min(a.threads, chunks, items * row[calls.ROW_NANOSECONDS] // calls.THREAD_NANOSECONDS)
        if threads <= 1:
            for chunk in range(chunks):
                _run_chunk(row, chunk, scratch)
            continue
        task = (a.state[calls.TASK] // _SERIAL + 1) * _SERIAL + threads * _THREAD + chunks
        goal = a.state[calls.DONE] + chunks
        a.state[calls.TASK_ROW] = address_of(row)
        weights, span, half = row[calls.ROW_UPCOMING], row[calls.ROW_UPCOMING + 1], row[calls.ROW_UPCOMING + 2]
        upcoming = a.state + calls.UPCOMING
        upcoming[0], upcoming[1], upcoming[2] = weights, span // a.threads, half
        _publish(a.state + calls.TASK, task)
        _take_part(a, task, 0, (a.state + calls.DONE, goal, True), scratch)
    a.state[calls.REACHED] = index
    _publish(a.state + calls.LEADING, 0)
    if a.state[calls.STOPPED]:
        _fetch_add(a.state + calls.TASK, _SERIAL)
        _wake_children(a, 0, a.threads)


@kernel(calls.TeamState)
def follow_kernel(a: Any, thread: int, last: int, part: int, scratch: Pointer) -> None:
    task = _read(a.state + calls.TASK)
    while not _read(a.state + calls.STOPPED):
        _take_part(a, task, thread, (a.state + calls.TASK, task, False), scratch)
        task = _read(a.state + calls.TASK)
    _wake_children(a, thread, a.threads)
