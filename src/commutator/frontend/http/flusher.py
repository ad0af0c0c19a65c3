"""Writes what each stream has gathered, at the end of this turn of the event loop. There is no timer."""

import asyncio
from typing import TypeAlias

from commutator.frontend.http.paced_transport import PacedTransport

# This holds a connection, and the bytes that wait for it.
Outbox: TypeAlias = tuple[PacedTransport, list[bytes]]


class Flusher:
    def __init__(self) -> None:
        # An outbox that was empty is added here. If this is empty too, `schedule` must be called.
        self.due: list[Outbox] = []
        self._call_soon = asyncio.get_running_loop().call_soon

    def schedule(self) -> None:
        self._call_soon(self._flush)

    def _flush(self) -> None:
        try:
            for transport, parts in self.due:
                if parts:
                    transport.write(b"".join(parts))
                    parts.clear()
        finally:
            self.due.clear()
