"""Finds stop strings in text that arrives in pieces."""

from collections.abc import Sequence


class StopFinder:
    """Holds back text that may be the start of a stop string. How the text is cut makes no difference."""

    __slots__ = ("_first_characters", "_held", "_stops", "found")

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._first_characters = frozenset(stop[0] for stop in stops)
        self._held = ""
        self.found: str | None = None

    def push(self, piece: str) -> str:
        """Returns the text that is now safe to show."""
        if not self._held and self._first_characters.isdisjoint(piece):
            return piece
        text = self._held + piece
        matches = [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]
        if matches:
            # The stop that is complete first wins, as it would with one character at a time.
            end, safe = min(matches)
            self.found = text[safe:end]
            self._held = ""
        else:
            safe = self._start_of_partial_stop(text)
            self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held

    def _start_of_partial_stop(self, text: str) -> int:
        for start, character in enumerate(text):
            if character in self._first_characters:
                tail = text[start:]
                if any(stop.startswith(tail) for stop in self._stops):
                    return start
        return len(text)
