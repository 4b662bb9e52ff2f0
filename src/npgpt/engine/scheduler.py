"""Continuous batching: each step gives every decoding request a token, and prompts share the rows that are left."""

from npgpt.backends.step import MAX_OUTPUTS, MAX_ROWS, PAGE, Backend, Span
from npgpt.engine.job import Job
from npgpt.engine.pages import PagePool, pages_for
from npgpt.engine.results import Stats
from npgpt.engine.run import Run
from npgpt.engine.sampling import Scratch
from npgpt.errors import NpgptError

PREFILL_BESIDE_DECODING = 64  # rows a step, so that a long prompt slows other streams and doesn't stall them


class _Unwanted(Exception):
    """Nobody waits for the step any more."""


class Scheduler:
    """Any thread may `add` and call `stats`. The rest is for the one that holds the step lock.

    Jobs start in order of arrival. When pages run out, the youngest gives its own up and waits to be computed again,
    which gives the same bits. The oldest always fits, so it always ends.
    """

    def __init__(self, backend: Backend, vocab: int, pages: int, page_size: int) -> None:
        self._backend, self._page_size = backend, page_size
        self._pool = PagePool(pages, page_size, backend.release)
        self._scratch = Scratch(vocab)
        self._jobs: dict[Job, None] = {}  # oldest first
        self._runs: dict[Job, Run] = {}
        self._torn = False  # an exception, such as Ctrl-C, may have left the runs or the pool half changed
        self._prompt_tokens = self._cached_tokens = self._generated_tokens = self._steps = 0

    def add(self, job: Job) -> None:
        self._jobs[job] = None

    def stats(self) -> Stats:
        pool, running = self._pool, len(self._runs)
        totals = self._prompt_tokens, self._cached_tokens, self._generated_tokens, self._steps
        return Stats(running, max(0, len(self._jobs) - running), pool.size, pool.used, pool.cached, *totals)

    def step(self) -> None:
        self._begin_changes()
        batch = self._schedule()
        self._torn = False
        if not batch:
            return

        def pause() -> None:
            if all(run.job.done for run in batch):
                raise _Unwanted

        trace = any(run.job.request.reader and run.job.request.reader.trace for run in batch)
        try:
            output = self._backend.step(list(batch.values()), trace=trace, pause=pause)
        except _Unwanted:
            return
        except NpgptError as error:
            self._torn = True  # a backend that failed may have lost its cache
            for run in batch:
                run.job.fail(error)
            return

        self._begin_changes()
        row = 0
        for run, span in batch.items():
            job, known = run.job, len(run.tokens)
            try:
                run.absorb(span, output, row)
            except NpgptError as error:
                job.fail(error)
            row += span.wanted
            self._generated_tokens += len(run.tokens) - known
            if job.done:
                self._remove(job)
        self._steps += 1
        self._torn = False

    def sweep(self) -> None:
        """Remove the jobs that were ended from outside."""
        self._begin_changes()
        for job in list(self._jobs):
            if job.done:
                self._remove(job)
        self._torn = False

    def fail_all(self, message: str) -> None:
        for job in list(self._jobs):
            job.fail(NpgptError(message))

    def forget_pages(self) -> None:
        """Start again with an empty cache. Each job's run is made anew from its chunks."""
        self._runs = {}
        self._pool = PagePool(self._pool.size, self._page_size, self._backend.release)

    def _begin_changes(self) -> None:
        if self._torn:
            self._pool.discard()
            self.forget_pages()
        self._torn = True

    def _schedule(self) -> dict[Run, Span]:
        for run in list(self._runs.values()):
            if run.job.done:
                self._remove(run.job)
            elif run.needs_page:
                self._grow(run)
        batch = {run: run.span(1, 1) for run in self._runs.values() if run.pending == 1}
        rows, wanted = PREFILL_BESIDE_DECODING if batch else MAX_ROWS, MAX_OUTPUTS - len(batch)
        prompts = (run for run in list(self._runs.values()) if run not in batch)
        while rows and wanted and (prompt := next(prompts, None) or self._admit()):
            span = batch[prompt] = prompt.span(rows, wanted)
            rows -= len(span.inputs)
            wanted -= span.wanted
        return batch

    def _grow(self, run: Run) -> None:
        while run.job in self._runs:
            if self._pool.can_give(1):
                run.pages.append(self._pool.take())
                return
            self._pool.give_back(self._runs.popitem()[1].pages)

    def _admit(self) -> Run | None:
        """Start the oldest job that waits, if it fits."""
        if len(self._runs) in (len(self._jobs), MAX_OUTPUTS):
            return None
        for job in list(self._jobs):
            job.end_if_only_read()
            if job.done and job not in self._runs:
                self._remove(job)
            elif job not in self._runs:
                return self._start(job)
        return None

    def _start(self, job: Job) -> Run | None:
        """Give it pages for all its tokens, cached ones first, if that leaves a page for each running job to grow."""
        pool, shared = self._pool, list[int]()
        reusable = job.first_wanted // PAGE if job.request.reuse else 0
        while len(shared) < reusable and (page := pool.find(job.page_key(len(shared)))) is not None:
            shared.append(page)
        missing = pages_for(job.prefix_rows + job.length) - len(shared)
        if not pool.can_give(missing + len(self._runs), shared):
            return None
        pages = [pool.hold(page) for page in shared] + [pool.take() for _ in range(missing)]
        try:
            run = self._runs[job] = Run(job, pool, pages, len(shared) * PAGE, self._scratch)
        except NpgptError as error:
            pool.give_back(pages)
            job.fail(error)
            return None
        if job.cached_tokens is None:
            job.cached_tokens = run.filled
            self._cached_tokens += run.filled
            self._prompt_tokens += len(job.request.prompt)
        return run

    def _remove(self, job: Job) -> None:
        del self._jobs[job]
        if run := self._runs.pop(job, None):
            self._pool.give_back(run.pages)
