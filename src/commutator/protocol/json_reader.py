"""Decodes a large JSON text in short calls to msgspec, so that a thread which does it keeps letting go of the GIL.

A regular expression finds a run of whole elements, and msgspec decodes and checks them. Only an element that is too
large for one call is opened here.
"""

import re
from functools import cache
from typing import Any

import msgspec

from commutator.protocol.errors import Fault, RequestError
from commutator.protocol.pieces import age_new_objects
from commutator.protocol.text import MAX_NESTING, too_deep

# A dictionary grows in one step, which takes too long beyond this. No vocabulary has so many tokens to bias.
MAX_KEYS = 500_000
_LONGEST_RUN, _SHORTEST_RUN = 16 << 10, 256
_TEXT_BYTES = 64 << 10
# An element that nests deeper than this is opened, whatever its size.
_RUN_DEPTH = 12
_PLAIN, _STRING = rb'[^"\[\]{}]*', rb'"(?>[^"\\]*+(?:\\.[^"\\]*+)*)"'
_SPACE = re.compile(rb"[ \t\r\n]*")
_ATOM = re.compile(rb"[\w.+-]*")
# This stops before an escape that is cut short, and never between the halves of a surrogate pair.
_TEXT = re.compile(rb'[^"\\]*+(?:\\(?:[^u]|u(?![dD][89abAB]).{4}|u.{10})[^"\\]*+)*', re.DOTALL)
_POSITION = re.compile(r"(?<=\(byte )\d+")


@cache
def _run_pattern(depth: int) -> re.Pattern[bytes]:
    """Matches up to the last comma between elements that nest at most this deeply."""
    enclosed = _STRING
    for _ in range(depth):
        enclosed = rb"%b|[\[{](?>%b+(?:(?:%b)%b+)*)[\]}]" % (_STRING, _PLAIN, enclosed, _PLAIN)
    return re.compile(rb"(?:%b+(?:%b))*%b," % (_PLAIN, enclosed, _PLAIN), re.DOTALL)


def decode(text: str | bytes) -> Any:
    """Does what `msgspec.json.decode` does."""
    if len(text) <= _TEXT_BYTES:
        return msgspec.json.decode(text)
    try:
        return decode_in_pieces(text.encode() if isinstance(text, str) else text)
    except RequestError:
        # What we have wrapped around a client's value may have taken it past the limit of nesting.
        return msgspec.json.decode(text)


def decode_in_pieces(text: bytes | bytearray, owner: list[Any] | None = None) -> Any:
    """Raises what `msgspec.json.decode` would, or a RequestError for deep nesting or too many keys.

    `owner` gets the value before it is filled, so that half a value can be freed in pieces too.
    """
    reader = _Reader(text)
    value = reader.value(0, [] if owner is None else owner)
    if reader.peek():
        raise reader.malformed("trailing characters")
    return value


class _Reader:
    def __init__(self, text: bytes | bytearray) -> None:
        self._text = text
        self._at = 0
        # It shrinks while no run is found, or a large element would be searched in full at every level above it.
        self._run_bytes = _LONGEST_RUN

    def peek(self) -> bytes:
        """Skips spaces, and returns the next character. There is none at the end."""
        while (end := self._end_of(_SPACE, _TEXT_BYTES)) > self._at:
            self._at = end
        return bytes(self._text[self._at : self._at + 1])

    def malformed(self, problem: str) -> msgspec.DecodeError:
        if self._at >= len(self._text):
            return msgspec.DecodeError("Input data was truncated")
        return msgspec.DecodeError(f"JSON is malformed: {problem} (byte {self._at})")

    def value(self, depth: int, owner: list[Any]) -> Any:
        first = self.peek()
        if first == b'"':
            return self._string()
        if first not in (b"[", b"{"):
            if (end := self._end_of(_ATOM, _TEXT_BYTES)) == self._at:
                raise self.malformed("invalid character")
            return self._decode(b"", end, b"")
        if depth == MAX_NESTING:
            raise too_deep()
        self._at += 1
        container: Any = [] if first == b"[" else {}
        closer = b"]" if first == b"[" else b"}"
        if not depth:
            owner.append(container)
        if not self._take(closer):
            self._add_elements(container, first, closer, depth + 1)
            while not self._take(closer):
                self._expect(b",", f"expected ',' or '{closer.decode()}'")
                self._add_elements(container, first, closer, depth + 1)
                if first == b"{" and len(container) > MAX_KEYS:
                    raise RequestError(Fault.TOO_LARGE, f"A JSON object has over {MAX_KEYS:,} keys. Send fewer.")
        return container

    def _add_elements(self, container: Any, opener: bytes, closer: bytes, depth: int) -> None:
        comma = self._end_of(_run_pattern(min(_RUN_DEPTH, MAX_NESTING - depth)), self._run_bytes) - 1
        if comma >= self._at:
            if not (run := self._decode(opener, comma, closer)):
                raise self.malformed("invalid character")
            (container.extend if opener == b"[" else container.update)(run)
            self._run_bytes = min(2 * self._run_bytes, _LONGEST_RUN)
            age_new_objects()
            return
        self._run_bytes = max(self._run_bytes // 2, _SHORTEST_RUN)
        if opener == b"[":
            container.append(self.value(depth, []))
            return
        if self.peek() != b'"':
            raise self.malformed("object keys must be strings")
        key = self._string()
        self._expect(b":", "expected ':'")
        container[key] = self.value(depth, [])

    def _string(self) -> str:
        text, parts = self._text, []
        self._at += 1
        while not text.startswith(b'"', self._at):
            # Searching is far quicker than matching, and base64 has no escapes.
            end = text.find(b'"', self._at, limit := min(self._at + _TEXT_BYTES, len(text)))
            end = limit if end < 0 else end
            if text.find(b"\\", self._at, end) >= 0:
                end = self._end_of(_TEXT, _TEXT_BYTES)
            # A piece may not end inside a character.
            while self._at < end < len(text) and text[end] & 0xC0 == 0x80:
                end -= 1
            if end == self._at:
                raise self.malformed("invalid character in string")
            parts.append(self._decode(b'"', end, b'"'))
        self._at += 1
        return "".join(parts)

    def _decode(self, before: bytes, end: int, after: bytes) -> Any:
        start, self._at = self._at, end
        try:
            return msgspec.json.decode(before + self._text[start:end] + after)
        except msgspec.DecodeError as error:
            message = _POSITION.sub(lambda byte: str(int(byte[0]) + start - len(before)), str(error))
            raise msgspec.DecodeError(message) from None

    def _end_of(self, pattern: re.Pattern[bytes], most: int) -> int:
        match = pattern.match(self._text, self._at, self._at + most)
        return match.end() if match else self._at

    def _take(self, character: bytes) -> bool:
        if found := self.peek() == character:
            self._at += 1
        return found

    def _expect(self, character: bytes, problem: str) -> None:
        if not self._take(character):
            raise self.malformed(problem)
