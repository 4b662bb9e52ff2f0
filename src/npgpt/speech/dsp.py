"""Resampling and mel spectrograms, exactly as the model's encoders met them in training."""

import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from npgpt.system.arrays import ceil_div

_ZERO_CROSSINGS = 6
_ROLL_OFF = 0.99
_BLOCK = 1 << 14  # samples resampled at once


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


def power_spectrum(samples: np.ndarray, window: np.ndarray, size: int, hop: int) -> np.ndarray:
    """Return the squared STFT of centred frames, as [frames, size / 2 + 1]."""
    frames = sliding_window_view(np.pad(samples, size // 2, mode="reflect"), size)[::hop]
    return np.abs(np.fft.rfft(frames * np.pad(window, (size - len(window)) // 2))) ** 2


def mel_filters(size: int, rate: int, bands: int, *, equal_area: bool) -> np.ndarray:
    """Return triangular filters on the HTK scale from 0 to 8 kHz, as [size / 2 + 1, bands]."""
    edges = 700 * np.expm1(np.linspace(0, math.log1p(8000 / 700), bands + 2))
    low, centre, high = edges[:-2], edges[1:-1], edges[2:]
    hertz = np.fft.rfftfreq(size, 1 / rate)[:, None]
    filters = np.maximum(0, np.minimum((hertz - low) / (centre - low), (high - hertz) / (high - centre)))
    return filters * 2 / (high - low) if equal_area else filters
