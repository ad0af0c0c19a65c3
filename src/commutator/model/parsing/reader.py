"""Lets every format read text that arrives in pieces as if it were all there.

A format is a generator that reads from a Reader. A step that cannot be decided yet suspends it until more text comes,
so the result never depends on where the text was cut.
"""

import re
from collections.abc import Callable, Generator
from functools import lru_cache
from typing import TypeAlias, TypeVar

T = TypeVar("T")
Steps: TypeAlias = Generator[None, None, T]
Emit: TypeAlias = Callable[[str], object]

SPACE = re.compile(r"\s*")


@lru_cache(256)
def _patterns(markers: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """The first pattern also matches the start of a marker at the text's end, and the second only whole markers."""
    whole = "|".join(map(re.escape, sorted(markers, key=len, reverse=True))) or "(?!)"
    starts = "|".join({re.escape(marker[:end]) for marker in markers for end in range(1, len(marker))}) or "(?!)"
    return re.compile(rf"(?P<start>{starts})\Z|{whole}"), re.compile(whole)


class Reader:
    def __init__(self) -> None:
        self.text = ""
        self.ended = False
        # While this is a list, what is read is added to it.
        self.recording: list[str] | None = None

    def advance(self, count: int = 1) -> str:
        read, self.text = self.text[:count], self.text[count:]
        if self.recording is not None:
            self.recording.append(read)
        return read

    def peek(self) -> Steps[str]:
        """Returns the next character, or nothing at the end."""
        while not self.text and not self.ended:
            yield
        return self.text[:1]

    def next(self) -> Steps[str]:
        yield from self.peek()
        return self.advance()

    def take(self, *markers: str) -> Steps[str | None]:
        """Consumes and returns the marker that comes next, if one does."""
        yield from self.peek()
        while (found := _patterns(markers)[self.ended].match(self.text)) and found.lastgroup:
            yield
        return self.advance(found.end()) if found else None

    def until(self, markers: tuple[str, ...], emit: Emit) -> Steps[str | None]:
        """Emits the text before the first marker, and returns that marker, or None at the end."""
        patterns = _patterns(markers)
        while True:
            found = patterns[self.ended].search(self.text)
            if before := self.advance(found.start() if found else len(self.text)):
                emit(before)
            if found and not found.lastgroup:
                return self.advance(len(found[0]))
            if self.ended:
                return None
            yield

    def span(self, characters: re.Pattern[str], emit: Emit | None = None) -> Steps[str]:
        """Reads as far as `characters`, a starred class, matches."""
        pieces = []
        while (yield from self.peek()) and (found := characters.match(self.text)) and found.end():
            pieces.append(self.advance(found.end()))
            if emit:
                emit(pieces[-1])
        return "".join(pieces)

    def space(self) -> Steps[str]:
        return self.span(SPACE)

    def after(self, characters: re.Pattern[str]) -> Steps[str]:
        """Skips any of these characters, and then peeks."""
        yield from self.span(characters)
        return (yield from self.peek())

    def then(self, *markers: str) -> Steps[str | None]:
        """Skips white space, and then takes a marker."""
        yield from self.space()
        return (yield from self.take(*markers))
