import asyncio
import itertools
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from npgpt import NpgptError
from npgpt.backends.step import MAX_ROWS
from npgpt.engine.cache import coordinator
from npgpt.engine.engine import Engine
from npgpt.engine.policy import PREFILL_BESIDE_DECODING
from npgpt.engine.request import PromptReader, Request, Sampling
from tests.engine.toy import DIMS, LOGITS, ToyBackend, alone, check_ctrl_c, is_idle, toy_engine, toy_request

requests = st.builds(
    toy_request,
    length=st.integers(1, 120),
    max_tokens=st.integers(0, 70),
    seed=st.integers(0, 2),
    prompt_logprobs=st.sampled_from([None, None, 1]),
)


@settings(max_examples=30, derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(requests, st.integers(0, 9), st.booleans()), min_size=2, max_size=7), st.integers(6, 12))
def test_any_schedule_under_a_tight_budget_gives_each_its_lone_answer(plan, pages):
    engine, _ = toy_engine(pages, page_bytes=16 << 20)
    kept = []
    for request, head_start, cancel in plan:
        stream = engine.stream(request)
        list(itertools.islice(stream, head_start))
        stream.close() if cancel and head_start else kept.append((stream, request))
    for stream, request in reversed(kept):
        list(stream)
        assert stream.result() == alone(request)
    assert is_idle(engine)


def test_the_youngest_gives_way_when_pages_run_out():
    engine, backend = toy_engine(pages=5)
    batch = [toy_request(10, 140, seed) for seed in range(3)]
    assert engine.run(batch) == [alone(request) for request in batch]
    assert len(backend.steps[0]) == 3
    assert any(tokens > 10 for step in backend.steps[1:] for _, _, tokens in step)  # one was computed again


@pytest.mark.parametrize("prompt", [10, 100])
@pytest.mark.parametrize(("machine_pages", "most"), [(0, 7), (12, 12)])
def test_the_cache_stops_growing_when_the_machine_runs_short(monkeypatch, prompt, machine_pages, most):
    """The budget would hold them all. With no memory to spare, they still run, one at a time."""
    batch = [toy_request(prompt, 200 - prompt, seed) for seed in range(6)]
    expected = [alone(request) for request in batch]
    engine, backend = toy_engine(page_bytes=(page := 64 << 20))
    monkeypatch.setattr(coordinator, "spare_memory", lambda: (1 + machine_pages - engine.stats().pages_used) * page)
    used = []
    backend.before_step = lambda _: used.append(engine.stats().pages_used)
    assert engine.run(batch) == expected
    assert max(used) == most
    assert is_idle(engine)


def test_more_requests_than_a_step_holds():
    engine, _ = toy_engine()
    batch = [toy_request(3, 3, seed) for seed in range(100)]
    streams = [engine.stream(request) for request in batch]
    list(streams[-1])
    assert [stream.result() for stream in streams] == engine.run(batch)


def test_a_prompt_takes_whole_steps_alone_and_small_ones_beside_a_stream():
    engine, backend = toy_engine()
    stream = engine.stream(toy_request(600, 50))
    next(stream)
    assert [step[0][2] for step in backend.steps] == [MAX_ROWS, MAX_ROWS, 600 - 2 * MAX_ROWS]
    backend.steps.clear()
    engine.run([toy_request(4 * PREFILL_BESIDE_DECODING, 1, seed=1)])
    assert [[tokens for _, _, tokens in step] for step in backend.steps] == [[1, PREFILL_BESIDE_DECODING]] * 4


def test_a_prefix_is_reused_to_the_token():
    engine, backend = toy_engine()
    first = engine.run([toy_request(100, 40)])[0]
    turn = replace(toy_request(100), prompt=[*toy_request(100).prompt, *first.tokens, 1])
    changed = replace(turn, prompt=[*turn.prompt[:45], *turn.prompt[46:]])
    cases = [(turn, 139), (toy_request(96), 95), (changed, 45), (toy_request(15), 0), (replace(turn, reuse=False), 0)]
    for request, cached in cases:
        backend.steps.clear()
        (out,) = engine.run([request])
        assert out == alone(request)
        assert out.cached_tokens == backend.steps[0][0][0] == cached


def test_equal_pages_after_different_ones_are_not_shared():
    engine, _ = toy_engine()
    batch = [replace(toy_request(1), prompt=[first] * 32 + [7] * 40) for first in (1, 2, 7, 2)]
    assert [engine.run([request])[0] for request in batch] == [alone(request) for request in batch]


def test_idle_memory_is_bounded_and_the_longest_prompt_stays():
    engine, backend = toy_engine(page_bytes=128 << 20)  # four pages may idle
    for seed in range(40):
        engine.run([toy_request(70, 1, seed)])
        assert len(backend.committed[0]) <= 4
    engine.run([toy_request(900, 1)])
    assert engine.run([toy_request(900, 1)])[0].cached_tokens == 899
    peaks = []
    backend.before_step = lambda _: peaks.append(len(backend.committed[0]))
    engine.run([toy_request(900, 2, seed=1)])
    assert max(peaks) <= 29 + 4


def test_a_steady_flow_of_prompts_commits_no_new_memory():
    engine, backend = toy_engine(page_bytes=32 << 20)  # sixteen pages may idle
    released = []
    backend.release = lambda _, pages: released.extend(pages)
    for seed in range(20):
        engine.run([toy_request(160, 1, seed)])
    assert len(backend.committed[0]) == 16 and not released
    assert engine.run([toy_request(161, 1, seed=18)])[0].cached_tokens == 160


def test_a_running_token_takes_few_bytes():
    logits = np.pad(LOGITS, [(0, 0), (1000, 0)])  # in a list, each id over 256 would be an object of its own
    backend, request = ToyBackend(256, 1 << 20, logits), Request([1], 1020, Sampling(temperature=0))
    stream = Engine(backend, replace(DIMS, vocab=logits.shape[1])).stream(request)
    tracemalloc.start()
    try:
        assert sum(1 for _ in itertools.islice(stream, 1000)) == 1000
        backend.steps.clear()
        snapshot = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*npgpt?engine?*")])
    finally:
        tracemalloc.stop()
    assert 12 < sum(trace.size for trace in snapshot.traces) / 1000 < 45


def test_rows_before_the_prompt():
    engine, backend = toy_engine(max_ids=10)
    prefix = np.ones((300, DIMS.width), np.float32)
    request = Request([5], 99, Sampling(temperature=0), prefix=prefix, keep_hidden=True, logprobs=50)
    chunks = list(engine.stream(request))
    assert backend.steps[:4] == [[(0, 0, 256)], [(256, 0, 44)], [(300, 0, 1)], [(301, 1, 1)]]
    assert len(chunks) == 9  # the position table is full
    for chunk in chunks:  # the toy's hidden row is its first logits
        logprobs = dict(chunk.logprobs[0].top)
        assert chunk.hidden[1] - chunk.hidden[0] == pytest.approx(logprobs[1] - logprobs[0], abs=1e-6)
    assert engine.stats().pages_cached == 0

    first = chunks[0].tokens[0]
    assert engine.run([replace(request, stop_ids={first})])[0].tokens == [first]
    shy = replace(request, sampling=Sampling(temperature=0, repetition_penalty=99), seen=[first])
    assert engine.run([shy])[0].tokens[0] != first


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"prefix": np.ones((2, 5), np.float32)}, "shape"),
        ({"prefix": np.ones((2, 4))}, "float32"),
        ({"prefix": np.full((2, 4), np.nan, np.float32)}, "NaN"),
        ({"prefix": np.ones((1024, 4), np.float32)}, "1025 tokens.*1024"),
        ({"prompt": [0] * 65}, "65 tokens.*64; raise kv_memory"),
        ({"prompt": []}, "no tokens"),
        ({"seen": [50]}, "0 to 49"),
    ],
)
def test_nothing_unchecked_reaches_the_backend(fields, message):
    engine, backend = toy_engine(pages=2)
    with pytest.raises(NpgptError, match=message):
        engine.run([replace(toy_request(1), **fields)])
    assert not backend.steps


def test_as_completed_reads_lazily_and_reports_errors_by_key(monkeypatch):
    monkeypatch.setattr("npgpt.engine.engine.MAX_SEQUENCES", 2)
    engine, _ = toy_engine()
    source = ((n, toy_request(1 - (n == 1), 20 if n == 0 else 2)) for n in itertools.count())
    outcomes = engine.as_completed(source)
    first = dict(itertools.islice(outcomes, 3))
    assert list(first) == [1, 2, 3] and isinstance(first[1], NpgptError) and next(source)[0] == 4
    outcomes.close()
    assert engine.stats().pages_used == 0


def test_a_dropped_stream_frees_its_pages():
    engine, _ = toy_engine()
    stream = engine.stream(toy_request(100, 100))
    next(stream)
    assert engine.stats().pages_used == 4
    del stream
    assert is_idle(engine)


def test_a_failed_step_fails_its_requests_and_no_later_one():
    engine, backend = toy_engine()
    engine.run([toy_request(100)])

    def lose_the_cache(_):
        backend.caches[0][:], backend.before_step = 0, lambda _: None
        raise NpgptError("a stage died")

    backend.before_step = lose_the_cache
    with pytest.raises(NpgptError, match="a stage died"):
        engine.run([toy_request(100)])
    assert engine.run([toy_request(100)]) == [alone(toy_request(100))]


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # it may land in a finaliser
def test_ctrl_c_in_any_call_leaves_other_requests_right():
    other, interrupted = toy_request(30, 6, seed=1, prompt_logprobs=0), toy_request(31, 3)
    assert check_ctrl_c(lambda: toy_engine(pages=4)[0], other, interrupted) > 200


class Panic(BaseException):
    """What a Rust library raises."""


@pytest.mark.parametrize("error", [KeyError, Panic])
@pytest.mark.parametrize("where", ["reader", "constraint"])
def test_a_fault_in_one_request_fails_no_other(error, where):
    def fail(*_):
        raise error

    engine, _ = toy_engine()
    fields = {"reader": PromptReader(fail)} if where == "reader" else {"constraint": fail}
    faulty, sound = toy_request(5, **fields), toy_request(9, 20, seed=1)

    async def both():
        streams = engine.astream(sound), engine.astream(faulty)
        with pytest.raises(error):
            await streams[1].finish()
        return await streams[0].finish()

    assert asyncio.run(asyncio.wait_for(both(), 30)) == alone(sound)
    stream = engine.stream(faulty)
    assert engine.run([sound]) == [alone(sound)]
    with pytest.raises(error):
        next(stream)
    assert is_idle(engine)
