"""Runs the sampling kernel on the team, with a row of logits to a chunk."""

import struct
from collections.abc import Sequence

import numpy as np

from npgpt.backends.native.plan import Call, Plan, fixed_count, struct_format
from npgpt.backends.native.team import Team
from npgpt.backends.step import MAX_ROWS
from npgpt.kernels import calls
from npgpt.kernels.registry import DRAW

_CHOICE = struct.Struct(struct_format(calls.Choice, integer="Q"))


class NativeDraw:
    """`draw_tokens` of engine/sampling.py."""

    def __init__(self, vocab: int, team: Team, progress: bool = False) -> None:
        self._team, self._count = team, fixed_count(0)
        self._choices = np.zeros(MAX_ROWS * _CHOICE.size, np.uint8)
        self._tokens, self._logits = np.zeros(MAX_ROWS, np.int64), np.zeros(2, np.int64)
        arguments = calls.Draw(self._tokens, self._logits, self._choices)
        call = Call(DRAW.variant(), arguments, self._count, nanoseconds=vocab // 4)
        self._plan = Plan([call], team.kernel_set, progress)
        team.reserve_scratch(calls.draw_scratch(vocab))

    def __call__(self, logits: np.ndarray, choices: Sequence[calls.Choice]) -> list[int]:
        if logits.dtype != np.float32 or logits.strides[1] != 4:
            logits = np.ascontiguousarray(logits, np.float32)
        packed = b"".join([_CHOICE.pack(*choice) for choice in choices])
        self._choices.data[: len(packed)] = packed
        self._count[0], self._logits[0], self._logits[1] = len(choices), logits.ctypes.data, logits.strides[0]
        self._team.run(self._plan, 0, 1)
        return self._tokens[: len(choices)].tolist()
