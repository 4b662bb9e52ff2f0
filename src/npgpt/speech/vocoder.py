"""The HiFi-GAN vocoder, which turns the GPT's latents and a speaker embedding into samples as they arrive.

Its layers stream over float32 [frames, channels]. Each takes the next piece of its input, and returns all the output
that later input can't change. It keeps the few frames that it will need again, so nothing is computed twice, and the
result is that of the whole signal at once. `last` ends the signal.
"""

import math
from dataclasses import replace

import numpy as np

from npgpt.backends.native.convolver import NativeConvolver
from npgpt.backends.numpy import ops
from npgpt.speech.config import INTERPOLATION_FACTORS
from npgpt.speech.voice import SPEAKER_SIZE
from npgpt.speech.weights import ModuleWeights
from npgpt.system.arrays import round_up
from npgpt.weights.format import TILE
from npgpt.weights.matrix import Matrix
from npgpt.weights.projection import Projection

_STRIDES = 8, 8, 2, 2  # 256 samples a frame
_KERNELS = 3, 7, 11
_DILATIONS = 1, 3, 5
_OUTER_KERNEL = 7


class NumpyConvolver:
    def convolve(
        self,
        x: np.ndarray,
        projection: Projection,
        taps: int,
        dilation: int,
        out: np.ndarray,
        add: np.ndarray | None = None,
    ) -> None:
        """Set out[t] to the projection of (x[t], x[t + dilation], ...) side by side, plus add[t]."""
        y = ops.project(np.hstack([x[tap * dilation :][: len(out)] for tap in range(taps)]), projection)
        out[:, : y.shape[1]] = y if add is None else y + add[:, : y.shape[1]]

    def close(self) -> None:
        pass


Convolver = NumpyConvolver | NativeConvolver


class _Conv1d:
    """A leaky ReLU, then a convolution padded with zeros."""

    def __init__(
        self, weight: np.ndarray, bias: np.ndarray | None = None, *, dilation: int = 1, slope: float = 0.1
    ) -> None:
        self.outputs, self.channels, self.taps = weight.shape
        self.dilation, self.slope = dilation, np.float32(slope)
        rows = weight.transpose(0, 2, 1).reshape(len(weight), -1)  # one tap's channels after another's
        self._projection = Projection((Matrix.of_floats(rows),), bias)

    def projection(self, speaker: np.ndarray) -> Projection:
        return self._projection


class _SpeakerConv1d(_Conv1d):
    """The same, with a bias that depends on the speaker."""

    def __init__(self, weight: np.ndarray, bias: np.ndarray, condition: ModuleWeights, slope: float = 0.1) -> None:
        super().__init__(weight, slope=slope)
        self._bias = bias + condition.read("bias", len(bias))
        self._speaker_weight = condition.weight(len(bias), SPEAKER_SIZE, 1)[..., 0]

    def projection(self, speaker: np.ndarray) -> Projection:
        bias = self._bias + np.einsum("cs,s->c", self._speaker_weight, speaker)  # BLAS would wake its own threads
        return replace(self._projection, bias=np.resize(bias, self.outputs))


_ResBlock = tuple[tuple[_Conv1d, _Conv1d], ...]  # each pair's output is added to its input


class _Interpolation:
    """Linear interpolation in time, as torch does it: with float32 positions, and not at all if the length stays."""

    def __init__(self, factor: float, channels: int) -> None:
        self._factor, self._held = factor, np.empty((0, channels), np.float32)
        self._frames_in = self._frames_out = 0

    def __call__(self, x: np.ndarray, last: bool) -> np.ndarray:
        if self._factor == 1:
            return x
        held = self._held = np.concatenate([self._held, x])
        self._frames_in += len(x)
        length = math.floor(self._frames_in * self._factor)
        if length == self._frames_in:
            return held if last else held[:0]
        centres = np.arange(self._frames_out, length, dtype=np.float32) + 0.5
        positions = np.maximum(centres * np.float32(1 / self._factor) - 0.5, 0) - (self._frames_in - len(held))
        if not last:
            positions = positions[positions < len(held) - 1]
        before, fraction = positions.astype(int), (positions % 1)[:, None]
        if len(before):
            self._frames_out, self._held = self._frames_out + len(before), held[before[-1] :]
        return held[before] * (1 - fraction) + held[np.minimum(before + 1, len(held) - 1)] * fraction


def _two_taps(weight: np.ndarray, stride: int) -> np.ndarray:
    """Lay a transposed convolution's [inputs, channels, 2 x stride] out as [stride x channels, inputs, 2].

    Two neighbouring frames settle the `stride` outputs between their centres, so it is a convolution of two taps with
    those outputs side by side. The earlier of the two frames meets the second half of the kernel.
    """
    inputs, channels, _ = weight.shape
    return weight.reshape(inputs, channels, 2, stride)[:, :, ::-1].transpose(3, 1, 0, 2).reshape(-1, inputs, 2)


def _read_block(block: ModuleWeights, channels: int, kernel: int) -> _ResBlock:
    def read(module: ModuleWeights, dilation: int = 1) -> _Conv1d:
        return _Conv1d(module.weight(channels, channels, kernel), module.read("bias", channels), dilation=dilation)

    return tuple((read(block / "convs1" / n, each), read(block / "convs2" / n)) for n, each in enumerate(_DILATIONS))


class Vocoder:
    """The vocoder's layers. A stage sums its blocks, and the division for their mean is folded into the next layer."""

    def __init__(self, weights: ModuleWeights, width: int) -> None:
        self.width = width
        weight = (weights / "conv_pre").weight(None, width, _OUTER_KERNEL)
        channels = len(weight)
        self.first = _SpeakerConv1d(weight, weights.read("conv_pre.bias", channels), weights / "cond_layer", slope=1)
        self.stages = []
        for index, stride in enumerate(_STRIDES):
            up, condition = weights / "ups" / index, weights / "conds" / index
            weight = up.weight(channels, channels // 2, 2 * stride) / (len(_KERNELS) if index else 1)
            channels //= 2
            upsampling = _SpeakerConv1d(_two_taps(weight, stride), up.read("bias", channels), condition)
            numbered = enumerate(_KERNELS, index * len(_KERNELS))
            blocks = [_read_block(weights / "resblocks" / number, channels, kernel) for number, kernel in numbered]
            self.stages.append((upsampling, stride, blocks))
        self.last = _Conv1d((weights / "conv_post").weight(1, channels, _OUTER_KERNEL) / len(_KERNELS), slope=0.01)


class VocoderStream:
    """One pass through the vocoder: give it latents as they come, and it returns the samples that are ready."""

    def __init__(self, vocoder: Vocoder, convolver: Convolver, speaker: np.ndarray, speed: float) -> None:
        self._vocoder, self._convolver, self._speaker = vocoder, convolver, speaker
        self._interpolations = [_Interpolation(factor, vocoder.width) for factor in (1 / speed, *INTERPOLATION_FACTORS)]
        self._tails: dict[_Conv1d, np.ndarray] = {}  # the inputs that each will need again
        self._delayed: dict[_Conv1d | _ResBlock, np.ndarray] = {}
        self._begun: set[_Conv1d] = set()  # the upsamplings that have given output

    def __call__(self, x: np.ndarray, last: bool) -> np.ndarray:
        for interpolation in self._interpolations:
            x = interpolation(x, last)
        x = self._convolve(self._vocoder.first, x, last)
        for upsampling, stride, (*quicker, slowest) in self._vocoder.stages:
            upsampled = self._upsample(upsampling, stride, x, last)
            x = self._block(slowest, upsampled, last)
            for block in quicker:
                x += self._delay(block, self._block(block, upsampled, last), len(x))
        return np.tanh(self._convolve(self._vocoder.last, x, last)[:, 0])

    def _block(self, block: _ResBlock, x: np.ndarray, last: bool) -> np.ndarray:
        for first, second in block:
            x = self._convolve(second, self._convolve(first, x, last), last, add=x)
        return x

    def _upsample(self, conv: _Conv1d, stride: int, x: np.ndarray, last: bool) -> np.ndarray:
        y = self._convolve(conv, x, last)[:, : conv.outputs].reshape(-1, conv.outputs // stride)
        if len(y):  # half a stride sticks out at each end of the signal
            y = y[0 if conv in self._begun else stride // 2 : len(y) - last * stride // 2]
            self._begun.add(conv)
        return np.pad(y, ((0, 0), (0, -y.shape[1] % TILE))) if y.shape[1] % TILE else y

    def _convolve(self, conv: _Conv1d, x: np.ndarray, last: bool, add: np.ndarray | None = None) -> np.ndarray:
        """The output's columns are rounded up to a whole tile. `add` is a residual, which may run ahead of `x`."""
        padding = np.zeros((conv.taps // 2 * conv.dilation, conv.channels), np.float32)
        x, tail = x[:, : conv.channels], self._tails.get(conv, padding)
        window = np.empty((len(tail) + len(x) + last * len(padding), conv.channels), np.float32)
        fresh = window[len(tail) : len(tail) + len(x)]
        window[: len(tail)], window[len(tail) + len(x) :] = tail, 0
        np.maximum(np.multiply(x, conv.slope, out=fresh), x, out=fresh)
        frames = max(0, len(window) - (conv.taps - 1) * conv.dilation)
        self._tails[conv] = window[frames:].copy()
        if add is not None:
            add = self._delay(conv, add, frames)
        out = np.empty((frames, round_up(conv.outputs, TILE)), np.float32)
        out[:, conv.outputs :] = 0
        if frames:
            self._convolver.convolve(window, conv.projection(self._speaker), conv.taps, conv.dilation, out, add)
        return out

    def _delay(self, branch: _Conv1d | _ResBlock, x: np.ndarray, frames: int) -> np.ndarray:
        """Hold a branch back to the `frames` that a slower one has given."""
        if branch in self._delayed:
            x = np.concatenate([self._delayed[branch], x])
        self._delayed[branch] = x[frames:].copy()
        return x[:frames]
