import random
import subprocess
import sys

import pytest

from npgpt import NpgptError, cluster
from npgpt.backends.step import Span
from npgpt.binding.spec import open_spec
from npgpt.cluster.pipeline import count_micro_batches, split_layers, split_spans
from tests.support.tiny import TINY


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
