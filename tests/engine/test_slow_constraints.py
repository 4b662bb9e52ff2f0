"""A slow constraint sits out steps. The clock is a counter, so nothing here is timed."""

from types import SimpleNamespace

import pytest

from npgpt.engine import scheduler
from npgpt.engine.constraint_budget import ConstraintBudget
from npgpt.engine.drafts.lookup import LookupDrafter
from npgpt.engine.drafts.speculator import Speculator
from tests.engine.toy import alone, is_idle, toy_engine, toy_request

STEP_SECONDS = 0.01


@pytest.mark.parametrize(("choices", "pages"), [(1, 256), (16, 256), (16, 24)])
@pytest.mark.parametrize("own_seconds", [None, 0.001], ids=["free", "ordinary schema"])
def test_another_request_keeps_half_its_rate(monkeypatch, choices, pages, own_seconds):
    now = [0.0]

    def spend(seconds):
        now[0] += seconds

    def constraint(seconds):
        methods = {"accept": lambda _: spend(seconds / 50), "finish": lambda: None, "forced_tokens": lambda: [1] * 9}
        return lambda: SimpleNamespace(done=False, mask=lambda _: spend(seconds), **methods)

    monkeypatch.setattr(scheduler, "time", SimpleNamespace(perf_counter=lambda: now[0]))
    monkeypatch.setattr(scheduler, "ConstraintBudget", lambda: ConstraintBudget(lambda: now[0]))
    engine, backend = toy_engine(pages, speculator=Speculator([LookupDrafter()], clock=lambda: now[0]))
    backend.before_step = lambda pause: spend(STEP_SECONDS)
    slow = toy_request(5, max_tokens=40, seed=1, constraint=constraint(0.05))
    other = toy_request(5, max_tokens=100, constraint=own_seconds and constraint(own_seconds))
    first, *streams = [engine.stream(request) for request in [other] + [slow] * choices]
    list(first)
    assert now[0] < 2 * 100 * STEP_SECONDS
    assert any(state.generated for state in engine._driver.scheduler.queue.requests)
    for stream in streams:
        list(stream)
    assert [stream.result().tokens for stream in streams] == [alone(slow).tokens] * choices
    assert is_idle(engine)
