"""Prefixes in memory and on disk, and those that requests which arrive together share."""

import itertools
import os
import random
import stat
import sys
import threading
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from npgpt import InvalidRequest, Unavailable
from npgpt.backends.cache_layout import PAGE
from npgpt.engine import driver
from npgpt.engine.cache import coordinator, disk, kinds
from npgpt.engine.cache.disk import PrefixStore
from tests.engine.toy import alone, check_any_load, check_ctrl_c, toy_engine, toy_request

MB = 1 << 20


def computed(backend):
    return sum(tokens for step in backend.steps for _, _, tokens in step)


def entries(folder):
    return sorted(
        (path for path in folder.glob("*/*") if len(path.name) >= 40), key=lambda path: -path.stat().st_mtime_ns
    )


def cached_from(folder, request, model=b"model", limit=10**9, **keywords):
    """Run a request in a new engine, as after a restart."""
    engine, _ = toy_engine(store=PrefixStore(folder, limit, model), **keywords)
    (out,) = engine.run([request])
    engine.close()
    assert out == alone(request)
    return out.cached_tokens


def test_conversations_in_turn_keep_their_prefixes_and_the_least_recent_goes_first():
    engine, backend = toy_engine(memory=27 * MB)  # two and a half of them
    turns = [(0, 0), (1, 0), (0, 320), (1, 320), (2, 0), (1, 320), (0, 160)]
    for seed, cached in turns:
        assert engine.run([toy_request(321, 1, seed)])[0].cached_tokens in (cached, cached - PAGE * bool(cached))
        assert backend.committed_bytes <= 27 * MB


def test_no_memory_keeps_nothing():
    engine, backend = toy_engine(memory=0)
    assert [engine.run([toy_request(100)])[0].cached_tokens for _ in range(2)] == [0, 0]
    assert backend.committed_bytes == 0


def test_a_running_request_takes_the_idle_pages_of_every_group():
    engine, _ = toy_engine(pages=16, window=40)
    for seed in range(4):
        engine.run([toy_request(200, 1, seed)])
    assert engine.run([toy_request(700, 9, seed=9)]) == [alone(toy_request(700, 9, seed=9))]


def test_what_a_window_has_passed_goes_before_another_conversations_prefix():
    engine, _ = toy_engine(memory=30 * MB, window=40)
    for seed in 0, 1:
        engine.run([toy_request(900, 1, seed)])
    assert [engine.run([toy_request(910, 1, seed)])[0].cached_tokens for seed in (0, 1)] == [900, 900]


def test_an_idle_model_frees_its_pages_when_the_machine_runs_short(monkeypatch):
    monkeypatch.setattr(driver, "_WATCH_SECONDS", 0.01)
    engine, backend = toy_engine(page_bytes=16 * MB)
    engine.run([toy_request(321, 1)])
    assert backend.committed_bytes > 160 * MB
    freed, release = threading.Event(), backend.release
    backend.release = lambda *pages: (release(*pages), freed.set())
    monkeypatch.setattr(coordinator, "spare_memory", lambda: 0)
    assert freed.wait(30) and backend.committed_bytes == 0


@pytest.mark.parametrize("max_tokens", [1, 5])
@pytest.mark.parametrize(
    "keywords", [{}, {"memory": 0}, {"window": 400}, {"hybrid": True}, {"hybrid": True, "memory": 0}], ids=str
)
def test_a_common_prefix_is_computed_once(keywords, max_tokens):
    engine, backend = toy_engine(**keywords)
    start = toy_request(700, max_tokens)
    batch = [replace(start, prompt=[*start.prompt, n, n, n]) for n in range(16)]
    outs = engine.run(batch)
    assert computed(backend) == 700 + 16 * (3 + max_tokens - 1)
    assert outs == [alone(request) for request in batch]
    assert [out.cached_tokens for out in outs] == [0] + [700] * 15


def test_a_request_goes_on_if_the_one_that_it_waits_for_is_cancelled():
    engine, backend = toy_engine()
    first, second = engine.stream(toy_request(900)), engine.stream(toy_request(900))
    backend.before_step = lambda _: len(backend.steps) == 1 and first.close()
    list(second)
    assert second.result() == alone(toy_request(900)) and computed(backend) < 1200


@pytest.mark.parametrize(
    "fields", [[{"cache_salt": "a"}, {"cache_salt": "b"}], [{"adapter": 1}, {}], [{"steer": {0: np.ones(4)}}] * 2]
)
def test_requests_with_other_salts_or_adapters_or_with_steering_share_nothing(fields):
    engine, backend = toy_engine()
    outs = engine.run([toy_request(100, 1, **each) for each in fields])
    assert computed(backend) == 200 and not any(out.cached_tokens for out in outs)


@pytest.mark.parametrize("hybrid", [False, True])
@pytest.mark.parametrize("window", [None, 40])
def test_a_prefix_outlasts_a_restart_but_not_another_model_or_salt(tmp_path, window, hybrid):
    request = toy_request(900)
    assert [cached_from(tmp_path, request, window=window, hybrid=hybrid) for _ in range(2)] == [0, 896]
    assert cached_from(tmp_path, request, b"other", window=window, hybrid=hybrid) == 0
    assert cached_from(tmp_path, replace(request, cache_salt="a"), window=window, hybrid=hybrid) == 0


@pytest.mark.parametrize("damage", ["flipped", "cut", "empty", "swapped", "gone"])
def test_a_damaged_entry_is_computed_again(tmp_path, damage):
    request = toy_request(200, 1)
    cached_from(tmp_path, request)
    path, other = entries(tmp_path)[3:5]
    data = path.read_bytes()
    changed = {"flipped": data[:-9] + b"\1" + data[-8:], "cut": data[:-8], "empty": b"", "swapped": other.read_bytes()}
    path.write_bytes(changed[damage]) if damage in changed else path.unlink()
    assert [cached_from(tmp_path, request) for _ in range(2)] == [96, 192]


def test_the_folder_stays_within_its_limit_and_keeps_what_was_used_last(tmp_path):
    limit = 22 * 4096  # a toy's page takes a block
    for seed in 0, 1, 0, 2:
        cached_from(tmp_path, toy_request(290, 1, seed), limit=limit)
        assert len(entries(tmp_path)) <= 22
    assert [cached_from(tmp_path, toy_request(290, 1, seed), limit=10**9) for seed in (0, 2)] == [288, 288]
    assert [cached_from(tmp_path / "small", toy_request(900, 1), limit=5 * 4096) for _ in range(2)] == [0, 160]


def test_what_a_killed_process_left_is_counted_and_removed(tmp_path):
    cached_from(tmp_path, toy_request(100, 1))
    folder = entries(tmp_path)[0].parent
    (folder / f"{'0' * 40}.tmp").write_bytes(bytes(5000))
    (folder / "size").write_bytes(b"")
    cached_from(tmp_path, toy_request(100, 1, seed=1))
    assert len(entries(tmp_path)) == 6 and int((folder / "size").read_bytes()) == 6 * 4096


@pytest.mark.skipif(not hasattr(os, "geteuid"), reason="needs Unix's modes")
def test_entries_are_their_owners_alone(tmp_path):
    cached_from(tmp_path, toy_request(40, 1))
    (path,) = entries(tmp_path)
    assert [stat.S_IMODE(each.stat().st_mode) for each in (path, path.parent)] == [0o600, 0o700]
    path.parent.chmod(0o755)
    with pytest.raises(InvalidRequest, match="yours alone"):
        PrefixStore(tmp_path, 10**9, b"")


def test_no_files_name_is_interned(tmp_path, monkeypatch):
    """Python 3.12 would never free it."""
    interned = set()
    with monkeypatch.context() as patch:
        patch.setattr(sys, "intern", lambda text: interned.add(text) or text)
        assert [cached_from(tmp_path, toy_request(200, 1)) for _ in range(2)] == [0, 192]
    assert not any(map(disk._ENTRY.fullmatch, interned))


def test_a_slow_disk_holds_up_no_other_request(tmp_path, monkeypatch):
    disk_works = threading.Event()
    digest = disk._digest
    cached_from(tmp_path, toy_request(200, 1))
    monkeypatch.setattr(disk, "_digest", lambda *arguments: disk_works.wait(60) and digest(*arguments))
    engine, _ = toy_engine(store=PrefixStore(tmp_path, 10**9, b"model"))
    reading = engine.stream(toy_request(200, 1))
    assert engine.run([toy_request(20, 90, seed=1)]) == [alone(toy_request(20, 90, seed=1))]
    assert reading.progress == (0, 200)
    disk_works.set()
    list(reading)
    assert reading.result().cached_tokens == 192 and reading.progress == (200, 200)
    engine.close()


@pytest.mark.parametrize("hybrid", [False, True])
@settings(max_examples=30, derandomize=True, deadline=None, database=None)
@given(st.integers(0, 2**32), st.sampled_from([None, 33]), st.integers(14, 30), st.sampled_from([0, 8 * MB, None]))
def test_any_load_gives_each_its_lone_answer_and_no_salt_anothers_prefix(
    tmp_path_factory, hybrid, seed, window, pages, memory
):
    """The toy backend checks that all pages stay within the budget."""
    draw, folder = random.Random(seed), tmp_path_factory.mktemp("prefixes")
    store = PrefixStore(folder, draw.choice([6, 100]) * 4096, b"") if draw.random() < 0.6 else None
    engine, _ = toy_engine(pages, window=window, memory=memory, store=store, hybrid=hybrid)
    check_any_load(engine, draw, alone)
    engine.close()


def test_one_that_goes_on_from_inside_anothers_page_stays_within_its_window_pages():
    first, second = toy_request(261, 3), toy_request(600, 3, seed=1)
    requests = [first, replace(second, prompt=[*first.prompt[:250], *second.prompt[250:]])]
    engine, _ = toy_engine(window=512)
    results = engine.run(requests)
    assert results == [alone(each) for each in requests] and results[1].cached_tokens == 250


def test_one_that_starts_again_takes_no_other_prompt_for_its_own_reply():
    longer, shorter = toy_request(220, 40), toy_request(200, 40)
    engine, _ = toy_engine()
    streams = [engine.stream(each) for each in (longer, shorter)]
    list(itertools.islice(streams[1], 10))
    engine._driver.scheduler._dirty = True  # as after Ctrl-C
    for stream, request in zip(streams, (longer, shorter), strict=True):
        list(stream)
        assert stream.result() == alone(request)


def test_what_is_known_of_pages_that_have_gone_is_forgotten():
    engine, _ = toy_engine(memory=4 * MB)
    for seed in range(60):
        engine.run([toy_request(40, 1, seed)])
    assert len(engine._driver.scheduler.queue.cache._successors) <= 12


def test_a_hybrids_later_turn_goes_on_from_the_reply_or_else_from_just_before_the_prompts_end():
    engine, _ = toy_engine(hybrid=True)
    first = toy_request(322, 40)
    reply = engine.run([first])[0].tokens
    turns = [([*first.prompt, *reply, 1], 361), ([*first.prompt, 1, 1], 320), ([*first.prompt[:-4], 1, 1, 1], 288)]
    for prompt, cached in turns:
        (out,) = engine.run([request := replace(first, prompt=prompt)])
        assert (out, out.cached_tokens) == (alone(request), cached)


@pytest.mark.parametrize("restarts", [False, True])
def test_a_hybrid_keeps_its_state_at_intervals_and_where_prompts_have_parted(tmp_path, monkeypatch, restarts):
    monkeypatch.setattr(kinds, "SNAPSHOT_INTERVAL", 128)
    (engine, _), document = toy_engine(hybrid=True), toy_request(360, 1)
    questions = [replace(document, prompt=document.prompt + [n] * 90) for n in range(3)]
    run = partial(cached_from, tmp_path, hybrid=True) if restarts else lambda each: engine.run([each])[0].cached_tokens
    assert list(map(run, questions)) == [0, 256, 352]


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # it may land in a finaliser
def test_ctrl_c_anywhere_leaves_a_hybrids_other_requests_right():
    other, interrupted = toy_request(40, 4), toy_request(37, 2)
    assert check_ctrl_c(lambda: toy_engine(hybrid=True)[0], other, interrupted, stride=7) > 400


@pytest.mark.parametrize("max_tokens", [1, 5])
def test_a_page_that_cannot_be_copied_is_computed_again(max_tokens):
    def lost(pages):
        raise Unavailable("a stage was lost")

    engine, backend = toy_engine()
    backend.read_pages, request = lost, toy_request(50, max_tokens)
    _, follower = engine.stream(request), engine.stream(request)
    list(follower)
    assert follower.result() == alone(request)
