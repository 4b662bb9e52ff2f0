from types import SimpleNamespace

from npgpt.backends import mapped
from npgpt.backends.step import Span


def test_one_check_lies_between_two_steps_of_a_prompt_unless_time_passes(monkeypatch):
    events, clock = [], SimpleNamespace(monotonic=lambda: 5.0)
    monkeypatch.setattr(mapped, "time", clock)
    weights = mapped.MappedWeights("int4", files=[SimpleNamespace(check=lambda: events.append("check"))])
    step = mapped.checking_mapped_files(lambda *_: events.append("step"))
    for slot in 0, 2:
        step(SimpleNamespace(weights=weights), [Span([1, 2], slot, slot, [], 0)])
    assert events == ["check", "step", "check", "step", "check"]
    clock.monotonic = lambda: 5.01
    step(SimpleNamespace(weights=weights), [Span([1, 2], 4, 4, [], 0)])
    assert events[5:] == ["check", "step", "check"]
