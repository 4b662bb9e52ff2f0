"""Text to speech with XTTS-v2: text -> audio codes and their latents -> waveform."""

from npgpt.speech.audio import Audio
from npgpt.speech.loading import load_speech
from npgpt.speech.model import SpeechModel
from npgpt.speech.voice import Voice

__all__ = ["Audio", "SpeechModel", "Voice", "load_speech"]
