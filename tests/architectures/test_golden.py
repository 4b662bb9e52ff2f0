"""Every family and layout against transformers' float32 outputs."""

import pytest

import npgpt
from npgpt.architectures import FAMILIES
from npgpt.backends import create_backend
from npgpt.backends.step import PAGE, Span
from npgpt.binding.published import Published
from npgpt.binding.spec import open_spec
from tests.support.tiny import TEXT_MODELS, TINY, assert_close, golden


def test_every_text_family_has_a_golden_checkpoint():
    assert {open_spec(TINY / name).source.config["model_type"] for name in TEXT_MODELS} == set(FAMILIES) - {"xtts"}


@pytest.mark.parametrize("name", TEXT_MODELS)
def test_prefill_and_greedy_decode(name, backend):
    expected = golden(name)
    with npgpt.load(TINY / name, backend=backend) as model:
        assert_close(model.logits(expected.ids)[expected.rows], expected.logits)
        for ours, theirs in zip(model.hidden_states(expected.ids), expected.hidden_states, strict=True):
            assert_close(ours[expected.rows], theirs)
        assert model.generate(expected.prompt, max_tokens=len(expected.greedy), temperature=0).tokens == expected.greedy


@pytest.mark.parametrize("name", TEXT_MODELS)
def test_logits_of_cached_decode(name, backend):
    expected, spec = golden(name), open_spec(TINY / name)
    pages = list(range(len(expected.ids) // PAGE + 1))[::-1]
    runner = create_backend(backend, spec.architecture, Published(spec).load(), pages=len(pages), threads=1)
    done = 0
    for row, logits in zip(expected.rows, expected.logits, strict=True):
        if row > done:
            runner.step([Span(expected.ids[done:row], done, done, pages, wanted=0)])
        assert_close(runner.step([Span([expected.ids[row]], row, row, pages, wanted=1)]).logits[0], logits)
        done = row + 1
    runner.close()
