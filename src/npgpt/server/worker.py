"""A thread for slow jobs, which the process doesn't wait for at its exit, as it does for an executor's."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")


class Worker:
    """Runs jobs in turn. Its thread lasts, since the processes of a local Ray end with the thread that began them."""

    def __init__(self, name: str) -> None:
        self.jobs: SimpleQueue[tuple[Future[Any], Callable[..., Any], tuple[Any, ...]]] = SimpleQueue()
        self._thread = threading.Thread(target=self._work, name=name, daemon=True)
        self._starting = threading.Lock()

    def submit(self, job: Callable[..., T], *arguments: Any) -> Future[T]:
        if self._starting.acquire(blocking=False):
            self._thread.start()
        future = Future[T]()
        future.set_running_or_notify_cancel()
        self.jobs.put((future, job, arguments))
        return future

    def _work(self) -> None:
        while True:
            _run(*self.jobs.get())


def _run(future: Future[T], job: Callable[..., T], arguments: tuple[Any, ...]) -> None:
    try:
        future.set_result(job(*arguments))
    except BaseException as error:  # a Rust panic is no Exception
        future.set_exception(error if isinstance(error, Exception) else RuntimeError(error))
