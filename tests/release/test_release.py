"""Programs and files from earlier releases keep working. scripts/goldens/record_release.py made the records."""

import hashlib
import json
import os
import shutil

import numpy as np
import pytest

import npgpt
from tests.release import observe
from tests.support.tiny import golden

SEEDED = json.loads(observe.TOKENS.read_text())


def test_the_public_interface_only_grows():
    assert set(observe.INTERFACE.read_text().splitlines()) - set(observe.interface()) == set()


@pytest.mark.parametrize("name", SEEDED)
def test_a_seed_gives_the_same_tokens(name, backend):
    assert observe.seeded_tokens(name, backend) == SEEDED[name]


def log_softmax(logits):
    shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def test_a_quantised_folder_of_version_1_gives_its_logits(backend):
    with npgpt.load(observe.QUANTISED_FOLDER, backend=backend) as model:
        now = log_softmax(model.logits(golden("gpt2").ids)[::4])
    then = log_softmax(np.load(observe.LOGITS))
    assert (np.exp(then) * (then - now)).sum(-1).mean() < 0.002


def fingerprint_of_version_1(folder):
    """It holds the files' paths and times, so a recorded one can't match a copy."""
    files = [(folder / name).resolve() for name in ("config.json", "model.safetensors")]
    facts = "".join(f"{file}\0{file.stat().st_size}\0{file.stat().st_mtime_ns}\0" for file in files)
    return hashlib.sha256(os.fsencode(facts)).hexdigest()[:40]


def test_a_bulk_job_of_version_1_resumes_and_ends_as_it_would_have(tiny_copy, tmp_path):
    model, job = tiny_copy("gpt2"), shutil.copytree(observe.BULK_JOB, tmp_path / "job")
    output, state_file = job / "out.jsonl", job / "out.jsonl.state.json"
    state = json.loads(state_file.read_text())
    state["model"]["weights"] = fingerprint_of_version_1(model)
    state_file.write_text(json.dumps(state))
    whole = output.read_text().splitlines(keepends=True)
    output.write_text("".join(whole[:2]) + whole[2][:20])  # killed in the middle of a line

    assert observe.run_bulk_job(model, output) == {"rows": 5, "resumed": 2, "errors": 1}
    assert sorted(output.read_text().splitlines(keepends=True)) == sorted(whole)


def test_a_voice_of_version_1_loads_and_is_saved_the_same(tmp_path):
    sample = observe.HERE.parent / "speech" / "golden" / "version-1.voice"
    voice = npgpt.Voice.load(sample)
    assert (voice.latents.shape, voice.speaker.shape) == ((32, 4), (512,))
    voice.save(tmp_path / "again")
    assert (tmp_path / "again").read_bytes() == sample.read_bytes()
