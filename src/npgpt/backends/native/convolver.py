"""One-dimensional convolutions, as the float matmul over shifted rows."""

import os
import threading

import numpy as np

from npgpt.backends.native.plan import Call, Plan
from npgpt.backends.native.recorder import panel_stride
from npgpt.backends.native.team import Team
from npgpt.kernels import calls, library
from npgpt.kernels.calls import BLOCK, TILE
from npgpt.kernels.sets import chosen_set
from npgpt.system.arrays import round_up
from npgpt.weights.projection import Projection

_FRAMES = 120  # in a chunk: a multiple of every kernel set's tile


class Convolver:
    def __init__(self, threads: int) -> None:
        self._kernel_set = chosen_set()
        library.addresses(self._kernel_set, ["lead", "follow", "matmul_float32"])
        self._team = Team(self._kernel_set, threads, BLOCK * TILE)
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
            matrix.format.name != "float32"
            or (width, added.shape) != (round_up(matrix.rows, TILE), out.shape)
            or (len(x), taps * x.shape[1]) != (frames + (taps - 1) * dilation, matrix.columns)
            or any(each.dtype != np.float32 or not each[:1].flags.c_contiguous for each in (x, out, added))
        ):
            raise ValueError(f"can't convolve {x.shape} into {out.shape} with {matrix.rows} x {matrix.columns} weights")
        plan, bias = Plan(), np.zeros(width, np.float32)
        if projection.bias is not None:
            bias[: matrix.rows] = projection.bias
        arguments = calls.Matmul(
            out=plan.hold(out),
            out_stride=out.strides[0] // 4,
            x=plan.hold(x),
            x_stride=x.strides[0] // 4,
            weights=plan.hold(matrix.data),
            panel_stride=panel_stride(matrix),
            inputs=x.shape[1],
            tiles=width // TILE,
            parts=width // TILE,
            gain=matrix.gain,
            bias=plan.hold(bias),
            offsets=plan.hold(None),
            activation=calls.NO_ACTIVATION,
            times=plan.hold(None),
            add=plan.hold(add),
            add_stride=added.strides[0] // 4,
            taps=taps,
            tap_stride=dilation * x.strides[0] // 4,
        )
        plan.calls.append(
            Call("matmul_float32", arguments, plan.hold(np.array([frames], np.int64)), _FRAMES, width // TILE)
        )
        plan.link(self._kernel_set)
        with self._locks.setdefault(os.getpid(), threading.Lock()):
            self._team.run(plan.table.ctypes.data, 0, 1)

    def close(self) -> None:
        self._team.close()
