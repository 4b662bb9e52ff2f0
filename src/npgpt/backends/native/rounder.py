"""Rounds whole matrices to the integer formats, on the thread team."""

import numpy as np

from npgpt.backends.native.plan import Call, Plan
from npgpt.backends.native.recorder import panel_stride
from npgpt.backends.native.team import Team
from npgpt.kernels import calls
from npgpt.kernels.calls import GROUP, PANEL
from npgpt.kernels.sets import chosen_set
from npgpt.weights.matrix import Format, Matrix


class Rounder:
    def __init__(self, threads: int) -> None:
        self._kernel_set = chosen_set()
        self._team = Team(self._kernel_set, threads, GROUP * PANEL)

    def round(
        self, source: Matrix, format: Format, common: np.ndarray, scale: np.ndarray, shift: np.ndarray
    ) -> tuple[Matrix, np.ndarray]:
        """(source - common) / scale in the format, and (source - common) @ shift, which is exact."""
        plan, out = Plan(), Matrix.empty(format, source.rows, source.columns)
        moved = np.zeros(len(out.data) * PANEL, np.float32)

        def vector(values: np.ndarray) -> calls.Floats:
            return plan.hold(values.astype(np.float32).reshape(source.columns))

        arguments = calls.Quantise(
            out=plan.hold(out.data),
            bits=format.bits,
            weights=plan.hold(source.data),
            panel_stride=panel_stride(source),
            columns=source.columns,
            gain=source.gain,
            common=vector(common),
            per_scale=vector(1 / scale),
            shift=vector(shift),
            moved=plan.hold(moved),
        )
        one = plan.hold(np.ones(1, np.int64))
        plan.calls.append(Call(f"quantise_{source.format.name}", arguments, one, 1, len(out.data)))
        plan.link(self._kernel_set)
        self._team.run(plan.table.ctypes.data, 0, 1)
        if spare := -source.rows % (2 * PANEL):  # the padding rows must stay zero: clear their scales
            padding = np.arange(2 * PANEL).reshape(2, 1, PANEL) >= 2 * PANEL - spare
            np.copyto(out.data[-2:, :, -2 * PANEL :].view(np.float16), 0, where=padding)
        return out, moved[: source.rows]

    def close(self) -> None:
        self._team.close()
