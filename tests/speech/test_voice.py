import io
import wave
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile
from safetensors.numpy import save_file

from npgpt import Audio, NpgptError, Voice
from npgpt.errors import BadCheckpoint
from npgpt.speech.audio import encode
from npgpt.speech.voice import Presets
from tests.speech import recipe
from tests.speech.stages import GOLDEN
from tests.support.torch_writer import write_torch


def test_a_voice_file_of_version_1_loads_and_is_written_the_same(tmp_path):
    voice = Voice.load(GOLDEN / "version-1.voice")
    np.testing.assert_array_equal(voice.latents, recipe.noise("latents", (32, 4)))
    np.testing.assert_array_equal(voice.speaker, recipe.noise("speaker", (512,)))
    voice.save(tmp_path / "again")
    assert (tmp_path / "again").read_bytes() == (GOLDEN / "version-1.voice").read_bytes()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"npgpt_voice": np.array([2])}, "another version"),
        ({"speaker": np.ones(5)}, r"not speaker \[5\]"),
        ({"latents": np.full((32, 4), np.inf)}, "finite"),
        ({"speaker": np.full(512, 1e300)}, "finite"),
        (None, "not a voice"),
    ],
)
def test_bad_voice_files(tmp_path, change, cause):
    path = tmp_path / "bad.voice"
    path.write_bytes((GOLDEN / "version-1.voice").read_bytes()[:-9])
    if change:
        save_file({"npgpt_voice": np.array([1]), "latents": np.ones((32, 4)), "speaker": np.ones(512)} | change, path)
    with pytest.raises(NpgptError, match=cause):
        Voice.load(path)


@pytest.mark.parametrize(("entry", "cause"), [(3, "no gpt_cond_latent"), (recipe.preset("a", 64), "shape")])
def test_bad_presets(tmp_path, entry, cause):
    write_torch(tmp_path / "speakers_xtts.pth", {"a": entry})
    with pytest.raises(BadCheckpoint, match=cause):
        Presets([SimpleNamespace(folder=tmp_path)], 128).get("a")


@pytest.mark.parametrize(("name", "rate", "channels"), [("a.flac", 8000, 1), ("a.ogg", 48000, 2), ("a.wav", 44101, 1)])
def test_cloning_from_other_rates_and_formats(tts, tmp_path, name, rate, channels):
    soundfile.write(tmp_path / name, recipe.recording(0.34, rate, channels), rate)
    voice = tts.clone(tmp_path / name)
    assert voice.latents.shape == (32, 128)
    assert np.linalg.norm(voice.speaker) == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize(
    ("samples", "rate", "cause"),
    [
        (np.ones(800), 8000, "lasts 0.10 s"),
        (np.ones(0), 8000, "lasts 0.00 s"),
        (np.zeros(8000), 8000, "silent"),
        (np.full(8000, np.nan), 8000, "NaN"),
        (np.ones(8000), 10, "10 samples a second"),
    ],
)
def test_recordings_that_are_refused(tts, tmp_path, samples, rate, cause):
    soundfile.write(tmp_path / "bad.wav", samples, rate, subtype="FLOAT")
    with pytest.raises(NpgptError, match=cause):
        tts.clone(tmp_path / "bad.wav")


@pytest.mark.parametrize(("name", "cause"), [("config.json", "not a recording"), ("absent.wav", "can't read")])
def test_files_that_are_no_recording(tts, name, cause):
    with pytest.raises(NpgptError, match=cause):
        tts.clone(GOLDEN / name)


def test_wav_is_16_bit_mono():
    with wave.open(io.BytesIO(Audio(np.array([0, 0.5, -1, 2], np.float32), 24000).wav())) as file:
        assert file.getparams()[:4] == (1, 2, 24000, 4)
        assert np.frombuffer(file.readframes(4), "<i2").tolist() == [0, 16384, -32767, 32767]


@pytest.mark.parametrize("format", ["flac", "mp3", "ogg", "opus"])
def test_compressed_formats_hold_the_sound(format):
    samples = recipe.recording(1, 24000)[:, 0]
    decoded, rate = soundfile.read(io.BytesIO(encode(Audio(samples, 24000), format)))
    assert rate == 24000
    assert np.corrcoef(decoded, samples)[0, 1] > 0.95
