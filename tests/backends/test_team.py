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
