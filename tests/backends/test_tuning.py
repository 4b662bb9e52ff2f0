import json

import numpy as np
import pytest
from click.testing import CliRunner

from npgpt.backends.native import tuning
from npgpt.backends.native.team import Team
from npgpt.cli import main
from npgpt.kernels.sets import Tuning, chosen_set

MEASURED, LARGE = Tuning(prefetch=8192, streams=1), 10**8


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    monkeypatch.setattr(tuning, "tuning_file", lambda _: path)
    path = tmp_path / "cache" / "tuning.json"
    return path


@pytest.fixture
def measurements(monkeypatch):
    made = []
    monkeypatch.setattr(tuning, "measure_tuning", lambda *_: made.append(1) or MEASURED)
    return made


def test_the_first_sizeable_model_measures_and_no_later_one(measurements):
    assert tuning.tuning_for(Team(1), 1000) == chosen_set().tuning
    assert [tuning.tuning_for(Team(1), size) for size in (LARGE, LARGE, 1000)] == [MEASURED] * 3
    assert len(measurements) == 1


def test_a_cache_that_cannot_be_written_costs_no_measurement(stored, measurements):
    stored.parent.touch()
    assert tuning.tuning_for(Team(1), LARGE) == chosen_set().tuning and not measurements


@pytest.mark.parametrize("content", ["", "[]", '{"block": 0}', '{"block": 128.0}', '{"streams": 99}', '{"new": 1}'])
def test_a_damaged_file_never_reaches_the_kernels(stored, measurements, content):
    stored.parent.mkdir()
    stored.write_text(content)
    assert tuning.tuning_for(Team(1), LARGE) == MEASURED


def test_noise_seldom_changes_a_choice_and_a_clear_gain_does():
    rng, current = np.random.default_rng(0), Tuning()

    def chosen(cost, noise):
        times = {current: 1, MEASURED: cost}
        return tuning.choose(current, {key: time * rng.lognormal(0, noise, 12) for key, time in times.items()})

    assert sum(chosen(1.1, 0.25) == MEASURED for _ in range(500)) < 5
    assert sum(chosen(0.8, 0.05) == MEASURED for _ in range(500)) > 495


def test_the_command_measures_shows_and_keeps(stored, monkeypatch):
    monkeypatch.setattr(tuning, "_ROUNDS", 1)
    monkeypatch.setattr(tuning, "choose", lambda _, seconds: max(seconds))
    shown = json.loads(CliRunner().invoke(main, ["tune", "--json"]).stdout)
    assert shown["prefetch"] == 8192 and shown["kernels"] == chosen_set().name
    assert tuning.read_tuning(chosen_set())._asdict().items() <= shown.items()
