"""What releases stored opens whole, and their seeds give the same tokens. samples.py says how stored/ was made."""

import json
from pathlib import Path

import numpy as np
import pytest

import npgpt
from tests.release import samples
from tests.speech import recipe
from tests.support.tiny import golden

RELEASES = ["fc3057d", "978f433"]
JOBS = [(release, job) for release in RELEASES for job in samples.JOBS if (release, job) != ("fc3057d", "options")]
SEEDED = json.loads((samples.STORED / "seeded_tokens.json").read_text())


@pytest.mark.parametrize("name", SEEDED)
def test_a_seed_gives_the_same_tokens(name, backend):
    assert samples.seeded_tokens(name, golden(name).prompt, backend) == SEEDED[name]


def log_softmax(logits):
    shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


@pytest.mark.parametrize("precision", samples.PRECISIONS)
@pytest.mark.parametrize("release", RELEASES)
def test_a_quantised_folder_gives_its_logits_and_has_its_text_files(release, precision, backend):
    folder, original = samples.STORED / release / precision, samples.MODELS / "tiny" / samples.PRECISIONS[precision]
    with npgpt.load(folder, backend=backend) as model, npgpt.load(original, backend="numpy") as published:
        now = log_softmax(model.logits(samples.IDS)[samples.ROWS])
        assert model.info.precision == precision
        if published.tokenizer:
            assert model.tokenizer.encode("The café") == published.tokenizer.encode("The café")
            hello = [{"role": "user", "content": "Hello"}]
            assert model.chat(hello, max_tokens=1).prompt_tokens == published.chat(hello, max_tokens=1).prompt_tokens
    then = log_softmax(np.load(folder.with_suffix(".npy")))
    assert (np.exp(then) * (then - now)).sum(-1).mean() < 0.002


@pytest.fixture
def begun(release, job, tmp_path, monkeypatch):
    """Leave a job in the current folder as if it was killed in its third line, and give its whole output."""
    stored = samples.STORED / release
    monkeypatch.chdir(tmp_path)
    samples.copy_models(stored, tmp_path)
    state = (stored / f"{job}.jsonl.state.json").read_text()
    for placeholder, fingerprint in samples.fingerprints(tmp_path).items():
        state = state.replace(placeholder, fingerprint)
    Path(f"{job}.jsonl.state.json").write_text(state)
    lines = (stored / f"{job}.jsonl").read_text().splitlines(keepends=True)
    Path(f"{job}.jsonl").write_text("".join(lines[:2]) + lines[2][:20])
    return lines


@pytest.mark.parametrize(("release", "job"), JOBS)
def test_a_bulk_job_resumes_and_ends_as_it_would_have(job, begun):
    assert samples.run_job(job) == {"rows": 5, "resumed": 2, "errors": 1}
    assert samples.run_job(job) == {"rows": 5, "resumed": 5, "errors": 1}
    lines = Path(f"{job}.jsonl").read_text().splitlines(keepends=True)
    assert lines[:2] == begun[:2]
    if job == "quant":  # a later quantiser gives other weights
        assert sorted(json.loads(line)["line"] for line in lines) == [1, 2, 4, 5, 6]
    else:
        assert sorted(lines) == sorted(begun)


@pytest.mark.parametrize(("release", "job"), JOBS)
def test_a_bulk_job_still_knows_its_flags_and_its_model(job, begun):
    for flags, change in (["--seed", 8], "--seed 7"), (["-m", "llama" if job == "native" else "gpt2"], "another model"):
        if job != "options" or flags[0] != "-m":  # its adapter fits no other model
            with pytest.raises(AssertionError, match=f"was begun with .*{change}"):
                samples.run_job(job, *flags)


@pytest.mark.parametrize("release", RELEASES)
def test_a_voice_has_its_values(release):
    voice = npgpt.Voice.load(samples.STORED / release / "sample.voice")
    np.testing.assert_array_equal(voice.latents, recipe.noise("latents", (32, 4)))
    np.testing.assert_array_equal(voice.speaker, recipe.noise("speaker", (512,)))
