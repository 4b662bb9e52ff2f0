"""Every family and layout against transformers' float32 outputs."""

import pytest

import npgpt
from npgpt.architectures import FAMILIES, WITH_VISION
from npgpt.backends.cache_layout import PAGE, RECURRENT
from npgpt.backends.step import Need, Span, State
from npgpt.binding.spec import open_spec
from npgpt.loading.load import build_backend
from npgpt.loading.options import LoadOptions
from tests.support.adapters import divergence
from tests.support.tiny import TEXT_MODELS, TINY, assert_close, golden


def test_every_text_family_has_a_golden_checkpoint():
    configs = [open_spec(TINY / name).config for name in TEXT_MODELS]
    assert all(("text_config" in config) == (config["model_type"] in WITH_VISION) for config in configs)
    found = {config.get("text_config", config)["model_type"] for config in configs}
    assert found == {name for name, family in FAMILIES.items() if family.load().causal} - {"xtts"}


@pytest.mark.parametrize("name", TEXT_MODELS)
def test_prefill_and_greedy_decode(name, backend):
    expected = golden(name)
    with npgpt.load(TINY / name, backend=backend, activations="float32") as model:
        logits = model.logits(expected.ids)[expected.rows]
        assert_close(logits, expected.logits)
        assert divergence(expected.logits, logits) < 1e-7
        for ours, theirs in zip(model.hidden_states(expected.ids), expected.hidden_states, strict=True):
            assert_close(ours[expected.rows], theirs)
        assert model.generate(expected.prompt, max_tokens=len(expected.greedy), temperature=0).tokens == expected.greedy


@pytest.mark.parametrize("name", TEXT_MODELS)
def test_logits_of_cached_decode(name, backend):
    expected, spec = golden(name), open_spec(TINY / name)
    pages = list(range(len(expected.ids) // PAGE + 1))[::-1]
    runner = build_backend(spec, LoadOptions(TINY / name, backend=backend, threads=1, activations="float32"))
    tables = [pages for group in runner.groups if group.kind != RECURRENT]
    state = State(0, 0) if len(tables) < len(runner.groups) else None
    done, long = 0, len(expected.ids) > (spec.architecture.dims.short_context or 10**9)
    for row, logits in zip(expected.rows, expected.logits, strict=True):
        if row > done:
            runner.step([Span(expected.ids[done:row], done, done, tables, wanted=0, long=long, state=state)])
        span = Span([expected.ids[row]], row, row, tables, wanted=1, long=long, state=state)
        assert_close(runner.step([span]).logits[0], logits)
        done = row + 1
    runner.close()


def test_a_span_gets_only_what_it_needs(backend):
    expected, spec = golden("llama"), open_spec(TINY / "llama")
    runner = build_backend(spec, LoadOptions(TINY / "llama", backend=backend))
    span = Span(expected.ids[: expected.rows[0] + 1], 0, 0, [range(8)], wanted=1, need=Need.HIDDEN)
    output = runner.step([span])
    assert output.logits is output.layers is output.matrix_inputs is None
    assert_close(output.hidden[0], expected.hidden_states[-1, 0])
    runner.close()
