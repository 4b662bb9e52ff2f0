"""The threads that run plans. The caller leads; workers spin for a few milliseconds after a task, then sleep."""

import ctypes
import os
import sys
import threading
import weakref

import numpy as np

from npgpt.backends.native.plan import Call, Plan, pack
from npgpt.kernels import calls, library
from npgpt.kernels.registry import FOLLOW, LEAD
from npgpt.kernels.sets import KernelSet, chosen_set
from npgpt.system.arrays import aligned_zeros

KERNEL = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 5)  # ctypes lets go of the GIL for the call


def _yield_function() -> int:
    """The address of the system's function that lets another thread have this CPU."""
    function = ctypes.CDLL("kernel32").SwitchToThread if sys.platform == "win32" else ctypes.CDLL(None).sched_yield
    return ctypes.cast(function, ctypes.c_void_p).value or 0


class _Workers:
    """One process's worker threads, and the memory that they share with the leader."""

    def __init__(self, kernel_set: KernelSet, threads: int, scratch_floats: int) -> None:
        kernels = library.addresses(kernel_set, [LEAD.variant(), FOLLOW.variant()])
        self._lead, self._follow = KERNEL(kernels[LEAD.variant()]), KERNEL(kernels[FOLLOW.variant()])
        self.process = os.getpid()
        self._state = aligned_zeros((calls.CURSORS + threads * calls.LINE,), np.int64)
        self._scratch = [aligned_zeros((scratch_floats,)) for _ in range(threads)]
        self._packed = np.frombuffer(pack(calls.TeamState(self._state, threads, _yield_function())), np.int64)
        self._arguments, self._leader_scratch = self._packed.ctypes.data, self._scratch[0].ctypes.data
        self._wake_locks = [threading.Lock() for _ in range(threads - 1)]  # a worker sleeps while its lock is held
        self._threads = []
        for number, lock in enumerate(self._wake_locks, 1):
            lock.acquire()
            thread = threading.Thread(target=self._work, args=(number,), name="npgpt", daemon=True)
            try:
                thread.start()
            except RuntimeError:  # the system allows no more threads; the leader does their share
                break
            self._threads.append(thread)

    def run(self, plan: Plan, first: int, last: int) -> None:
        self._wake()
        self._lead(self._arguments, first, last, plan.address, self._leader_scratch)

    def stop(self) -> None:
        if self.process == os.getpid():
            self._state[calls.STOPPED] = 1
            self._wake()
            for thread in self._threads:
                if thread is not threading.current_thread():
                    thread.join()

    def _work(self, number: int) -> None:
        while self._wake_locks[number - 1].acquire() and not self._state[calls.STOPPED]:
            self._follow(self._arguments, number, 0, 0, self._scratch[number].ctypes.data)

    def _wake(self) -> None:
        """Wake the workers. One that is still spinning takes this as a reason to spin once more."""
        for lock in self._wake_locks:
            if lock.locked():
                lock.release()


class Team:
    """Runs kernels for one caller at a time. Its threads start on first use in each process, and end with it."""

    def __init__(self, threads: int, scratch_floats: int = 0) -> None:
        self.kernel_set = chosen_set()
        self.threads = threads
        self._scratch_floats = scratch_floats
        self._workers: _Workers | None = None

    def reserve_scratch(self, floats: int) -> None:
        """Give each thread at least this much scratch memory."""
        if floats > self._scratch_floats:
            self._scratch_floats = floats
            self.close()

    def run(self, plan: Plan, first: int, last: int) -> None:
        """Run calls `first` to `last` of a plan."""
        workers = self._workers
        if workers is None or workers.process != os.getpid():
            workers = _Workers(self.kernel_set, self.threads, self._scratch_floats)
            self._stop = weakref.finalize(self, workers.stop)
            self._workers = workers
        workers.run(plan, first, last)

    def call(self, call: Call) -> None:
        """Run one kernel on arrays."""
        self.run(Plan([call], self.kernel_set), 0, 1)

    def close(self) -> None:
        if self._workers:
            self._workers = None
            self._stop()
