import random
import subprocess
import sys

import numpy as np
import pytest

import npgpt
from npgpt import NpgptError, cluster
from npgpt.backends.step import Need, Span, State
from npgpt.binding.spec import open_spec
from npgpt.cluster.pipeline import count_micro_batches, split_layers, split_spans
from tests.cluster.in_process import run_stages_here
from tests.support.drafts import draft_eagerly
from tests.support.encoders import ENCODERS, PAIRS, TEXTS
from tests.support.tiny import TINY, backend_of, golden


def tokens_of(spans):
    return [
        (token, span.slot + n, span.position + n, span.tables, n >= len(span.inputs) - span.wanted)
        for span in spans
        for n, token in enumerate(span.inputs)
    ]


@pytest.mark.parametrize("seed", range(30))
def test_micro_batches_hold_the_same_tokens_evenly(seed):
    chance = random.Random(seed)
    lengths = [chance.choice([1, 1, 2, 7, 60]) for _ in range(chance.randint(1, 6))]
    spans = [Span(chance.choices(range(99), k=n), 9, 4, [at], chance.randint(0, n)) for at, n in enumerate(lengths)]
    batches = split_spans(spans, count := chance.randint(1, sum(lengths)))
    assert [token for batch in batches for token in tokens_of(batch)] == tokens_of(spans)
    assert len(batches) == count
    assert {len(tokens_of(batch)) for batch in batches} <= {sum(lengths) // count, -(-sum(lengths) // count)}


def test_a_state_goes_from_piece_to_piece_and_one_with_guesses_stays_whole():
    states = State(1, 2), State(3, 4, replayed=1), State(5, 6, provisional=2)
    spans = [Span([7] * 6, 9, 9, [], 1, state=state) for state in states]
    pieces = [(len(span.inputs), span.state) for batch in split_spans(spans, 6) for span in batch]
    assert pieces == [(3, State(1, 2)), (3, State(2, 2)), (6, states[1]), (6, states[2])]


@pytest.mark.parametrize(("name", "quant"), [("qwen3_5", None), ("lfm2", "int4"), ("gemma4", None), ("gemma4", "int8")])
def test_a_stage_for_each_layer_gives_the_same_bits(name, quant, monkeypatch, tmp_path):
    run_stages_here(monkeypatch)
    draft_eagerly(monkeypatch)
    ids, options = golden(name).ids, {"seed": 3, "max_tokens": 12, "ignore_eos": True, "logprobs": 1}
    prompts = [ids[:100], ids[:3], ids[:5] * 8]
    with npgpt.load(TINY / name, quant=quant, threads=1, speculate=False) as whole:
        stages, steer = whole.info.layers, {1: np.linspace(-1, 1, whole.hidden_states([1]).shape[-1])}
        expected, steered = whole.generate_batch(prompts, **options), whole.hidden_states(ids, steer=steer)
    with cluster.load(TINY / name, quant=quant, stages=stages, prefix_dir=tmp_path) as staged:
        assert staged.generate_batch(prompts, **options) == expected
        assert np.array_equal(staged.hidden_states(ids, steer=steer), steered)
    with cluster.load(TINY / name, quant=quant, stages=stages, prefix_dir=tmp_path) as restarted:
        again = restarted.generate(prompts[0], **options)
    assert again.cached_tokens and again.tokens == expected[0].tokens


def test_stages_give_what_goes_into_each_attention(monkeypatch):
    run_stages_here(monkeypatch)
    spans = [Span(list(range(30)), 0, 0, [[0]], 20, Need.QKV)]
    with npgpt.load(TINY / "gpt2", threads=1) as whole, cluster.load(TINY / "gpt2", stages=3) as staged:
        np.testing.assert_equal(backend_of(staged).step(spans).qkv, backend_of(whole).step(spans).qkv)


@pytest.mark.parametrize("family", ["bert", "mpnet"])
def test_an_encoders_texts_pass_the_stages_whole(family, monkeypatch):
    run_stages_here(monkeypatch)
    with npgpt.load(ENCODERS / family, threads=1) as whole, cluster.load(ENCODERS / family, stages=2) as staged:
        assert np.array_equal(*(model.embed(TEXTS, "mean", truncate=True) for model in (staged, whole)))
        assert np.array_equal(*(model.classify(PAIRS, truncate=True) for model in (staged, whole)))


def test_a_full_step_has_work_for_every_stage_at_once():
    assert all(count_micro_batches(64, stages) >= stages for stages in range(1, 9))
    assert count_micro_batches(1, 8) == count_micro_batches(256, 1) == 1


def test_every_stage_gets_a_layer():
    architecture = open_spec(TINY / "gpt2").architecture
    assert split_layers(architecture, 1) == [range(3)]
    assert split_layers(architecture, 3) == [range(1), range(1, 2), range(2, 3)]


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"stages": 4}, "stages must be a whole number from 1 to 3"),
        ({"quant": "int3"}, "quant must be"),
        ({"step_timeout": -1}, "step_timeout must be"),
        ({"address": 6379}, "HOST:PORT"),
    ],
)
def test_bad_keywords_are_refused_before_ray_is_imported(monkeypatch, keywords, message):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(NpgptError, match=message):
        cluster.load(TINY / "gpt2", **{"stages": 2, **keywords})


def test_a_missing_ray_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(NpgptError, match=r"\[cluster\]"):
        cluster.load(TINY / "gpt2", stages=2)


def test_importing_imports_no_ray():
    code = "import sys, npgpt.cli.batch, npgpt.bulk.job, npgpt.cluster; print('ray' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
