"""The vector that tells the vocoder how a voice sounds: a ResNet over a mel spectrogram, pooled by attention."""

import numpy as np

from npgpt.speech.parts import Parts
from npgpt.speech.signal import mel_filters, power_spectrum, softmax, standardise
from npgpt.speech.voice import SPEAKER_SIZE

RATE = 16000

_LAYERS = (3, 32), (4, 64), (6, 128), (3, 256)  # blocks, channels


def speaker_vector(parts: Parts, samples: np.ndarray) -> np.ndarray:
    emphasised = samples - 0.97 * np.concatenate([samples[1:2], samples[:-1]])
    mel = power_spectrum(emphasised, np.hamming(401)[:-1], 512, 160) @ mel_filters(512, RATE, 64, equal_area=False)
    x = standardise(np.log(mel + 1e-6), 0).T[..., None].astype(np.float32)  # [bands, frames, channels] from here on
    x = _convolve(parts / "conv1", x, 32) + parts.read("conv1.bias", 32)
    x = _batch_norm(parts / "bn1", np.maximum(x, 0))
    for number, (blocks, channels) in enumerate(_LAYERS, 1):
        for index in range(blocks):
            x = _block(parts / f"layer{number}" / index, x, channels)
    vector = (parts / "fc").linear(
        _pool(parts / "attention", x.transpose(1, 2, 0).reshape(x.shape[1], -1)), SPEAKER_SIZE
    )
    return vector / max(np.linalg.norm(vector), 1e-12)


def _convolve(module: Parts, x: np.ndarray, outputs: int, stride: int = 1) -> np.ndarray:
    """3 x 3, a band at a time to bound the memory."""
    bands, frames, channels = x.shape
    weight = module.weight(outputs, channels, 3, 3).transpose(2, 3, 1, 0).reshape(-1, outputs)
    padded = np.pad(x, ((1, 1), (1, 1), (0, 0)))
    return np.stack(
        [
            np.hstack([padded[band + up, along : along + frames : stride] for up, along in np.ndindex(3, 3)]) @ weight
            for band in range(0, bands, stride)
        ]
    )


def _batch_norm(module: Parts, x: np.ndarray) -> np.ndarray:
    mean, variance, weight, bias = (
        module.read(name, x.shape[-1]) for name in ("running_mean", "running_var", "weight", "bias")
    )
    return (x - mean) * (weight / np.sqrt(variance + 1e-5)) + bias


def _block(block: Parts, x: np.ndarray, channels: int) -> np.ndarray:
    stride = channels // x.shape[-1]  # a block that doubles the channels halves the picture
    y = _batch_norm(block / "bn1", np.maximum(_convolve(block / "conv1", x, channels, stride), 0))
    y = _batch_norm(block / "bn2", _convolve(block / "conv2", y, channels))
    squeezed = np.maximum((block / "se.fc.0").linear(y.mean(1).mean(0), None), 0)
    y *= 0.5 + 0.5 * np.tanh(0.5 * (block / "se.fc.2").linear(squeezed, channels))
    if stride > 1:
        x = (block / "downsample.0").linear(x[::stride, ::stride], channels, kernel=(1, 1), bias=False)
        x = _batch_norm(block / "downsample.1", x)
    return np.maximum(x + y, 0)


def _pool(attention: Parts, x: np.ndarray) -> np.ndarray:
    """The weighted mean and deviation of [frames, features] over time."""
    hidden = _batch_norm(attention / 2, np.maximum((attention / 0).linear(x, None, kernel=(1,)), 0))
    shares = softmax((attention / 3).linear(hidden, x.shape[1], kernel=(1,)), 0)
    mean = (x * shares).sum(0)
    return np.concatenate([mean, np.sqrt(np.maximum(((x - mean) ** 2 * shares).sum(0), 1e-5))])
