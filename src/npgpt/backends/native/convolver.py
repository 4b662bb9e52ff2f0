"""One-dimensional convolutions, as the float matmul over shifted rows."""

import os
import threading

import numpy as np

from npgpt.backends.native.matmuls import FLOAT_TILE_TOKENS
from npgpt.backends.native.plan import Call, fixed_count
from npgpt.backends.native.team import Team
from npgpt.kernels import calls, library
from npgpt.kernels.registry import MATMUL
from npgpt.system.arrays import round_up
from npgpt.weights.format import FLOAT32, TILE
from npgpt.weights.projection import Projection

_KERNEL = MATMUL.variant(FLOAT32)
_FRAMES = 120  # in a chunk: a multiple of every kernel set's tile


class NativeConvolver:
    def __init__(self, threads: int, progress: bool = False) -> None:
        self._team = Team(threads, _FRAMES * TILE)
        library.addresses(self._team.kernel_set, [_KERNEL], progress)  # now, and not in the middle of a sentence
        self._locks: dict[int, threading.Lock] = {}  # by process: a forked child must not wait for its parent's

    def convolve(
        self,
        x: np.ndarray,
        projection: Projection,
        taps: int,
        dilation: int,
        out: np.ndarray,
        add: np.ndarray | None = None,
    ) -> None:
        """out[t] = concat(x[t + j * dilation] for j in range(taps)) @ weights.T + bias + add[t]

        `out` and `add`, which may be the same array, have the outputs rounded up to a tile as their width.
        """
        (matrix,), (frames, width) = projection.parts, out.shape
        added = out if add is None else add
        if (
            matrix.format != FLOAT32
            or (width, added.shape) != (round_up(matrix.rows, TILE), out.shape)
            or (len(x), taps * x.shape[1]) != (frames + (taps - 1) * dilation, matrix.columns)
            or any(each.dtype != np.float32 or not each[:1].flags.c_contiguous for each in (x, out, added))
        ):
            raise ValueError(f"can't convolve {x.shape} into {out.shape} with {matrix.rows} x {matrix.columns} weights")
        bias = np.zeros(width, np.float32)
        if projection.bias is not None:
            bias[: matrix.rows] = projection.bias
        count, tuning = fixed_count(frames), self._team.kernel_set.tuning
        arguments = calls.Matmul(
            out=out,
            x=x,
            tokens=count,
            weights=matrix.data,
            traits=None,
            panel_stride=matrix.panel_stride,
            inputs=x.shape[1],
            tiles=width // TILE,
            parts=width // TILE,
            gain=matrix.gain,
            bias=bias,
            activation=calls.NO_ACTIVATION,
            times=None,
            add=add,
            prefetch=tuning.prefetch,
            pass_bytes=tuning.pass_bytes,
            tile_tokens=FLOAT_TILE_TOKENS,
            taps=taps,
            tap_stride=dilation * x.strides[0] // 4,
        )
        with self._locks.setdefault(os.getpid(), threading.Lock()):
            self._team.call(Call(_KERNEL, arguments, count, block=_FRAMES, parts=width // TILE))

    def close(self) -> None:
        self._team.close()
