"""The step lock. There is no scheduler thread: a caller that waits takes the lock, and advances every request."""

import os
import threading
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from queue import Empty, SimpleQueue

from npgpt.engine.scheduler import Scheduler
from npgpt.engine.state import RequestState
from npgpt.errors import NpgptError, Unavailable

CLOSED = "the model is closed; load it again"

_POLL_SECONDS = 0.2  # a sleeper looks again, in case Ctrl-C ended the thread that should have woken it
_WATCHED_BYTES = 64 << 20  # of idle pages. Fewer are not worth a thread
_WATCH_SECONDS = 2


class Driver:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler: Scheduler | None = scheduler  # None once closed, which frees the weights
        self._closing = False
        self._make_locks()
        _drivers.add(self)

    def _make_locks(self) -> None:
        # An RLock, because only its owner can release it: `finally` needn't know whether `acquire` got to run.
        self._lock = threading.RLock()
        self._stepper: int | None = None  # the thread that is inside the scheduler
        self._sleepers: dict[SimpleQueue[None], Callable[[], bool]] = {}
        self._watcher: threading.Event | None = None  # ends the thread that watches the memory
        self._stale = False  # a request was ended from outside, and may still hold pages
        self._wanted: list[int] = []  # bytes that other things are about to take

    @property
    def scheduler(self) -> Scheduler:
        if self._closing or not (scheduler := self._scheduler):
            raise Unavailable(CLOSED)
        return scheduler

    def submit(self, state: RequestState) -> None:
        scheduler = self.scheduler
        if not state.done:
            scheduler.queue.add(state)
        if self._closing:
            state.fail(Unavailable(CLOSED))

    def wait(self, ready: Callable[[], bool]) -> None:
        """Step, or sleep while another thread does, until `ready`. Any thread may call `ready`."""
        while not ready():
            if self._stepper == threading.get_ident():
                raise NpgptError("a model can't be used during its own step, by a logits_processor or a signal handler")
            wake_up: SimpleQueue[None] = SimpleQueue()
            try:
                self._sleepers[wake_up] = ready
                if not self._take_turn(ready) and not ready():
                    with suppress(Empty):
                        wake_up.get(timeout=_POLL_SECONDS)
            finally:
                self._sleepers.pop(wake_up, None)
        self._sweep()

    def cancel(self, states: Iterable[RequestState]) -> None:
        """End requests. This never blocks, and is safe in a finaliser."""
        for state in states:
            if not state.done:
                state.cancelled = self._stale = True
        self._sweep()

    def close(self) -> None:
        self._closing = self._stale = True
        if scheduler := self._scheduler:
            scheduler.queue.fail_all(CLOSED)  # which also cuts short a step that is under way
            with self._lock:
                self._sweep()

    def make_room(self, size: int) -> None:
        """Free idle pages if the machine is short of memory, or would be with `size` bytes more."""
        self._wanted.append(size)
        self.wait(lambda: not (self._wanted and self._scheduler))

    def _sweep(self) -> None:
        """Free what ended requests hold. If another thread has the lock, it does this when it lets go."""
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
                for wake_up in list(self._sleepers):
                    wake_up.put(None)
        return acquired

    def _step_until(self, ready: Callable[[], bool]) -> None:
        while scheduler := self._scheduler:
            if self._closing:
                self._scheduler = None
                if watcher := self._watcher:
                    watcher.set()
                scheduler.queue.fail_all(CLOSED)
                scheduler.close()
                break
            if self._stale or self._wanted:
                self._stale = False
                scheduler.sweep(wanted := self._wanted.copy())
                del self._wanted[: len(wanted)]
            if ready():
                if scheduler.queue.cache.pool.idle_bytes > _WATCHED_BYTES and not self._watcher:
                    self._watch_memory()
                return
            scheduler.step()
            for wake_up, served in self._sleepers.copy().items():
                if served is not ready and served():
                    wake_up.put(None)
        self._stale = False

    def _watch_memory(self) -> None:
        """Start a thread, so that a model that nobody calls still frees its idle pages when memory is short."""

        def look() -> bool:
            if not (scheduler := self._scheduler) or scheduler.queue.cache.pool.idle_bytes <= _WATCHED_BYTES:
                return False
            if scheduler.queue.cache.is_short():
                self.make_room(0)
            return True

        def watch() -> None:
            while not closed.wait(_WATCH_SECONDS) and look():
                pass
            self._watcher = None

        closed = self._watcher = threading.Event()
        with suppress(RuntimeError):  # the interpreter is exiting
            threading.Thread(target=watch, name="npgpt-memory", daemon=True).start()

    def restart_in_child(self) -> None:
        """Drop the parent's locks, requests and cache pages after a fork."""
        self._make_locks()
        if self._scheduler:
            self._scheduler.restart_in_child()
            self._stale = True


_drivers: weakref.WeakSet[Driver] = weakref.WeakSet()


def free_idle_pages(size: int) -> None:
    """Free as many of all models' idle pages as it takes for the machine to have so many bytes to spare."""
    for driver in list(_drivers):
        driver.make_room(size)


def _after_fork() -> None:
    for driver in _drivers:
        driver.restart_in_child()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
