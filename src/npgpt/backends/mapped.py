"""Weights that are mapped from files, and the check, around steps, that nothing has written over those."""

import hashlib
import mmap
import os
import time
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import wraps
from pathlib import Path
from typing import Any

import numpy as np

from npgpt.backends.step import Output, Pause, Span
from npgpt.checkpoints.identity import Identity
from npgpt.errors import BadCheckpoint
from npgpt.system.files import reading
from npgpt.weights.projection import Weights

CHECK_SECONDS = 0.02  # between checks while decoding, which a check at every step would slow by a percent or two
_JUST_NOW = 0.001  # seconds: the check after one step serves for the next too, if that follows at once

Step = Callable[[Any, Sequence[Span], Pause], Output]


class MappedFile:
    """A file's bytes, mapped. It is watched through a descriptor, so renaming or deleting it does no harm."""

    def __init__(self, path: Path, digest: str | None) -> None:
        self._path, self._digest = path, digest
        self._overwritten = False
        with reading(path, BadCheckpoint) as file:
            self._identity = Identity.of(file.fileno())
            self.bytes = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
            self._descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, self._descriptor).atexit = False

    def check(self) -> None:
        """Raise if its content has changed. That is for good, since the KV cache may hold what came of it."""
        if (now := Identity.of(self._descriptor)) != self._identity and not self._overwritten:
            self._overwritten = not self._has_same_content(now, deleted=not os.fstat(self._descriptor).st_nlink)
            self._identity = now
        if self._overwritten:
            raise BadCheckpoint(
                f"{self._path} was overwritten while the model was running from it: load the model again. "
                "To update a folder that is in use, write a new one and rename it into place"
            )

    def _has_same_content(self, now: Identity, deleted: bool) -> bool:
        if now.size != self._identity.size:
            return False
        if deleted or self._digest is None:
            return now.mtime_ns == self._identity.mtime_ns
        return hashlib.sha256(self.bytes.data).hexdigest() == self._digest  # `chmod` and `cp -p` look alike


@dataclass
class MappedWeights(Weights):
    files: list[MappedFile] = field(default_factory=list)
    checked: float = 0  # when, by the monotonic clock

    def check(self, unless_within: float) -> None:
        if time.monotonic() - self.checked >= unless_within:
            for file in self.files:
                file.check()
            self.checked = time.monotonic()


def checking_mapped_files(step: Step) -> Any:
    """Wrap a backend's `step`. Files are checked around each step that reads a prompt, and now and then in decode."""

    @wraps(step)
    def checked_step(backend: Any, spans: Sequence[Span], pause: Pause = None) -> Output:
        if not isinstance(weights := backend.weights, MappedWeights):
            return step(backend, spans, pause)
        reads_prompt = any(len(span.inputs) > 1 or not span.position for span in spans)
        weights.check(_JUST_NOW if reads_prompt else CHECK_SECONDS)
        output = step(backend, spans, pause)
        weights.check(0 if reads_prompt else CHECK_SECONDS)
        return output

    return checked_step
