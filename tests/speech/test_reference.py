"""Each stage against coqui-tts, whose results scripts/goldens/xtts_oracle.py recorded."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from npgpt import NpgptError, load_speech
from npgpt.speech.cloning import resample
from tests.speech import checkpoint, recipe
from tests.speech.stages import TOLERANCE, error, record

CODES = 20
AFTER_THE_GPT = "logits", "greedy codes", "latents", "waveform"


def waveform(model, voice, **options):
    return model.speak(recipe.TEXT, voice=voice, **{"temperature": 0, "max_tokens": CODES} | options).samples


def test_every_stage(xtts_folder, reference_wav, golden, backend):
    with load_speech(xtts_folder, backend=backend) as model:
        stages = record(model, model.clone(reference_wav), recipe.TEXT, CODES)
    errors = {name: error(values, golden[name]) for name, values in stages.items()}
    assert len(errors) == 7
    assert max(errors.values()) < TOLERANCE, errors


def test_the_golden_waveform_is_lively_and_not_saturated(golden):
    assert 0.1 < golden["waveform"].std() < 0.6
    assert len(set(golden["greedy codes"])) > CODES / 2
    assert error(golden["int4 waveform"], golden["waveform"]) > 0.1  # so it follows the latents


@pytest.mark.parametrize(
    ("name", "options"), [("slow waveform", {"speed": 0.8, "max_tokens": 10}), ("one code waveform", {"max_tokens": 1})]
)
def test_other_lengths(tts, golden, golden_voice, name, options):
    assert error(waveform(tts, golden_voice, **options), golden[name]) < TOLERANCE


@pytest.mark.parametrize("rate", [8000, 16000, 48000])
def test_resampling(golden, rate):
    assert error(resample(recipe.recording(0.05, rate)[:, 0], rate, 22050), golden[f"resampled {rate}"]) < 1e-4


def test_the_int4_map(tmp_path, xtts_folder, golden, golden_voice, backend):
    folder = recipe.write_int4(tmp_path, checkpoint.tensors())
    with load_speech(folder, base=xtts_folder, nibble_order="low", backend=backend, activations="float32") as model:
        stages = record(model, golden_voice, recipe.TEXT, CODES)
        prefix = model._components.prefix(
            golden_voice, model._components.add_special_tokens(golden["token ids"].tolist())
        )
    assert max(error(stages[name], golden[f"int4 {name}"]) for name in AFTER_THE_GPT) < TOLERANCE
    with load_speech(folder, nibble_order="low", backend=backend, activations="float32") as alone:
        codes, latents = alone.codes(prefix, temperature=0, max_tokens=CODES)
        with pytest.raises(NpgptError, match=r"only the GPT.*--base"):
            alone.speak("Hello.")
    assert codes == golden["int4 greedy codes"].tolist()
    assert error(latents, golden["int4 latents"]) < TOLERANCE


def test_the_tiny_int4_checkpoint_is_named_as_the_real_map_is():
    real = json.loads((Path(__file__).parents[2] / "models/weight-maps/xtts.int4_metadata.json").read_text())
    two_layers = {name for name in real if not name.startswith("gpt.h.") or int(name.split(".")[2]) < 2}
    assert set(map(recipe.int4_name, checkpoint.tensors())) - {None} == two_layers


def test_auralis_names(tmp_path, golden, golden_voice):
    gpt, rest = checkpoint.write_auralis(tmp_path)
    with load_speech(gpt, base=rest) as model:
        assert error(waveform(model, golden_voice), golden["waveform"]) < TOLERANCE
    shutil.move(rest / "xtts-v2.safetensors", gpt)
    with load_speech(gpt) as model:
        assert error(waveform(model, golden_voice), golden["waveform"]) < TOLERANCE
        with pytest.raises(NpgptError, match="no preset voices"):
            model.speak("Hello.")


def test_a_fine_tune_with_old_weight_norm_names_and_spare_tensors(tmp_path, golden, golden_voice):
    def old(name):
        return name.replace("parametrizations.weight.original0", "weight_g").replace(
            "parametrizations.weight.original1", "weight_v"
        )

    spare = "dvae.codebook.embed", "gpt.gpt_inference.lm_head.1.weight", "gpt.gpt.wte.weight", "gpt.gpt.h.0.attn.bias"
    state = checkpoint.tensors() | dict.fromkeys(spare, np.ones((3, 3), np.float32))
    folder = checkpoint.write_coqui(tmp_path, {f"xtts.{old(name)}": values for name, values in state.items()})
    with load_speech(folder) as model:
        assert error(waveform(model, golden_voice), golden["waveform"]) < TOLERANCE


@pytest.mark.parametrize(("quant", "bound"), [("int8", 0.03), ("int4", 0.3)])
def test_quantised_latents_stay_close(xtts_folder, golden, golden_voice, quant, bound):
    with load_speech(xtts_folder, quant=quant) as model:
        first = record(model, golden_voice, recipe.TEXT, 2)["latents"][0]
    assert 1e-4 < np.linalg.norm(first - golden["latents"][0]) / np.linalg.norm(first) < bound
