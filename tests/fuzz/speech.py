"""Targets for recordings, voices, a speech model's own files, and text to speak."""

import json

import numpy as np
import soundfile

import npgpt
from npgpt.api.openai.bodies import SpeechBody
from npgpt.architectures import build_architecture
from npgpt.checkpoints.locating import locate
from npgpt.speech.audio import read_recording
from npgpt.speech.config import SpeechConfig
from npgpt.speech.languages import LANGUAGES
from npgpt.speech.tokenizer import SpeechTokenizer
from npgpt.speech.voice import Presets
from npgpt.system.files import decode_json
from npgpt.text.tokenizer import Tokenizer
from tests.fuzz.model_files import pickle_of
from tests.fuzz.target import in_memory, of_text, table_of, whole
from tests.speech import recipe
from tests.speech.stages import GOLDEN
from tests.support.torch_writer import write_torch

TEXT = 'Dr. A paid $1,234.50, R$25,90 & 3,141 € (12%) on 01/02/2024 at 9:05, the 21st; "-7.5" [fr]. 3º!'


def voice(folder, _):
    path = folder / "voice.safetensors"
    npgpt.Voice(np.ones((32, 2), np.float32), np.ones(512, np.float32)).save(path)
    return table_of(path, lambda: npgpt.Voice.load(path))


def recording(ending):
    def build(folder, _):
        path = folder / f"recording.{ending}"
        soundfile.write(path, recipe.recording(0.005, 8000, 2), 8000)
        return whole(path, lambda: read_recording(path, 1))

    return build


def presets(folder, _):
    (folder / "config.json").write_bytes((GOLDEN / "config.json").read_bytes())
    write_torch(path := folder / "speakers_xtts.pth", {"Ann": recipe.preset("Ann", 4)})
    return pickle_of(path, lambda: Presets([locate(folder)], width=None).get(None))


def config(*_):
    def use(data):
        if not isinstance(values := decode_json(data, "config.json"), dict):
            raise npgpt.NpgptError("no object")
        SpeechConfig(values)
        build_architecture({"model_type": "xtts"} | values)

    return in_memory((GOLDEN / "config.json").read_bytes(), use)


def spoken(language):
    def build(*_):
        tokenizer = SpeechTokenizer(Tokenizer((GOLDEN / "vocab.json").read_text("utf-8")), 402)
        return of_text(TEXT, lambda text: tokenizer.encode(text, language))

    return build


_BODY = {"model": "tts", "input": "Hi", "voice": "Ann", "speed": 1.5, "response_format": "wav", "language": "en"}
SPEECH_FILES = {
    "voice": voice,
    **{f"recording-{ending}": recording(ending) for ending in ("wav", "flac")},
    "presets": presets,
    "speech-config": config,
    "speech-body": lambda *_: in_memory(json.dumps(_BODY).encode(), SpeechBody.parse),
}
SPEECH_TEXT = {f"spoken-{code}": spoken(language) for code, language in LANGUAGES.items()}
