"""Finds where text that arrives in pieces should end: at a stop string, or at a line with too little indentation."""

from collections.abc import Sequence


class StopMatcher:
    """Lets text through, but for a tail that may yet turn into a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self.stopped = False

    def push(self, piece: str) -> str:
        """Return the text that is now safe to show. Once `stopped` is set, it ends just before the stop string."""
        if not self._stops:
            return piece
        text = self._held + piece
        # The stop that is complete first wins, so the result doesn't depend on how the text was cut into pieces.
        found = [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]
        if found:
            self.stopped, self._held = True, ""
            return text[: min(found)[1]]
        safe = min(partial_start(text, stop) for stop in self._stops)
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        """Return the tail that was held back, when the text ends for another reason."""
        held, self._held = self._held, ""
        return held


class IndentMatcher:
    """Lets text through, until a line after the first begins with fewer than `least` spaces and tabs."""

    def __init__(self, least: int) -> None:
        self._least = least
        self._missing = 0  # on this line
        self.stopped = False

    def push(self, piece: str) -> str:
        """Return the text to show. Once `stopped` is set, it ends with that line's indentation, as in llama.cpp."""
        for index, character in enumerate(piece):
            if not self._missing:
                self._missing = self._least if character == "\n" else 0
            elif character in " \t":
                self._missing -= 1
            else:
                self.stopped = True
                return piece[:index]
        return piece


def partial_start(text: str, stop: str) -> int:
    """Find where the longest tail of `text` that begins `stop` starts."""
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
