import numpy as np
import pytest
import soundfile

from npgpt import Voice, load_speech
from tests.speech import checkpoint, recipe
from tests.speech.stages import GOLDEN


@pytest.fixture(scope="session")
def xtts_folder(tmp_path_factory):
    return checkpoint.write_coqui(tmp_path_factory.mktemp("xtts"))


@pytest.fixture(scope="session")
def tts(xtts_folder):
    with load_speech(xtts_folder) as model:
        yield model


@pytest.fixture(scope="session")
def golden():
    with np.load(GOLDEN / "stages.npz") as stages:
        return dict(stages)


@pytest.fixture(scope="session")
def golden_voice(golden):
    return Voice(golden["conditioning latents"], golden["speaker embedding"])


@pytest.fixture(scope="session")
def reference_wav(tmp_path_factory):
    path = tmp_path_factory.mktemp("recording") / "reference.wav"
    soundfile.write(path, recipe.recording(1.5, 44100, 2), 44100, subtype="FLOAT")
    return path
