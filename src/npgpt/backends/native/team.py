"""The threads that run plans. The caller leads; workers stay in native code, where they never need the GIL."""

import ctypes
import os
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np

from npgpt.backends.native.plan import Call, Plan, pack
from npgpt.backends.step import Pause
from npgpt.kernels import calls, library
from npgpt.kernels.registry import FOLLOW, LEAD
from npgpt.kernels.sets import KernelSet, chosen_set
from npgpt.system.arrays import aligned_zeros
from npgpt.system.topology import fast_cores

KERNEL = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 5)  # ctypes lets go of the GIL for the call
SLICE_SECONDS = 0.075  # after which Python gets a turn, for Ctrl-C. Beside a busy Python thread, each takes 5 ms

_TURN_SECONDS = 0.05  # for which a team that shares the cores may start further runs, while others wait
_GAP_SECONDS = 0.003  # between two runs, for which it keeps its turn
_LAST_TASK = 2**62  # a team that has run for some hours is replaced, before its serial numbers overflow

# Python's own locks, which need no GIL at this level
_allocate_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
_free_lock = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("PyThread_free_lock", ctypes.pythonapi))
_acquire_lock = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(
    ("PyThread_acquire_lock", ctypes.pythonapi)
)


def _system_functions() -> list[int]:
    """The addresses that a `TeamState` ends with."""
    if sys.platform == "win32":
        system = ctypes.CDLL("kernel32").SwitchToThread, ctypes.CDLL("ucrtbase")["_timespec64_get"]
    else:
        system = ctypes.CDLL(None).sched_yield, ctypes.CDLL(None).timespec_get
    functions = *system, _acquire_lock, ctypes.pythonapi.PyThread_release_lock
    return [ctypes.cast(function, ctypes.c_void_p).value or 0 for function in functions]


class _Workers:
    """One process's worker threads, and the memory that they share with the leader."""

    def __init__(self, kernel_set: KernelSet, threads: int, scratch_floats: int) -> None:
        kernels = library.addresses(kernel_set, [LEAD.name, FOLLOW.name])
        self._lead, self._follow = KERNEL(kernels[LEAD.name]), KERNEL(kernels[FOLLOW.name])
        self._process = os.getpid()
        state = aligned_zeros((1 + threads, calls.OWN_STATE), np.int64)
        self._state, self._locks = state[0].data, state[2:, calls.LOCK]
        self._locks[:] = [_allocate_lock() for _ in self._locks]
        self._scratch = [aligned_zeros((scratch_floats,)) for _ in range(threads)]
        arguments = calls.TeamState(state, threads, int(SLICE_SECONDS * 1e9), *_system_functions())
        self._packed = np.frombuffer(pack(arguments), np.int64)
        self._arguments, self._leader_scratch = self._packed.ctypes.data, self._scratch[0].ctypes.data
        self._threads = []
        for number, lock in enumerate(self._locks.tolist(), 1):
            _acquire_lock(lock, 1)  # so the worker sleeps when it does the same
            thread = threading.Thread(target=self._work, args=(number,), name="npgpt", daemon=True)
            try:
                thread.start()
            except RuntimeError:  # the system allows no more threads; the others do their share
                break
            self._threads.append(thread)

    @property
    def usable(self) -> bool:
        return self._process == os.getpid() and self._state[calls.TASK] < _LAST_TASK

    def run(self, table: int, first: int, last: int) -> int:
        """Run a plan's rows for one slice of time. Returns the row that is next."""
        self._lead(self._arguments, first, last, table, self._leader_scratch)
        return self._state[calls.REACHED]

    def stop(self) -> None:
        if self._process != os.getpid():
            return
        self._state[calls.STOPPED] = 1
        self.run(0, 0, 0)
        if threading.current_thread() not in self._threads:  # the garbage collector may call from one that starts
            for thread in self._threads:
                thread.join()
            for lock in self._locks.tolist():
                _free_lock(lock)

    def _work(self, number: int) -> None:
        cores, cpus = fast_cores()
        if number < cores:  # a call with few chunks takes the first threads
            with suppress(OSError):
                os.sched_setaffinity(0, cpus)
        self._follow(self._arguments, number, 0, 0, self._scratch[number].ctypes.data)


class Team:
    """Runs kernels for one caller at a time. Its threads start on first use in each process, and end with it."""

    def __init__(self, threads: int, scratch_floats: int = 0) -> None:
        self.kernel_set = chosen_set()
        self.threads = threads
        self.scratch_floats = scratch_floats
        self._workers: _Workers | None = None

    def reserve_scratch(self, floats: int) -> None:
        """Give each thread at least this much scratch memory."""
        if floats > self.scratch_floats:
            self.scratch_floats = floats
            self.close()

    def run(self, plan: Plan, first: int, last: int, pause: Pause = None) -> None:
        """Run calls `first` to `last` of a plan. `pause` is called between slices of time."""
        while (first := (_cores.run_slice if _cores else Team.run_slice)(self, plan, first, last)) < last:
            if pause:
                pause()

    def run_slice(self, plan: Plan, first: int, last: int) -> int:
        """Run calls on this team's own threads for one slice of time. Returns the call that is next."""
        workers = self._workers
        if workers is None or not workers.usable:
            self.close()
            workers = _Workers(self.kernel_set, self.threads, self.scratch_floats)
            self._stop = weakref.finalize(self, workers.stop)
            self._workers = workers
        return workers.run(plan.address, first, last)

    def call(self, call: Call) -> None:
        """Run one kernel on arrays."""
        self.run(Plan([call], self.kernel_set), 0, 1)

    def close(self) -> None:
        if self._workers:
            self._workers = None
            self._stop()


class _SharedCores:
    """Lets teams take turns, in the order of their asking, on one set of threads: so none spins while another works.

    A turn outlasts a short run, or a model that decodes would wait for another's slice before each step and draw.
    """

    def __init__(self) -> None:
        self._teams: dict[int, Team] = {}  # that own the threads, by their number
        self._changed = threading.Condition(threading.Lock())
        self._waiting = deque[int]()  # threads
        self._holder, self._running = 0, False
        self._turn_ends = self._kept_until = 0.0

    def run_slice(self, team: Team, plan: Plan, first: int, last: int) -> int:
        with self._turn():
            shared = self._teams.get(team.threads) or self._teams.setdefault(team.threads, Team(team.threads))
            shared.reserve_scratch(team.scratch_floats)
            return shared.run_slice(plan, first, last)

    @contextmanager
    def _turn(self) -> Iterator[None]:
        thread = threading.get_ident()
        with self._changed:
            if self._holder != thread or (self._waiting and time.monotonic() >= self._turn_ends):
                self._waiting.append(thread)
                try:
                    while self._waiting[0] != thread or self._running or time.monotonic() < self._kept_until:
                        self._changed.wait(None if self._running else _GAP_SECONDS)
                finally:
                    self._waiting.remove(thread)
                self._holder, self._turn_ends = thread, time.monotonic() + _TURN_SECONDS
            self._running = True
        try:
            yield
        finally:
            with self._changed:
                self._running, self._kept_until = False, min(self._turn_ends, time.monotonic() + _GAP_SECONDS)
                self._changed.notify_all()


_cores: _SharedCores | None = None


def share_cores() -> None:
    """Make all teams of this process take turns from now on. It is for a program that owns its process."""
    global _cores
    if _cores is None and hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=share_cores)  # another thread may have had the turn
    _cores = _SharedCores()
