import numpy as np
import pytest

from npgpt.speech.vocoder import NumpyConvolver, VocoderStream
from tests.speech.stages import TOLERANCE, error


def vocode(tts, convolver, golden, cuts, speed=1.0):
    utterance = VocoderStream(tts._components.vocoder, convolver, golden["speaker embedding"], speed)
    *early, last = np.split(golden["latents"], cuts)
    return np.concatenate([*(utterance(piece, False) for piece in early), utterance(last, True)])


@pytest.mark.parametrize("cuts", [[], range(1, 20), [0, 3, 3, 19, 20]])
def test_the_waveform_does_not_depend_on_how_the_latents_arrive(tts, golden, cuts):
    assert error(vocode(tts, NumpyConvolver(), golden, cuts), golden["waveform"]) < TOLERANCE


@pytest.mark.parametrize("speed", [0.3, 0.93, 0.99, 1.01, 1.7, 4])
def test_pieces_give_the_same_bits_at_any_speed(tts, golden, speed):
    whole = vocode(tts, tts._convolver, golden, [], speed)
    assert len(whole) == pytest.approx(len(golden["waveform"]) / speed, abs=1400)
    np.testing.assert_array_equal(vocode(tts, tts._convolver, golden, range(1, 20), speed), whole)
