"""Text as people's tools save it."""

import codecs

_BYTE_ORDER_MARKS = (
    # UTF-32's little-endian mark starts with UTF-16's.
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
)


def encoding_of(start: bytes) -> str:
    """Windows tools often save text as UTF-16, or put a byte-order mark before UTF-8."""
    return next((name for marks, name in _BYTE_ORDER_MARKS if start.startswith(marks)), "utf-8-sig")
