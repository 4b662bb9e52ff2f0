"""The threads that run plans. The caller leads; followers spin for a few milliseconds after a task, then sleep."""

import ctypes
import os
import sys
import threading
import weakref

import numpy as np

from npgpt.backends.native.plan import pack
from npgpt.kernels import calls, library
from npgpt.kernels.sets import KernelSet
from npgpt.system.arrays import aligned_zeros

_KERNEL = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 5)  # ctypes lets go of the GIL for the call


def _give_way() -> int:
    function = ctypes.CDLL("kernel32").SwitchToThread if sys.platform == "win32" else ctypes.CDLL(None).sched_yield
    return ctypes.cast(function, ctypes.c_void_p).value or 0


class _Crew:
    """One process's followers, and the memory that they share."""

    def __init__(self, follow: int, threads: int, scratch: int) -> None:
        self.process = os.getpid()
        self.board = aligned_zeros((calls.CURSORS + threads * calls.LINE,), np.int64)
        self._scratch = [aligned_zeros((scratch,)) for _ in range(threads)]
        lead = calls.Lead(calls.Longs(self.board.ctypes.data), threads, _give_way())
        self._packed = np.frombuffer(pack(lead), np.int64)
        self.arguments, self.scratch = self._packed.ctypes.data, self._scratch[0].ctypes.data
        self._bells = [threading.Lock() for _ in range(threads - 1)]  # a follower sleeps on its locked bell
        self._followers = []
        for number, bell in enumerate(self._bells, 1):
            bell.acquire()
            follower = threading.Thread(target=self._follow, args=(follow, number), name="npgpt", daemon=True)
            try:
                follower.start()
            except RuntimeError:  # the system allows no more threads; the leader does their share
                break
            self._followers.append(follower)

    def _follow(self, follow: int, number: int) -> None:
        while self._bells[number - 1].acquire() and not self.board[calls.DISMISSED]:
            _KERNEL(follow)(self.arguments, number, 0, 0, self._scratch[number].ctypes.data)

    def wake(self) -> None:
        """A follower that is awake finds its bell rung when it tires, and stays for one more spell."""
        for bell in self._bells:
            if bell.locked():
                bell.release()

    def dismiss(self) -> None:
        if self.process == os.getpid():
            self.board[calls.DISMISSED] = 1
            self.wake()
            for follower in self._followers:
                if follower is not threading.current_thread():
                    follower.join()


class Team:
    """For one caller at a time. Its threads start on first use in each process, and end with it."""

    def __init__(self, kernel_set: KernelSet, threads: int, scratch: int) -> None:
        kernels = library.addresses(kernel_set, ["lead", "follow"])
        self.threads = threads
        self._lead, self._follow, self._scratch = _KERNEL(kernels["lead"]), kernels["follow"], scratch
        self._crew: _Crew | None = None

    def run(self, table: int, first: int, last: int) -> None:
        """Run rows of the plan whose table is at this address."""
        crew = self._crew
        if crew is None or crew.process != os.getpid():
            crew = _Crew(self._follow, self.threads, self._scratch)
            self._dismiss = weakref.finalize(self, crew.dismiss)
            self._crew = crew
        crew.wake()
        self._lead(crew.arguments, first, last, table, crew.scratch)

    def close(self) -> None:
        if self._crew:
            self._crew = None
            self._dismiss()
