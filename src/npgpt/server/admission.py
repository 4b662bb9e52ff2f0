"""Bounds the work that the server has taken on."""

from collections.abc import Iterator
from contextlib import contextmanager

from npgpt.server.errors import ApiError
from npgpt.server.settings import Settings


class Admission:
    """Counts the choices that are running or waiting. Only the event loop touches it."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.taken = 0

    @contextmanager
    def places(self, choices: int) -> Iterator[None]:
        queue = self._settings.max_queue
        if choices > (most := min(self._settings.max_choices, queue)):
            raise ApiError(f"this asks for {choices:,} choices (prompts times n), and the limit is {most:,}; split it")
        if self.taken + choices > queue:
            message = f"the queue is full ({self.taken:,} of {queue:,} places are taken); try again shortly"
            raise ApiError(message, 429, code="rate_limit_exceeded")
        self.taken += choices
        try:
            yield
        finally:
            self.taken -= choices
