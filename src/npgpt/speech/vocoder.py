"""HiFi-GAN: from the GPT's latents and a speaker vector to samples."""

from dataclasses import dataclass, replace

import numpy as np

from npgpt.speech.parts import Parts
from npgpt.speech.settings import STRETCHES
from npgpt.speech.streams import Convolution, Convolver, Delay, Stretch, Upsampling
from npgpt.speech.voice import SPEAKER_SIZE
from npgpt.weights.matrix import FORMATS, Matrix
from npgpt.weights.projection import Projection

_STRIDES = 8, 8, 2, 2  # 256 samples a frame
_KERNELS = 3, 7, 11
_DILATIONS = 1, 3, 5
_OUTER_KERNEL = 7


@dataclass(frozen=True)
class _Conditioned:
    """A convolution whose bias depends on the speaker."""

    projection: Projection
    speaker_weight: np.ndarray  # [channels, speaker]
    bias: np.ndarray  # [channels]

    @classmethod
    def read(cls, weight: np.ndarray, module: Parts, condition: Parts, channels: int) -> "_Conditioned":
        bias = module.read("bias", channels) + condition.read("bias", channels)
        return cls(_pack(weight), condition.weight(channels, SPEAKER_SIZE, 1)[..., 0], bias)

    def given(self, speaker: np.ndarray) -> Projection:
        bias = self.bias + np.einsum("cs,s->c", self.speaker_weight, speaker)  # BLAS would wake its own threads
        return replace(self.projection, bias=np.resize(bias, self.projection.parts[0].rows))


def _pack(weight: np.ndarray, bias: np.ndarray | None = None) -> Projection:
    """[outputs, channels, taps] as a matrix with one tap's channels after another's."""
    rows = weight.transpose(0, 2, 1).reshape(len(weight), -1)
    matrix = Matrix.empty(FORMATS["float32"], *rows.shape)
    matrix.write(0, rows)
    return Projection((matrix,), bias)


def _two_taps(weight: np.ndarray, stride: int) -> np.ndarray:
    """[inputs, channels, 2 x stride], transposed, as [stride x channels, inputs, 2]. The earlier frame has the end."""
    inputs, channels, _ = weight.shape
    return weight.reshape(inputs, channels, 2, stride)[:, :, ::-1].transpose(3, 1, 0, 2).reshape(-1, inputs, 2)


def _read_block(block: Parts, channels: int, kernel: int) -> list[tuple[Projection, Projection]]:
    def read(module: Parts) -> Projection:
        return _pack(module.weight(channels, channels, kernel), module.read("bias", channels))

    return [(read(block / "convs1" / step), read(block / "convs2" / step)) for step in range(len(_DILATIONS))]


class Vocoder:
    """The weights. A stage hands on the sum of its blocks: the next layer has their mean's division folded in."""

    def __init__(self, parts: Parts, width: int) -> None:
        self.width = width
        weight = (parts / "conv_pre").weight(None, width, _OUTER_KERNEL)
        channels = len(weight)
        self.first = _Conditioned.read(weight, parts / "conv_pre", parts / "cond_layer", channels)
        self.stages = []
        for index, stride in enumerate(_STRIDES):
            up = parts / "ups" / index
            weight = up.weight(channels, channels // 2, 2 * stride) / (len(_KERNELS) if index else 1)
            channels //= 2
            upsampling = _Conditioned.read(_two_taps(weight, stride), up, parts / "conds" / index, channels)
            numbered = enumerate(_KERNELS, index * len(_KERNELS))
            blocks = [_read_block(parts / "resblocks" / number, channels, kernel) for number, kernel in numbered]
            self.stages.append((upsampling, blocks))
        self.last = _pack((parts / "conv_post").weight(1, channels, _OUTER_KERNEL) / len(_KERNELS))


class _Block:
    def __init__(self, convolver: Convolver, steps: list[tuple[Projection, Projection]], kernel: int) -> None:
        self._steps = [
            (Convolution(convolver, first, kernel, dilation=dilation), Convolution(convolver, second, kernel))
            for (first, second), dilation in zip(steps, _DILATIONS, strict=True)
        ]
        self.delay = Delay()

    def __call__(self, x: np.ndarray, last: bool) -> np.ndarray:
        for first, second in self._steps:
            x = second(first(x, last), last, add=x)
        return x


class Utterance:
    """One pass through the vocoder: give it latents as they come, and it returns the samples that they settle."""

    def __init__(self, vocoder: Vocoder, convolver: Convolver, speaker: np.ndarray, speed: float) -> None:
        self._stretches = [Stretch(factor, vocoder.width) for factor in (1 / speed, *STRETCHES)]
        self._first = Convolution(convolver, vocoder.first.given(speaker), _OUTER_KERNEL, slope=1)
        self._stages = [
            (
                Upsampling(convolver, upsampling.given(speaker), stride),
                [_Block(convolver, steps, kernel) for steps, kernel in zip(blocks, _KERNELS, strict=True)],
            )
            for (upsampling, blocks), stride in zip(vocoder.stages, _STRIDES, strict=True)
        ]
        self._last = Convolution(convolver, vocoder.last, _OUTER_KERNEL, slope=0.01)

    def __call__(self, x: np.ndarray, last: bool) -> np.ndarray:
        for stretch in self._stretches:
            x = stretch(x, last)
        x = self._first(x, last)
        for upsampling, (*quicker, slowest) in self._stages:
            upsampled = upsampling(x, last)
            x = slowest(upsampled, last)
            for block in quicker:
                x += block.delay(block(upsampled, last), len(x))
        return np.tanh(self._last(x, last)[:, 0])
