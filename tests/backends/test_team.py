import threading
import time

import numpy as np

import npgpt
from tests.support.tiny import TINY, golden


def test_64_threads_give_one_threads_bits():
    ids = golden("llama").ids
    with npgpt.load(TINY / "llama", threads=1) as one, npgpt.load(TINY / "llama", threads=64) as many:
        np.testing.assert_array_equal(many.logits(ids), one.logits(ids))


def test_the_caller_finishes_a_step_when_no_thread_can_start(monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    expected = golden("gpt2")
    with npgpt.load(TINY / "gpt2", threads=4) as model:
        monkeypatch.setattr(threading.Thread, "start", refuse)
        assert model.generate(expected.prompt, temperature=0, max_tokens=8).tokens == expected.greedy[:8]


def test_followers_go_to_sleep():
    with npgpt.load(TINY / "gpt2", threads=3) as model:
        model.generate([1, 2], max_tokens=3)
        for _ in range(300):
            before = time.process_time()
            time.sleep(0.2)
            if time.process_time() - before < 0.0005:
                return
    raise AssertionError("an idle model keeps using the CPU")
