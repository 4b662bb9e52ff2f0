"""Clones a voice from a recording, with XTTS-v2's two encoders.

The conditioning latents tell the GPT how the voice speaks, and the speaker embedding tells the vocoder how it sounds.
The encoders' weights are read a layer at a time, and never kept.
"""

import math
import os

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from npgpt.architectures.xtts import VOICE_LATENTS
from npgpt.backends.numpy.ops import ACTIVATIONS
from npgpt.backends.ops import ModelDims
from npgpt.errors import InvalidRequest
from npgpt.speech.audio import read_recording
from npgpt.speech.config import MIN_REFERENCE_SECONDS, SpeechConfig
from npgpt.speech.voice import SPEAKER_SIZE, Voice
from npgpt.speech.weights import ModuleWeights
from npgpt.system.arrays import ceil_div

_LATENTS_RATE = 22050
_MEL_BANDS = 80
_ENCODER_LAYERS = 6
_PERCEIVER_LAYERS, _PERCEIVER_HEADS, _PERCEIVER_WIDTH = 2, 8, 512

_SPEAKER_RATE = 16000
_RESNET_LAYERS = (3, 32), (4, 64), (6, 128), (3, 256)  # blocks, channels

_ZERO_CROSSINGS = 6
_ROLL_OFF = 0.99
_BLOCK = 1 << 14  # samples resampled at once


def clone_voice(path: str | os.PathLike[str], weights: ModuleWeights, dims: ModelDims, config: SpeechConfig) -> Voice:
    """Read a recording, and run both encoders on it."""
    recording = read_recording(path, config.reference_seconds + 0.1)  # the resampler looks ahead
    if recording.seconds < MIN_REFERENCE_SECONDS:
        raise InvalidRequest(
            f"{path} lasts {recording.seconds:.2f} s; cloning needs {MIN_REFERENCE_SECONDS} s, "
            "and does best with 6 or more"
        )
    samples = resample(recording.samples, recording.sample_rate, _LATENTS_RATE).clip(-1, 1)
    samples = samples[: round(_LATENTS_RATE * config.reference_seconds)]
    if not samples.any():
        raise InvalidRequest(f"{path} is silent, so it has no voice to clone")
    if config.level_reference:
        samples = samples / np.abs(samples).max() * 0.75
    start = samples[: round(_LATENTS_RATE * config.conditioning_seconds)]
    latents = _conditioning_latents(weights, dims, start, config.chunk_seconds)
    samples = resample(samples, _LATENTS_RATE, _SPEAKER_RATE)
    return Voice(latents, _speaker_embedding(weights / "hifigan_decoder.speaker_encoder", samples))


def _conditioning_latents(
    weights: ModuleWeights, dims: ModelDims, samples: np.ndarray, chunk_seconds: float
) -> np.ndarray:
    """Return [32, width]: an attention encoder, then a perceiver, averaged over the recording's chunks."""
    size = round(_LATENTS_RATE * chunk_seconds)
    chunks = [samples[start : start + size] for start in range(0, len(samples), size)]
    chunks = [chunk for chunk in chunks if len(chunk) >= _LATENTS_RATE * MIN_REFERENCE_SECONDS]
    mels = [_log_mel(chunk) / weights.read("mel_stats", _MEL_BANDS) for chunk in chunks]
    frames = [_conditioning_encoder(weights / "conditioning_encoder", mel, dims) for mel in mels]
    return np.mean([_perceiver(weights / "conditioning_perceiver", each) for each in frames], axis=0)


def _log_mel(samples: np.ndarray) -> np.ndarray:
    power = _power_spectrum(samples, np.hanning(1025)[:-1], 2048, 256)
    mel = power @ _mel_filters(2048, _LATENTS_RATE, _MEL_BANDS, equal_area=True)
    return np.log(np.maximum(mel, 1e-5)).astype(np.float32)


def _attention(q: np.ndarray, k: np.ndarray, v: np.ndarray) -> np.ndarray:
    """Unmasked attention over [rows, heads, size]."""
    probs = _softmax(q.transpose(1, 0, 2) @ k.transpose(1, 2, 0) * q.shape[-1] ** -0.5, -1)
    return (probs @ v.transpose(1, 0, 2)).transpose(1, 0, 2).reshape(len(q), -1)


def _norm_groups(width: int) -> int:
    groups = 32 if width > 64 else 16 if width > 16 else 8
    while width % groups:
        groups //= 2
    return groups


def _conditioning_encoder(weights: ModuleWeights, mel: np.ndarray, dims: ModelDims) -> np.ndarray:
    frames, width = len(mel), dims.width
    x = (weights / "init").linear(mel, width, kernel=(1,))
    for index in range(_ENCODER_LAYERS):
        layer = weights / "attn" / index
        x = _standardise(x.reshape(frames, _norm_groups(width), -1), (0, 2)).reshape(frames, width)
        x = x * layer.read("norm.weight", width) + layer.read("norm.bias", width)  # the residual is normalised too
        qkv = (layer / "qkv").linear(x, 3 * width, kernel=(1,)).reshape(frames, dims.heads, 3, -1)
        x = x + (layer / "proj_out").linear(_attention(*qkv.transpose(2, 0, 1, 3)), width, kernel=(1,))
    return x


def _perceiver(weights: ModuleWeights, frames: np.ndarray) -> np.ndarray:
    width = frames.shape[1]
    x = weights.read("latents", VOICE_LATENTS, width)
    for index in range(_PERCEIVER_LAYERS):
        attention, mlp = weights / "layers" / index / 0, weights / "layers" / index / 1
        q = (attention / "to_q").linear(x, _PERCEIVER_WIDTH, bias=False).reshape(len(x), _PERCEIVER_HEADS, -1)
        kv = (attention / "to_kv").linear(np.concatenate([x, frames]), 2 * _PERCEIVER_WIDTH, bias=False)
        k, v = kv.reshape(len(kv), 2, _PERCEIVER_HEADS, -1).transpose(1, 0, 2, 3)
        x = x + (attention / "to_out").linear(_attention(q, k, v), width, bias=False)
        hidden, gate = np.split((mlp / 0).linear(x, 2 * (8 * width // 3)), 2, axis=1)
        x = x + (mlp / 2).linear(hidden * ACTIVATIONS["gelu_erf"](gate), width)
    lengths = np.maximum(np.linalg.norm(x, axis=1, keepdims=True), 1e-12)
    return x / lengths * width**0.5 * weights.read("norm.gamma", width)


def _speaker_embedding(weights: ModuleWeights, samples: np.ndarray) -> np.ndarray:
    """Return a unit vector: a ResNet over the mel spectrogram, pooled by attention."""
    emphasised = samples - 0.97 * np.concatenate([samples[1:2], samples[:-1]])
    power = _power_spectrum(emphasised, np.hamming(401)[:-1], 512, 160)
    mel = power @ _mel_filters(512, _SPEAKER_RATE, 64, equal_area=False)
    x = _standardise(np.log(mel + 1e-6), 0).T[..., None].astype(np.float32)  # [bands, frames, channels]
    x = _conv2d(weights / "conv1", x, 32) + weights.read("conv1.bias", 32)
    x = _batch_norm(weights / "bn1", np.maximum(x, 0))
    for number, (blocks, channels) in enumerate(_RESNET_LAYERS, 1):
        for index in range(blocks):
            x = _resnet_block(weights / f"layer{number}" / index, x, channels)
    pooled = _attentive_pooling(weights / "attention", x.transpose(1, 2, 0).reshape(x.shape[1], -1))
    vector = (weights / "fc").linear(pooled, SPEAKER_SIZE)
    return vector / max(np.linalg.norm(vector), 1e-12)


def _conv2d(module: ModuleWeights, x: np.ndarray, outputs: int, stride: int = 1) -> np.ndarray:
    """Apply a 3 x 3 convolution, a band at a time to bound the memory."""
    bands, frames, channels = x.shape
    weight = module.weight(outputs, channels, 3, 3).transpose(2, 3, 1, 0).reshape(-1, outputs)
    padded = np.pad(x, ((1, 1), (1, 1), (0, 0)))
    return np.stack(
        [
            np.hstack([padded[band + dy, dx : dx + frames : stride] for dy, dx in np.ndindex(3, 3)]) @ weight
            for band in range(0, bands, stride)
        ]
    )


def _batch_norm(module: ModuleWeights, x: np.ndarray) -> np.ndarray:
    mean, variance, weight, bias = (
        module.read(name, x.shape[-1]) for name in ("running_mean", "running_var", "weight", "bias")
    )
    return (x - mean) * (weight / np.sqrt(variance + 1e-5)) + bias


def _resnet_block(block: ModuleWeights, x: np.ndarray, channels: int) -> np.ndarray:
    stride = channels // x.shape[-1]  # a block that doubles the channels halves the bands and the frames
    y = _batch_norm(block / "bn1", np.maximum(_conv2d(block / "conv1", x, channels, stride), 0))
    y = _batch_norm(block / "bn2", _conv2d(block / "conv2", y, channels))
    squeezed = np.maximum((block / "se.fc.0").linear(y.mean(1).mean(0), None), 0)
    y *= 0.5 + 0.5 * np.tanh(0.5 * (block / "se.fc.2").linear(squeezed, channels))
    if stride > 1:
        x = (block / "downsample.0").linear(x[::stride, ::stride], channels, kernel=(1, 1), bias=False)
        x = _batch_norm(block / "downsample.1", x)
    return np.maximum(x + y, 0)


def _attentive_pooling(attention: ModuleWeights, x: np.ndarray) -> np.ndarray:
    """Return the weighted mean and deviation of [frames, features] over time."""
    hidden = _batch_norm(attention / 2, np.maximum((attention / 0).linear(x, None, kernel=(1,)), 0))
    probs = _softmax((attention / 3).linear(hidden, x.shape[1], kernel=(1,)), 0)
    mean = (x * probs).sum(0)
    return np.concatenate([mean, np.sqrt(np.maximum(((x - mean) ** 2 * probs).sum(0), 1e-5))])


def _softmax(scores: np.ndarray, axis: int) -> np.ndarray:
    probs = np.exp(scores - scores.max(axis, keepdims=True))
    return probs / probs.sum(axis, keepdims=True)


def _standardise(x: np.ndarray, axes: int | tuple[int, ...]) -> np.ndarray:
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 1e-5)


def resample(samples: np.ndarray, rate: int, new_rate: int) -> np.ndarray:
    """Resample with a Hann-windowed sinc, as the reference does. A better filter would give other latents."""
    if rate == new_rate:
        return samples
    cutoff = _ROLL_OFF * min(1, new_rate / rate)
    reach = math.ceil(_ZERO_CROSSINGS / cutoff)
    common = math.gcd(rate, new_rate)
    step, phases = rate // common, new_rate // common
    distances = np.arange(-reach, reach + 1) - np.arange(phases)[:, None] / phases
    crossings = np.clip(distances * cutoff, -_ZERO_CROSSINGS, _ZERO_CROSSINGS)
    filters = (np.sinc(crossings) * np.cos(crossings * np.pi / _ZERO_CROSSINGS / 2) ** 2 * cutoff).astype(np.float32)
    windows = sliding_window_view(np.pad(samples, reach), 2 * reach + 1)
    out = np.empty(ceil_div(len(samples) * phases, step), np.float32)
    for start in range(0, len(out), _BLOCK):
        nearest, phase = np.divmod(np.arange(start, min(start + _BLOCK, len(out)), dtype=np.int64) * step, phases)
        out[start : start + _BLOCK] = np.einsum("st,st->s", windows[nearest], filters[phase])
    return out


def _power_spectrum(samples: np.ndarray, window: np.ndarray, size: int, hop: int) -> np.ndarray:
    """Return the squared STFT of centred frames, as [frames, size / 2 + 1]."""
    frames = sliding_window_view(np.pad(samples, size // 2, mode="reflect"), size)[::hop]
    return np.abs(np.fft.rfft(frames * np.pad(window, (size - len(window)) // 2))) ** 2


def _mel_filters(size: int, rate: int, bands: int, *, equal_area: bool) -> np.ndarray:
    """Return triangular filters on the HTK scale from 0 to 8 kHz, as [size / 2 + 1, bands]."""
    edges = 700 * np.expm1(np.linspace(0, math.log1p(8000 / 700), bands + 2))
    low, centre, high = edges[:-2], edges[1:-1], edges[2:]
    hertz = np.fft.rfftfreq(size, 1 / rate)[:, None]
    filters = np.maximum(0, np.minimum((hertz - low) / (centre - low), (high - hertz) / (high - centre)))
    return filters * 2 / (high - low) if equal_area else filters
