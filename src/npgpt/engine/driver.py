"""The step lock. There is no scheduler thread: a caller that waits takes the lock, and advances every job."""

import os
import threading
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from queue import Empty, SimpleQueue

from npgpt.backends.step import Backend
from npgpt.engine.job import Job
from npgpt.engine.results import Stats
from npgpt.engine.scheduler import Scheduler
from npgpt.errors import NpgptError

CLOSED = "the model is closed; load it again"

_NAP = 0.2  # seconds: a sleeper looks again, in case Ctrl-C ended the thread that should have woken it


class Driver:
    def __init__(self, backend: Backend, scheduler: Scheduler) -> None:
        self._parts: tuple[Backend, Scheduler] | None = backend, scheduler
        self._closing = False
        self._make_locks()
        _drivers.add(self)

    def _make_locks(self) -> None:
        # An RLock, because only its owner can release it: `finally` needn't know whether `acquire` got to run.
        self._lock = threading.RLock()
        self._stepper: int | None = None  # the thread that is inside the scheduler
        self._sleepers: dict[SimpleQueue[None], Callable[[], bool]] = {}
        self._stale = False  # a job was ended from outside, and may still hold pages

    def stats(self) -> Stats:
        return self._scheduler().stats()

    def submit(self, job: Job) -> None:
        scheduler = self._scheduler()
        if not job.done:
            scheduler.add(job)
        if self._closing:
            job.fail(NpgptError(CLOSED))

    def wait(self, ready: Callable[[], bool]) -> None:
        """Step, or sleep while another thread does, until `ready`. Any thread may call `ready`."""
        while not ready():
            if self._stepper == threading.get_ident():
                raise NpgptError("a model can't be used from a signal handler that interrupted it")
            bell: SimpleQueue[None] = SimpleQueue()
            try:
                self._sleepers[bell] = ready
                if not self._take_turn(ready) and not ready():
                    with suppress(Empty):
                        bell.get(timeout=_NAP)
            finally:
                self._sleepers.pop(bell, None)
        self._sweep()

    def cancel(self, jobs: Iterable[Job]) -> None:
        """Never blocks, and is safe in a finaliser."""
        for job in jobs:
            if not job.done:
                job.cancelled = self._stale = True
        self._sweep()

    def close(self) -> None:
        self._closing = self._stale = True
        if parts := self._parts:
            parts[1].fail_all(CLOSED)  # which also cuts short a step that is under way
            with self._lock:
                self._sweep()

    def _scheduler(self) -> Scheduler:
        if self._closing or not (parts := self._parts):
            raise NpgptError(CLOSED)
        return parts[1]

    def _sweep(self) -> None:
        """If another thread has the lock, it does this when it lets go."""
        while self._stale and self._take_turn(lambda: True):
            pass

    def _take_turn(self, ready: Callable[[], bool]) -> bool:
        """Step until `ready`, if the lock is free."""
        thread, lock, acquired = threading.get_ident(), self._lock, False
        if self._stepper == thread:  # a finaliser or a signal handler, in the middle of a step
            return False
        try:
            if acquired := lock.acquire(blocking=False):
                self._stepper = thread
                self._step_until(ready)
        finally:
            if self._stepper == thread:
                self._stepper = None
            try:  # noqa: SIM105 (any Python call before the release would be a place for Ctrl-C to land)
                lock.release()
            except RuntimeError:
                pass
            if acquired:
                for bell in list(self._sleepers):
                    bell.put(None)
        return acquired

    def _step_until(self, ready: Callable[[], bool]) -> None:
        while parts := self._parts:
            backend, scheduler = parts
            if self._closing:
                self._parts = None
                scheduler.fail_all(CLOSED)
                backend.close()
                break
            if self._stale:
                self._stale = False
                scheduler.sweep()
            if ready():
                return
            scheduler.step()
            for bell, served in self._sleepers.copy().items():
                if served is not ready and served():
                    bell.put(None)
        self._stale = False

    def _after_fork(self) -> None:
        self._make_locks()
        if self._parts:
            self._parts[1].fail_all("this request belongs to the process that forked this one; make it again")
            self._parts[1].forget_pages()
            self._stale = True


_drivers: weakref.WeakSet[Driver] = weakref.WeakSet()


def _after_fork() -> None:
    for driver in _drivers:
        driver._after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
