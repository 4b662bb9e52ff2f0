"""Nobody waits behind another's prompt or choices, and a wait can be watched and bounded."""

import time
from dataclasses import replace

import pytest

import npgpt
from npgpt.backends.step import MAX_ROWS, MAX_SEQUENCES
from npgpt.engine import queue
from npgpt.engine.policy import PREFILL_BESIDE_DECODING, Shares
from tests.engine.toy import alone, is_idle, toy_engine, toy_request
from tests.support.tiny import TINY


def steps_until(engine, backend, request):
    before = len(backend.steps)
    assert engine.run([request]) == [alone(request)]
    return backend.steps[before:]


def test_a_short_prompt_overtakes_a_long_one_which_still_advances():
    engine, backend = toy_engine()
    long = engine.stream(toy_request(1000, 1))
    for seed in range(1, 4):
        read = long.progress[0]
        (step,) = steps_until(engine, backend, toy_request(20, 1, seed))
        assert sum(tokens for _, _, tokens in step) == PREFILL_BESIDE_DECODING
        assert long.progress == (read + PREFILL_BESIDE_DECODING - 20, 1000)
    list(long)
    assert long.result() == alone(toy_request(1000, 1))


def test_a_flood_of_short_prompts_leaves_the_oldest_its_share():
    engine, backend = toy_engine()
    long = engine.stream(toy_request(1000, 1))
    flood = [engine.stream(toy_request(100, 1, seed)) for seed in range(1, 60)]
    list(long)
    assert len(backend.steps) <= 1000 / (MAX_ROWS / 4) + 2 and not flood[-1].ready()


def test_clients_share_rows_equally_however_many_prompts_each_sends():
    engine, backend = toy_engine()
    many = [engine.stream(toy_request(300, 1, seed, client="a")) for seed in range(1, 9)]
    assert len(steps_until(engine, backend, toy_request(1000, 1, client="b"))) <= 10
    assert sum(stream.progress[0] for stream in many) <= 1000 + MAX_ROWS // 2


@pytest.mark.parametrize("who", [{"call": "one"}, {"client": "one"}])
def test_a_full_batch_gives_way_to_another(who):
    engine, backend = toy_engine(pages=400)
    batch = [toy_request(2, 30, seed, **who) for seed in range(2 * MAX_SEQUENCES)]
    streams = [engine.stream(request) for request in batch]
    next(streams[0])
    assert len(steps_until(engine, backend, toy_request(5, 3))) == 3
    for stream, request in zip(streams[::9], batch[::9], strict=True):
        list(stream)
        assert stream.result() == alone(request)


def test_a_client_that_fills_the_memory_gives_way_to_another():
    engine, backend = toy_engine(pages=16)
    streams = [engine.stream(toy_request(70, 20, seed, client="a")) for seed in range(1, 9)]
    next(streams[0])
    assert len(steps_until(engine, backend, toy_request(120, 2, client="b"))) <= 4


def test_admission_takes_linear_time_in_the_requests_that_do_not_fit(monkeypatch):
    engine, _ = toy_engine(pages=8)
    running, looks, of = engine.stream(toy_request(100, 20)), [], Shares.of
    next(running)
    call = object()
    waiting = [engine.stream(toy_request(200, 1, seed=1, call=call)) for _ in range(200)]
    monkeypatch.setattr(Shares, "of", lambda shares, state: looks.append(state) or of(shares, state))
    next(running)
    assert len(waiting) <= len(looks) < 10 * len(waiting)


def test_small_requests_pass_one_that_does_not_fit_but_not_for_good(monkeypatch):
    monkeypatch.setattr(queue, "PATIENCE", 10)
    engine, backend = toy_engine(pages=12)
    running = engine.stream(toy_request(100, 28))
    next(running)
    large = engine.stream(toy_request(330, 1, seed=1))
    assert len(steps_until(engine, backend, toy_request(5, 11, seed=2))) == 11 and not large.ready()
    steps_until(engine, backend, toy_request(5, 1, seed=3))
    assert large.progress[0] > 0


@pytest.mark.parametrize("preempted", [False, True])
def test_a_timeout_ends_a_request_with_what_it_has(monkeypatch, preempted):
    with npgpt.load(TINY / "gpt2", backend="numpy") as model:
        options = {"seed": 1, "ignore_eos": True, "logprobs": 0}
        expected = model.generate("Hi", max_tokens=6, **options)
        stream = model.stream("Hi", max_tokens=50, timeout=60, stop=expected.text + "never", **options)
        chunks = [next(stream) for _ in range(6)]
        if preempted:
            model.runtime.engine._driver.scheduler._dirty = True
        later = time.monotonic() + 61
        monkeypatch.setattr(time, "monotonic", lambda: later)
        chunks += stream
    assert [chunk.text for chunk in chunks] == [""] * 6 + [expected.text]  # it had been held back
    assert stream.result() == replace(expected, finish_reason="timeout")


def test_a_timeout_ends_a_request_that_waits_or_reads_its_prompt():
    engine, backend = toy_engine()
    (out,) = engine.run([toy_request(900, deadline=0)])
    assert (out.finish_reason, out.tokens, backend.steps) == ("timeout", [], []) and is_idle(engine)
