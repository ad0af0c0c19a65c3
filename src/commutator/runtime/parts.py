"""Encodes a message as MessagePack without copying its large byte strings, since a copy would stop the event loop."""

import secrets
import struct
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import asdict, replace

LARGE_BYTES = 256 << 10
# Files come in short lists. A longer one is not looked through.
_MAX_ITEMS = 64
_BIN_32 = struct.Struct(">BI")
_encode = msgspec.msgpack.Encoder().encode


class Parts(list[bytes]):
    """Stands for the bytes that its items make together."""

    @property
    def size(self) -> int:
        return sum(map(len, self))


def encode_in_parts(message: Any) -> Parts:
    """The message may hold Parts where it would hold bytes."""
    marker = secrets.token_bytes(16)
    taken: list[Parts] = []

    def marked(value: Any) -> Any:
        if isinstance(value, bytes | Parts):
            parts = value if isinstance(value, Parts) else Parts([value])
            if parts.size < LARGE_BYTES:
                return b"".join(parts)
            taken.append(parts)
            return marker
        if isinstance(value, Struct):
            fields = asdict(value).items()
            return replace(value, **{name: new for name, old in fields if (new := marked(old)) is not old})
        if isinstance(value, list | tuple) and 0 < len(value) <= _MAX_ITEMS:
            return [marked(item) for item in value]
        return value

    first, *others = _encode(marked(message)).split(_encode(marker))
    parts = Parts([first])
    for large, after in zip(taken, others, strict=True):
        parts += [_BIN_32.pack(0xC6, large.size), *large, after]
    return parts
