import json

import numpy as np
import pytest
import soundfile
from click.testing import CliRunner

from npgpt import NpgptError, Voice
from npgpt.cli import quantize
from npgpt.cli.speak import command
from tests.speech import recipe
from tests.speech.stages import error


@pytest.fixture
def speak(xtts_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*arguments, **keywords):
        shared = "-m", xtts_folder, "--max-tokens", 9, "--seed", 5
        return CliRunner().invoke(command, list(map(str, (*shared, *arguments))), catch_exceptions=False, **keywords)

    return run


def test_text_from_an_argument_a_file_or_stdin(speak, tts, tmp_path):
    expected = tts.speak("Grüße, 2 Mal.", voice="High Voice", language="de", max_tokens=9, seed=5)
    (tmp_path / "text").write_bytes("Grüße,\r\n2 Mal.\r\n".encode("utf-16"))
    for number, source in enumerate([["Grüße, 2 Mal."], ["--text-file", "text"], []]):
        flags = "-o", f"{number}.wav", "--voice", "High Voice", "--language", "de", "--json"
        result = speak(*source, *flags, input="Grüße, 2 Mal.\n".encode("utf-8-sig"))
        assert json.loads(result.stdout)["audio_s"] == expected.seconds
        assert (tmp_path / f"{number}.wav").read_bytes() == expected.wav()


def test_text_in_another_encoding(speak, tts, tmp_path):
    data = "Grüße".encode("cp1252")
    with pytest.raises(NpgptError, match="--encoding"):
        speak("-o", "out.wav", input=data)
    speak("-o", "out.wav", "--encoding", "cp1252", input=data)
    assert (tmp_path / "out.wav").read_bytes() == tts.speak("Grüße", max_tokens=9, seed=5).wav()


@pytest.mark.parametrize("flags", [["--list-voices", "--save-voice=a"], ["--save-voice=a", "--text-file=b"]])
def test_a_flag_that_would_do_nothing_is_refused(speak, flags):
    assert f"{flags[1].partition('=')[0]} would do nothing" in speak(*flags).stderr


def test_a_saved_voice_speaks_as_its_recording_does(speak, reference_wav, tmp_path):
    speak("Hi.", "-o", "cloned.wav", "--voice", reference_wav, "--save-voice", "mine")
    speak("--voice", "mine", "--save-voice", "copy")
    speak("Hi.", "-o", "saved.wav", "--voice", "copy")
    speak("Hi.", "-o", "preset.wav")
    cloned, saved, preset = ((tmp_path / f"{name}.wav").read_bytes() for name in ("cloned", "saved", "preset"))
    assert cloned == saved != preset


@pytest.mark.parametrize(("flags", "name"), [((), "Low Voice"), (("--voice", "High Voice"), "High Voice")])
def test_a_preset_can_be_saved(speak, flags, name):
    speak(*flags, "--save-voice", "mine")
    expected = recipe.preset(name, 128)["gpt_cond_latent"][0]
    np.testing.assert_array_equal(Voice.load("mine").latents, expected)


def test_listing_voices(speak):
    assert speak("--list-voices").stdout.splitlines() == list(recipe.PRESETS)


def test_an_output_is_required(speak):
    assert "-o OUT.wav" in speak("Hi.").stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["Hi.", "--voice", "Nobody"], "unknown voice"),
        (["Hi.", "--voice", "absent.wav"], "can't read absent.wav"),
        (["Hi.", "--language", "zh-cn"], "Chinese"),
        (["Hi.", "-o", "absent/out.wav"], "can't write"),
        ([""], "no words"),
    ],
)
def test_an_error_leaves_no_file(speak, tmp_path, arguments, cause):
    with pytest.raises(NpgptError, match=cause):
        speak("-o", "out.wav", *arguments)
    assert not list(tmp_path.iterdir())


def test_a_quantised_folder_speaks_with_a_base(speak, xtts_folder, tmp_path):
    arguments = [str(xtts_folder), "-o", "small", "--quant", "int8"]
    assert CliRunner().invoke(quantize.command, arguments, catch_exceptions=False).exit_code == 0
    with pytest.raises(NpgptError, match="--base"):
        speak("Hi.", "-o", "out.wav", "-m", "small")
    speak("Hi.", "-o", "out.wav", "-m", "small", "--base", xtts_folder, "--max-tokens", 1)
    speak("Hi.", "-o", "exact.wav", "--max-tokens", 1)
    small, exact = (soundfile.read(tmp_path / name)[0] for name in ("out.wav", "exact.wav"))
    assert 0 < error(small, exact) < 0.1
