"""Requests that branch, as a beam search does."""

import random
import zlib
from dataclasses import replace

import numpy as np
import pytest

from npgpt import ContextTooLong, InvalidRequest
from npgpt.engine.request import MAX_BRANCHES
from tests.engine.toy import DIMS, LOGITS, alone, is_idle, toy_engine, toy_request


def branching(length, depth, seed=0, most=5):
    """A request that branches at random and checks each row of logits, and the texts of its branches by depth."""
    request, draw = toy_request(length, depth, seed), random.Random(seed)
    texts = [[request.prompt]]

    def branch(at, logits):
        assert at == len(texts) - 1
        np.testing.assert_array_equal(logits, [LOGITS[zlib.crc32(np.array(text)) % len(LOGITS)] for text in texts[at]])
        chosen = [(draw.randrange(len(logits)), draw.randrange(DIMS.vocab)) for _ in range(draw.randint(1, most))]
        texts.append([[*texts[at][row], token] for row, token in chosen])
        return chosen

    return replace(request, branch=branch), texts


@pytest.mark.parametrize("keywords", [{}, {"window": 33}, {"hybrid": True}], ids=str)
@pytest.mark.parametrize("length", [1, 64, 300])
def test_branches_share_the_prompt_and_advance_in_one_step(length, keywords):
    (engine, backend), (request, texts) = toy_engine(**keywords), branching(length, 70)
    assert engine.run([request])[0].finish_reason == "length" and len(texts) == 71
    assert [len(step) for step in backend.steps[-69:]] == [len(each) for each in texts[1:-1]]
    assert sum(tokens for step in backend.steps[:-69] for _, _, tokens in step) == length
    assert is_idle(engine)


def test_branches_that_come_and_go_give_no_memory_back_only_to_take_it_again():
    (engine, backend), released = toy_engine(hybrid=True), []
    backend.release = lambda _, pages: released.extend(pages)
    engine.run([branching(40, 60)[0]])
    assert not released


@pytest.mark.parametrize("hybrid", [False, True])
def test_branches_survive_preemption_beside_other_requests(hybrid):
    engine, _ = toy_engine(pages=30 if hybrid else 14, hybrid=hybrid)
    plain, searches = toy_request(60, 200, seed=9), [branching(40 + seed, 60, seed) for seed in range(3)]
    assert engine.run([plain, *(request for request, _ in searches)])[0] == alone(plain)
    assert [len(texts) for _, texts in searches] == [61] * 3
    assert engine._driver.scheduler.queue.starts > 4 and is_idle(engine)


def test_the_widest_searches_take_turns_with_other_requests():
    """The toy backend checks each step's rows of logits."""
    engine, backend = toy_engine(pages=512)
    plain, depths = toy_request(5, 40, seed=9), [[], []]

    def search(seen):
        return toy_request(5, 30, branch=lambda depth, _: seen.append(depth) or [(0, 1)] * MAX_BRANCHES)

    streams = [engine.stream(search(seen)) for seen in depths]
    assert engine.run([plain]) == [alone(plain)]
    assert len(backend.steps) <= 80 and all(len(seen) >= 19 for seen in depths)
    assert [chunk.finish_reason for stream in streams for chunk in stream] == ["length"] * 2


def test_only_a_forked_branchs_last_page_is_copied():
    (engine, backend), copies = toy_engine(), []
    write_pages = backend.write_pages
    backend.write_pages = lambda *arguments: copies.append(write_pages(*arguments))
    engine.run([toy_request(500, 40, branch=lambda depth, _: [(row if depth else 0, row) for row in range(4)])])
    assert len(copies) == 4


@pytest.mark.parametrize(
    ("branches", "error"), [([(0, 1)] * 9, ContextTooLong), ([(1, 1)], InvalidRequest), ([(0, 50)], InvalidRequest)]
)
def test_branches_that_are_too_many_or_out_of_range_are_refused(branches, error):
    engine, _ = toy_engine(pages=6)
    with pytest.raises(error):
        engine.run([toy_request(40, 9, branch=lambda *_: branches)])
    assert is_idle(engine)
