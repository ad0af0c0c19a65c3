"""Token ids to text, one token at a time."""

import codecs
import re

import tokenizers

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE writes a printable byte as itself, and the others as the code points from 256 on."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {chr(256 + index): byte for index, byte in enumerate(others)}


_ALPHABET = _byte_level_alphabet()


class Vocabulary(dict[int, str | bytes]):
    """What each token adds to an answer: text, or bytes that are not whole characters. Filled as tokens are met."""

    def __init__(self, tokenizer: tokenizers.Tokenizer) -> None:
        super().__init__()
        self._tokenizer = tokenizer
        self._special = {token_id for token_id, token in tokenizer.get_added_tokens_decoder().items() if token.special}
        decoder = tokenizer.decoder
        self._byte_level = decoder is not None and decoder.decode(["a\u0120"]) == "a "
        self._byte_fallback = decoder is not None and decoder.decode(["<0x41>"]) == "A"

    def __missing__(self, token_id: int) -> str | bytes:
        raw = self.bytes_of(token_id)
        if not raw:
            return ""
        piece: str | bytes
        try:
            piece = "" if token_id in self._special else raw.decode()
        except UnicodeDecodeError:
            piece = raw
        self[token_id] = piece
        return piece

    def bytes_of(self, token_id: int) -> bytes:
        """Empty for an id outside the vocabulary, which a model with a padded output layer can produce."""
        token: str | None = self._tokenizer.id_to_token(token_id) if 0 <= token_id < 1 << 32 else None
        if token is None:
            return b""
        if self._byte_level:
            if all(character in _ALPHABET for character in token):
                return bytes(_ALPHABET[character] for character in token)
            return token.encode()
        if self._byte_fallback and (match := _BYTE_TOKEN.fullmatch(token)):
            return bytes.fromhex(match[1])
        decoder = self._tokenizer.decoder
        # Decoded after another token, because decoders drop the leading space of the first one.
        return (str(decoder.decode(["a", token])).removeprefix("a") if decoder else " " + token).encode()


class Detokenizer:
    """One stream's state: the bytes of a character that is not complete yet."""

    __slots__ = ("_partial", "_vocabulary")

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._partial = b""

    def push(self, token_id: int) -> str:
        piece = self._vocabulary[token_id]
        if isinstance(piece, str):
            if not self._partial:
                return piece
            piece = piece.encode()
        pending = self._partial + piece
        text, used = codecs.utf_8_decode(pending, "replace", False)
        self._partial = pending[used:]
        return text

    def flush(self) -> str:
        partial, self._partial = self._partial, b""
        return partial.decode(errors="replace")
