"""Requests that read many ways to go on from one prompt."""

import random
import zlib
from dataclasses import replace

import numpy as np
import pytest

from npgpt.engine.request import Tails
from tests.engine.toy import DIMS, LOGITS, alone, is_idle, toy_engine, toy_request


def with_tails(seed):
    """A request that checks each row of logits, and the (tail, place) of those that it has yet to get."""
    request, draw = toy_request(40 + seed, 1, seed), random.Random(seed)
    ids = [draw.choices(range(DIMS.vocab), k=draw.randint(25, 150)) for _ in range(12)]
    unread = {(None, 0), *((tail, place) for tail, each in enumerate(ids) for place in range(len(each)))}

    def take(tail, start, logits):
        for place, row in enumerate(logits, start):
            text = [*request.prompt, *([] if tail is None else ids[tail][: place + 1])]
            np.testing.assert_array_equal(row, LOGITS[zlib.crc32(np.array(text)) % len(LOGITS)])
            unread.discard((tail, place))

    return replace(request, tails=Tails(ids, take)), unread


@pytest.mark.parametrize(
    "keywords", [{"pages": 16}, {"pages": 20, "window": 33}, {"pages": 30, "hybrid": True}], ids=str
)
def test_tails_survive_preemption_beside_other_requests(keywords):
    engine, _ = toy_engine(**keywords)
    plain, jobs = toy_request(60, 200, seed=9), [with_tails(seed) for seed in range(5)]
    assert engine.run([plain, *(request for request, _ in jobs)])[0] == alone(plain)
    assert not any(unread for _, unread in jobs)
    assert engine._driver.scheduler.queue.starts > 6 and is_idle(engine)
