"""Layers over a signal that arrives in pieces, as float32 [frames, channels].

Each takes the next piece, and gives all the output that is settled so far. It keeps the few frames that it will need
again, so nothing is computed twice, and the result is that of the whole signal at once. `last` ends the signal.
"""

import math
from typing import Protocol

import numpy as np

from npgpt.backends.numpy import ops
from npgpt.system.arrays import round_up
from npgpt.weights.matrix import TILE
from npgpt.weights.projection import Projection


class Convolver(Protocol):
    def convolve(
        self,
        x: np.ndarray,
        projection: Projection,
        taps: int,
        dilation: int,
        out: np.ndarray,
        add: np.ndarray | None = None,
    ) -> None:
        """out[t] = projection of (x[t], x[t + dilation], ...) side by side, plus add[t]"""

    def close(self) -> None: ...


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
        y = ops.project(np.hstack([x[tap * dilation :][: len(out)] for tap in range(taps)]), projection)
        out[:, : y.shape[1]] = y if add is None else y + add[:, : y.shape[1]]

    def close(self) -> None:
        pass


class Delay:
    """Holds a branch back until a slower one has caught up."""

    def __init__(self) -> None:
        self._held: np.ndarray | None = None

    def __call__(self, x: np.ndarray, frames: int) -> np.ndarray:
        if self._held is not None:
            x = np.concatenate([self._held, x])
        self._held = x[frames:].copy()
        return x[:frames]


class Convolution:
    """A leaky ReLU, then a convolution padded with zeros. Its output's columns are rounded up to a whole tile."""

    def __init__(
        self, convolver: Convolver, projection: Projection, taps: int, *, dilation: int = 1, slope: float = 0.1
    ) -> None:
        self._convolver, self._projection = convolver, projection
        self._taps, self._dilation, self._slope = taps, dilation, np.float32(slope)
        self._padding = taps // 2 * dilation
        self._channels, self.outputs = projection.parts[0].columns // taps, projection.parts[0].rows
        self._tail = np.zeros((self._padding, self._channels), np.float32)
        self._residual = Delay()

    def __call__(self, x: np.ndarray, last: bool, add: np.ndarray | None = None) -> np.ndarray:
        """`add` is the next piece of a signal to add to the output. It may run ahead of `x`."""
        x, start = x[:, : self._channels], len(self._tail)
        window = np.empty((start + len(x) + last * self._padding, self._channels), np.float32)
        fresh = window[start : start + len(x)]
        window[:start], window[start + len(x) :] = self._tail, 0
        np.maximum(np.multiply(x, self._slope, out=fresh), x, out=fresh)
        frames = max(0, len(window) - (self._taps - 1) * self._dilation)
        self._tail = window[frames:].copy()
        if add is not None:
            add = self._residual(add, frames)
        out = np.empty((frames, round_up(self.outputs, TILE)), np.float32)
        out[:, self.outputs :] = 0
        if frames:
            self._convolver.convolve(window, self._projection, self._taps, self._dilation, out, add)
        return out


class Upsampling:
    """A transposed convolution whose kernel is twice its stride.

    Two neighbouring frames settle the `stride` outputs between their centres, so it is a convolution of two taps with
    those outputs side by side. Half a stride sticks out at each end of the signal.
    """

    def __init__(self, convolver: Convolver, projection: Projection, stride: int) -> None:
        self._convolution, self._stride = Convolution(convolver, projection, 2), stride
        self._spare = stride // 2

    def __call__(self, x: np.ndarray, last: bool) -> np.ndarray:
        outputs = self._convolution.outputs
        y = self._convolution(x, last)[:, :outputs].reshape(-1, outputs // self._stride)
        if len(y):
            y, self._spare = y[self._spare : len(y) - last * self._stride // 2], 0
        return np.pad(y, ((0, 0), (0, -y.shape[1] % TILE))) if y.shape[1] % TILE else y


class Stretch:
    """Linear interpolation in time, as torch does it: with float32 positions, and not at all if the length stays."""

    def __init__(self, factor: float, channels: int) -> None:
        self._factor, self._held = factor, np.empty((0, channels), np.float32)
        self._taken = self._given = 0

    def __call__(self, x: np.ndarray, last: bool) -> np.ndarray:
        if self._factor == 1:
            return x
        held = self._held = np.concatenate([self._held, x])
        self._taken += len(x)
        length = math.floor(self._taken * self._factor)
        if length == self._taken:
            return held if last else held[:0]
        centres = np.arange(self._given, length, dtype=np.float32) + 0.5
        positions = np.maximum(centres * np.float32(1 / self._factor) - 0.5, 0) - (self._taken - len(held))
        if not last:
            positions = positions[positions < len(held) - 1]
        before, share = positions.astype(int), (positions % 1)[:, None]
        if len(before):
            self._given, self._held = self._given + len(before), held[before[-1] :]
        return held[before] * (1 - share) + held[np.minimum(before + 1, len(held) - 1)] * share
