import asyncio
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from npgpt import NpgptError
from npgpt.engine import driver
from tests.engine.toy import alone, is_idle, toy_engine, toy_request

BATCH = [toy_request(1 + 9 * n, 40 - n, seed=n % 5) for n in range(16)]


@pytest.fixture(autouse=True)
def _no_second_chance(monkeypatch):
    """Switch threads as often as can be, and let a lost wake-up show."""
    monkeypatch.setattr(driver, "_POLL_SECONDS", 60)
    interval, start = sys.getswitchinterval(), time.monotonic()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)
    assert time.monotonic() - start < 60


async def arun(engine, request):
    return await engine.astream(request).finish()


def endless_steps(backend):
    """Each step now lasts until nobody wants it. Returns an event that says one has begun."""
    begun = threading.Event()

    def spin(pause):
        begun.set()
        while True:
            pause()
            time.sleep(0.001)

    backend.before_step = spin
    return begun


def test_threads_and_event_loops_share_steps():
    engine, backend = toy_engine(pages=24)
    backend.before_step = lambda _: time.sleep(0.0002)

    def caller(n):
        if n % 3 == 0:
            return engine.run([BATCH[n]])[0]
        if n % 3 == 1:
            return asyncio.run(arun(engine, BATCH[n]))
        next(engine.stream(BATCH[0]))
        with engine.stream(BATCH[n]) as stream:
            assert [chunk.tokens[0] for chunk in stream] == stream.result().tokens
            return stream.result()

    with ThreadPoolExecutor(16) as pool:
        assert list(pool.map(caller, range(16))) == [alone(request) for request in BATCH]
    assert max(map(len, backend.steps)) > 3
    assert is_idle(engine)


def test_async_streams_step_off_the_loop_and_leave_no_thread():
    engine, backend = toy_engine()
    steppers = set()
    backend.before_step = lambda _: steppers.add(threading.current_thread())

    async def read(request):
        return [token async for chunk in engine.astream(request) for token in chunk.tokens]

    async def main():
        return await asyncio.gather(*map(read, BATCH))

    assert asyncio.run(main()) == [alone(request).tokens for request in BATCH]
    assert threading.current_thread() not in steppers
    for thread in steppers:
        thread.join(30)
        assert not thread.is_alive()


def test_cancelling_a_task_cuts_its_step_short():
    engine, backend = toy_engine()
    begun = endless_steps(backend)

    async def main():
        task = asyncio.create_task(arun(engine, BATCH[5]))
        await asyncio.to_thread(begun.wait)
        backend.before_step = lambda _: None
        task.cancel()
        return await arun(engine, BATCH[1])

    assert asyncio.run(main()) == alone(BATCH[1])
    assert engine.run([BATCH[2]]) and engine.stats().pages_used == 0


@pytest.mark.parametrize("error", [ZeroDivisionError, type("Panic", (BaseException,), {})])
def test_a_fault_in_a_step_reaches_the_task_and_later_tasks_run(error):
    def fail(_):
        backend.before_step = lambda _: None
        raise error

    engine, backend = toy_engine()
    backend.before_step = fail
    with pytest.raises(error):
        asyncio.run(arun(engine, BATCH[0]))
    assert asyncio.run(asyncio.wait_for(arun(engine, BATCH[1]), 30)) == alone(BATCH[1])


def test_closing_ends_the_requests_of_other_threads():
    engine, backend = toy_engine()
    begun = endless_steps(backend)
    with ThreadPoolExecutor(2) as pool:
        calls = [pool.submit(engine.run, BATCH), pool.submit(asyncio.run, arun(engine, BATCH[0]))]
        begun.wait()
        engine.close()
        assert backend.closed
        for call in calls:
            with pytest.raises(NpgptError, match="closed"):
                call.result()


def test_closing_from_inside_a_step_waits_for_its_end():
    """As a signal handler or a finaliser may."""
    engine, backend = toy_engine()
    closed_early = []
    backend.before_step = lambda _: (engine.close(), closed_early.append(backend.closed))
    with pytest.raises(NpgptError, match="closed"):
        engine.run(BATCH)
    assert closed_early == [False] and backend.closed


def test_a_dropped_engine_closes_its_backend():
    engine, backend = toy_engine()
    stream = engine.stream(BATCH[0])
    del engine
    assert len(list(stream)) == 40
    del stream
    assert backend.closed
