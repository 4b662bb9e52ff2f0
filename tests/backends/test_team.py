import ctypes
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import groupby
from pathlib import Path

import numpy as np
import pytest

import npgpt
from npgpt.backends.native import team
from npgpt.backends.native.plan import Call, Plan, fixed_count
from npgpt.backends.step import Span
from npgpt.kernels.calls import ReadMemory
from npgpt.kernels.registry import READ_MEMORY
from tests.support.tiny import TINY, golden


def test_python_gets_a_turn_when_a_slice_of_time_is_over(monkeypatch):
    turns = []
    for seconds in 0, 1000:
        monkeypatch.setattr(team, "SLICE_SECONDS", seconds)
        with npgpt.load(TINY / "llama") as model:
            backend = model.runtime.engine.backend
            backend.step([Span([1, 2], 0, 0, [[0]], 1)], partial(turns.append, seconds))
    assert turns == [0] * (len(backend.plan.calls) - 1)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_every_sleeping_worker_wakes_while_the_leader_holds_the_gil(monkeypatch):
    def run_times():
        return [Path(f"/proc/self/task/{each.native_id}/schedstat").read_text().split()[0] for each in workers]

    monkeypatch.setattr(team, "SLICE_SECONDS", 1000)
    words, threads, others = np.ones(2**20, np.int32), team.Team(7, 64), set(threading.enumerate())
    call = Call(READ_MEMORY.variant(), ReadMemory(words, 1024, 1, 0, 0), fixed_count(1), parts=1024)
    plan = Plan([call] * 2000, threads.kernel_set)
    threads.run(plan, 0, 1)
    workers, asleep = set(threading.enumerate()) - others, None
    while asleep != (asleep := run_times()):
        time.sleep(0.3)
    lead = threads._workers._lead
    threads._workers._lead = ctypes.cast(lead, ctypes.PYFUNCTYPE(None, *[ctypes.c_int64] * 5))
    threads.run(plan, 0, len(plan.calls))
    assert len(workers) == 6 and all(
        int(now) > int(then) + 10**5 for now, then in zip(run_times(), asleep, strict=True)
    )
    threads.close()
    assert not any(each.is_alive() for each in workers)


def test_a_team_is_replaced_before_its_serial_numbers_overflow(monkeypatch):
    expected = golden("gpt2")
    monkeypatch.setattr(team, "_LAST_TASK", 1)
    with npgpt.load(TINY / "gpt2", threads=3) as model:
        assert model.generate(expected.prompt, temperature=0, max_tokens=8).tokens == expected.greedy[:8]


def test_the_caller_finishes_a_step_when_no_thread_can_start(monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    expected = golden("gpt2")
    with npgpt.load(TINY / "gpt2", threads=4) as model:
        monkeypatch.setattr(threading.Thread, "start", refuse)
        assert model.generate(expected.prompt, temperature=0, max_tokens=8).tokens == expected.greedy[:8]


def test_workers_spin_only_briefly_before_they_sleep():
    """The bound is on CPU time: on a busy machine, the same short spin may be spread over many seconds."""

    def other_threads_cpu():
        return time.process_time() - time.thread_time()

    with npgpt.load(TINY / "gpt2", threads=3) as model:
        model.generate([1, 2], max_tokens=3)
        start = other_threads_cpu()
        for _ in range(300):
            before = other_threads_cpu()
            time.sleep(0.2)
            after = other_threads_cpu()
            assert after - start < 0.25, "an idle model's workers spin for too long"
            if after - before < 0.0001:
                return
    raise AssertionError("an idle model keeps using the CPU")


def test_a_team_ends_though_the_system_refuses_to_place_its_threads(monkeypatch):
    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(team, "fast_cores", lambda: (4, {0}))
    monkeypatch.setattr(team.os, "sched_setaffinity", refuse, raising=False)
    others = set(threading.enumerate())
    with npgpt.load(TINY / "gpt2", threads=8) as model:
        model.generate([1, 2], max_tokens=1)
        workers = set(threading.enumerate()) - others
        time.sleep(0.1)
        assert len(workers) == 7 and all(each.is_alive() for each in workers)
    assert not any(each.is_alive() for each in workers)


def test_teams_that_share_the_cores_run_one_at_a_time_on_one_set_of_threads(monkeypatch):
    names, running, order = ("llama", "gpt2"), [], []
    prompt, run_slice = list(range(3, 40)), team.Team.run_slice

    def watched(self, *arguments):
        running.append(self)
        order.append((threading.get_ident(), tuple(running)))
        try:
            return run_slice(self, *arguments)
        finally:
            running.pop()

    with npgpt.load(TINY / names[0], threads=2) as first, npgpt.load(TINY / names[1], threads=2) as second:

        def generate(model):
            return model.generate(prompt, max_tokens=20, seed=1, ignore_eos=True, logprobs=1)

        alone = [generate(first), generate(second)]
        monkeypatch.setattr(team, "_cores", team._SharedCores())
        monkeypatch.setattr(team, "SLICE_SECONDS", 0)
        monkeypatch.setattr(team, "_TURN_SECONDS", 0)
        monkeypatch.setattr(team.Team, "run_slice", watched)
        with ThreadPoolExecutor(2) as pool:
            assert list(pool.map(generate, (first, second))) == alone
    (teams,) = {teams for _, teams in order}
    assert len(teams) == 1
    assert len(list(groupby(thread for thread, _ in order))) > 20
