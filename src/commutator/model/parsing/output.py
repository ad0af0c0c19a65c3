"""Collects the reasoning, text and calls that a format's reader finds."""

from enum import Enum, auto
from typing import Any, NamedTuple

from commutator.model.parsing.reader import Reader


class Kind(Enum):
    CONTENT = auto()
    REASONING = auto()
    # A piece of this kind is the name of a tool, and starts a call.
    CALL = auto()
    ARGUMENTS = auto()


class Piece(NamedTuple):
    kind: Kind
    text: str


class Output:
    """White space next to a marker is layout, so it is held back until text follows."""

    def __init__(self, reader: Reader, tools: dict[str, dict[str, Any]]) -> None:
        self._reader = reader
        # This maps each tool's name to the schema of its parameters.
        self.tools = tools
        self.pieces: list[Piece] = []
        self._space = ""
        self._after_marker = False
        self._last_spoken: Kind | None = None

    def content(self, text: str) -> None:
        self._say(Kind.CONTENT, text)

    def reasoning(self, text: str) -> None:
        self._say(Kind.REASONING, text)

    def call(self, name: str) -> None:
        self._reader.recording = None
        self.marker()
        self.pieces.append(Piece(Kind.CALL, name))

    def arguments(self, text: str) -> None:
        self.pieces.append(Piece(Kind.ARGUMENTS, text))

    def end_call(self) -> None:
        """What follows is shown as text unless it turns out to be another call."""
        self._reader.recording = []

    def marker(self) -> None:
        self._space, self._after_marker = "", True

    def end(self) -> None:
        if self._space and not self._after_marker:
            self.pieces.append(Piece(self._last_spoken or Kind.CONTENT, self._space))

    def _say(self, kind: Kind, text: str) -> None:
        words = text.rstrip()
        if not words:
            self._space += text
            return
        said, self._space = self._space + words, text[len(words) :]
        self.pieces.append(Piece(kind, said.lstrip() if self._after_marker and kind is not self._last_spoken else said))
        self._after_marker, self._last_spoken = False, kind
