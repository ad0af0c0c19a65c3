"""llama-server sends no event for a token that ends inside a character. This finds such tokens again.

The next event has their text, and a count that shows how many they were.
"""

import codecs
from functools import cache

import tokenizers

from commutator.model.text.detokenizer import Vocabulary

_REPLACEMENT = "\ufffd".encode()
# This byte is no character by itself, and so decodes to the replacement character again.
_STRAY = b"\x80"
_START_OF_A_CHARACTER = b"\xf0\x9f\x98"
_MAX_SEARCHED_BYTES = 256


class LostTokens:
    def __init__(self, tokenizer: tokenizers.Tokenizer) -> None:
        self._vocabulary = Vocabulary(tokenizer)
        # The lowest id wins, which is the byte token where a character also has a token of its own.
        self._ids = {self._vocabulary.bytes_of(token): token for token in reversed(range(tokenizer.get_vocab_size()))}
        self._longest = max(map(len, self._ids))

    def before(self, last: int, text: str, count: int) -> list[int]:
        """Returns the `count` tokens that make up `text` together with `last`."""
        piece = self._vocabulary[last]
        ending = piece.encode() if isinstance(piece, str) else piece
        raw = text.encode()
        if raw.endswith(ending) and (tokens := self._split(raw.removesuffix(ending), count)):
            return list(tokens)
        # The bytes were not valid UTF-8, and did not survive JSON. Other tokens can still give the same text.
        if not raw.endswith(ending):
            ending = ending.decode(errors="replace").encode()
        return self._spell(raw.removesuffix(ending).replace(_REPLACEMENT, _STRAY))

    def at_the_end(self, count: int) -> list[int]:
        """Returns stand-ins for a character that the limit cut short, which keep the count and decode alike."""
        starts = (_START_OF_A_CHARACTER * count)[:count]
        return [self._ids[bytes([byte])] for byte in starts if bytes([byte]) in self._ids]

    def _split(self, raw: bytes, count: int) -> tuple[int, ...] | None:
        """Every cut is inside a character, or there would have been an event."""
        cuts = [end for end in range(1, len(raw) + 1) if codecs.utf_8_decode(raw[:end], "replace", False)[1] < end]

        @cache
        def from_here(start: int, left: int) -> tuple[int, ...] | None:
            if not left:
                return () if start == len(raw) else None
            for end in reversed([end for end in cuts if start < end <= start + self._longest]):
                if raw[start:end] in self._ids and (rest := from_here(end, left - 1)) is not None:
                    return (self._ids[raw[start:end]], *rest)
            return None

        return from_here(0, count) if len(raw) <= _MAX_SEARCHED_BYTES else None

    def _spell(self, raw: bytes) -> list[int]:
        tokens = []
        while raw:
            length = next((size for size in range(min(len(raw), self._longest), 0, -1) if raw[:size] in self._ids), 0)
            if length:
                tokens.append(self._ids[raw[:length]])
            raw = raw[length or 1 :]
        return tokens
