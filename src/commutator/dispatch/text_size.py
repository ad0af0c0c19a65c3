"""Estimates the tokens of a request for an engine that keeps its tokenizer to itself."""

import re

from commutator.protocol.messages import TOKEN_BYTES
from commutator.protocol.pieces import PIECE_CHARACTERS

# This stands in for a file's tokens when the engine has not said how many there are.
USUAL_FILE_TOKENS = 1024
_FILE_START = re.compile(rb'(?:;base64,|"data":")[\w+/=]{256}')
_BASE64 = re.compile(rb"[\w+/=]+")
# Searches overlap by more than a file's start, so that none is missed.
_OVERLAP = 512


def estimate_tokens(body: bytes) -> int:
    """A file's bytes say little about its tokens. Each search is short, since it holds the GIL."""
    text_bytes, files, at = len(body), 0, 0
    while at < len(body):
        if found := _FILE_START.search(body, at, at + PIECE_CHARACTERS + _OVERLAP):
            at = found.end()
            while more := _BASE64.match(body, at, at + PIECE_CHARACTERS):
                at = more.end()
            text_bytes -= at - found.start()
            files += 1
        else:
            at += PIECE_CHARACTERS
    return text_bytes // TOKEN_BYTES + files * USUAL_FILE_TOKENS
