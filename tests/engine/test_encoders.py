"""How an encoder's texts share steps."""

from dataclasses import replace

import numpy as np
import pytest

from npgpt import InvalidRequest
from npgpt.backends.step import Need, Output
from npgpt.engine.engine import Engine
from npgpt.engine.request import PromptReader, Request
from tests.engine.toy import DIMS, is_idle


class ToyEncoder:
    """A token's row holds its id, its type and its text's length."""

    groups, budget = (), 0

    def __init__(self):
        self.steps = []

    def step(self, spans, pause=None):
        assert all(span.wanted == len(span.inputs) and not span.slot for span in spans)
        self.steps.append([len(span.inputs) for span in spans])
        columns = [[span.inputs, span.positions_and_types(None)[1], [span.wanted] * span.wanted] for span in spans]
        return Output(np.hstack(columns).T)

    def close(self):
        pass


def encoder():
    backend = ToyEncoder()
    return Engine(backend, replace(DIMS, causal=False)), backend


def text(length, take=lambda *_: None, first=0, **fields):
    return Request([n % DIMS.vocab for n in range(length)], 0, reader=PromptReader(take, first, Need.HIDDEN), **fields)


def test_texts_go_whole_and_share_steps_and_a_long_one_goes_alone():
    (engine, backend), lengths, rows = encoder(), [300, 700, 5, 300, 200, 1], {}
    engine.run(
        text(length, lambda _, out, n=n: rows.update({n: out.hidden.tolist()}), n % 2 * (length > 1), second=3)
        for n, length in enumerate(lengths)
    )
    assert backend.steps == [[300, 5, 200, 1], [700], [300]]
    for n, length in enumerate(lengths):
        assert rows[n] == [[at % DIMS.vocab, at >= 3, length] for at in range(n % 2 * (length > 1), length)]
    assert is_idle(engine) and engine.stats().prompt_tokens == sum(lengths)


@pytest.mark.parametrize("other", [{"client": "b"}, {"call": "b"}])
def test_a_text_waits_for_at_most_one_step_of_anothers_batch(other):
    engine, backend = encoder()
    batch = [engine.stream(text(500, call="a")) for _ in range(9)]
    engine.run([text(400, **other)])
    assert len(backend.steps) <= 2 and not batch[-1].ready()


def test_an_encoder_says_what_it_can_do():
    with pytest.raises(InvalidRequest, match="embed, rerank or classify"):
        encoder()[0].run([Request([1], 5)])
