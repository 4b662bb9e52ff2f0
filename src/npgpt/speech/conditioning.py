"""The latents that tell the GPT how a voice speaks: an attention encoder over a mel spectrogram, then a perceiver."""

import numpy as np

from npgpt.architectures.xtts import VOICE_LATENTS
from npgpt.backends.numpy.ops import ACTIVATIONS
from npgpt.backends.ops import ModelDims
from npgpt.speech.parts import Parts
from npgpt.speech.signal import mel_filters, power_spectrum, softmax, standardise

RATE = 22050
SHORTEST_SECONDS = 0.33

_BANDS = 80
_ENCODER_LAYERS = 6
_PERCEIVER_LAYERS, _PERCEIVER_HEADS, _PERCEIVER_WIDTH = 2, 8, 512


def voice_latents(parts: Parts, dims: ModelDims, samples: np.ndarray, chunk_seconds: float) -> np.ndarray:
    """[32, width]: the mean over the recording's chunks."""
    size = round(RATE * chunk_seconds)
    chunks = [samples[start : start + size] for start in range(0, len(samples), size)]
    mels = [_mel(chunk) / parts.read("mel_stats", _BANDS) for chunk in chunks if len(chunk) >= RATE * SHORTEST_SECONDS]
    frames = [_encode(parts / "conditioning_encoder", mel, dims) for mel in mels]
    return np.mean([_perceive(parts / "conditioning_perceiver", each) for each in frames], axis=0)


def _mel(samples: np.ndarray) -> np.ndarray:
    power = power_spectrum(samples, np.hanning(1025)[:-1], 2048, 256)
    return np.log(np.maximum(power @ mel_filters(2048, RATE, _BANDS, equal_area=True), 1e-5)).astype(np.float32)


def _attend(q: np.ndarray, k: np.ndarray, v: np.ndarray) -> np.ndarray:
    """Unmasked attention over [rows, heads, size]."""
    shares = softmax(q.transpose(1, 0, 2) @ k.transpose(1, 2, 0) * q.shape[-1] ** -0.5, -1)
    return (shares @ v.transpose(1, 0, 2)).transpose(1, 0, 2).reshape(len(q), -1)


def _norm_groups(width: int) -> int:
    groups = 32 if width > 64 else 16 if width > 16 else 8
    while width % groups:
        groups //= 2
    return groups


def _encode(parts: Parts, mel: np.ndarray, dims: ModelDims) -> np.ndarray:
    frames, width = len(mel), dims.width
    x = (parts / "init").linear(mel, width, kernel=(1,))
    for index in range(_ENCODER_LAYERS):
        layer = parts / "attn" / index
        x = standardise(x.reshape(frames, _norm_groups(width), -1), (0, 2)).reshape(frames, width)
        x = x * layer.read("norm.weight", width) + layer.read("norm.bias", width)  # the residual is normalised too
        qkv = (layer / "qkv").linear(x, 3 * width, kernel=(1,)).reshape(frames, dims.heads, 3, -1)
        x = x + (layer / "proj_out").linear(_attend(*qkv.transpose(2, 0, 1, 3)), width, kernel=(1,))
    return x


def _perceive(parts: Parts, frames: np.ndarray) -> np.ndarray:
    width = frames.shape[1]
    x = parts.read("latents", VOICE_LATENTS, width)
    for index in range(_PERCEIVER_LAYERS):
        attention, mlp = parts / "layers" / index / 0, parts / "layers" / index / 1
        q = (attention / "to_q").linear(x, _PERCEIVER_WIDTH, bias=False).reshape(len(x), _PERCEIVER_HEADS, -1)
        kv = (attention / "to_kv").linear(np.concatenate([x, frames]), 2 * _PERCEIVER_WIDTH, bias=False)
        k, v = kv.reshape(len(kv), 2, _PERCEIVER_HEADS, -1).transpose(1, 0, 2, 3)
        x = x + (attention / "to_out").linear(_attend(q, k, v), width, bias=False)
        hidden, gate = np.split((mlp / 0).linear(x, 2 * (8 * width // 3)), 2, axis=1)
        x = x + (mlp / 2).linear(hidden * ACTIVATIONS["gelu_erf"](gate), width)
    return (
        x / np.maximum(np.linalg.norm(x, axis=1, keepdims=True), 1e-12) * width**0.5 * parts.read("norm.gamma", width)
    )
