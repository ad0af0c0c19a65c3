"""Wraps a client's transport, and gives it long data a piece at each turn of the event loop.

A transport encrypts all that it is given in one step, which for a long answer would pause every other stream.
"""

import asyncio
from collections import deque
from collections.abc import Callable

from commutator.protocol.pieces import slices

PIECE_BYTES = 256 << 10


class PacedTransport:
    """Its methods work like a transport's, except that a write after closing is ignored."""

    __slots__ = ("_backlog", "_closing", "_full", "_next_turn", "_on_catching_up", "_transport", "behind")

    def __init__(self, transport: asyncio.Transport, on_catching_up: Callable[[], None]) -> None:
        self._transport = transport
        self._on_catching_up: Callable[[], None] | None = on_catching_up
        self._backlog: deque[memoryview] = deque()
        self._next_turn: asyncio.Handle | None = None
        # The transport has asked for a pause in writing.
        self._full = False
        self._closing = False
        # The transport is full, or there is a backlog. Writers should then wait.
        self.behind = False

    def write(self, data: bytes) -> None:
        # uvloop refuses a write to a socket that has just failed. The request learns of that as a disconnect.
        if self._closing or self._transport.is_closing():
            return
        if self._backlog or len(data) > PIECE_BYTES:
            self._backlog += slices(memoryview(data), PIECE_BYTES)
            self.behind = True
            self._schedule()
        else:
            self._transport.write(data)

    def get_write_buffer_size(self) -> int:
        return self._transport.get_write_buffer_size() + sum(map(len, self._backlog))

    def set_reading(self, reading: bool) -> None:
        if not self.is_closing():
            (self._transport.resume_reading if reading else self._transport.pause_reading)()

    def is_closing(self) -> bool:
        return self._closing or self._transport.is_closing()

    def close(self) -> None:
        if self._backlog:
            self.set_reading(False)
            self._closing = True
        else:
            self._transport.close()

    def abort(self) -> None:
        self._transport.abort()

    def _schedule(self) -> None:
        if not (self._next_turn or self._full):
            self._next_turn = asyncio.get_running_loop().call_soon(self._write_some)

    def _write_some(self) -> None:
        self._next_turn, room = None, PIECE_BYTES
        while self._backlog and room > 0 and not self._transport.is_closing():
            self._transport.write(piece := self._backlog.popleft())
            room -= len(piece)
        if self._transport.is_closing():
            return
        if self._backlog:
            self._schedule()
        elif self._closing:
            self._transport.close()
        elif self._on_catching_up and not self._full:
            self.behind = False
            self._on_catching_up()

    # The connection passes these on from the transport.

    def pause_writing(self) -> None:
        self._full = self.behind = True

    def resume_writing(self) -> None:
        self._full = False
        self._schedule()

    def eof_received(self) -> bool:
        """Returns whether to stay open for the backlog. A TLS transport cannot be half closed."""
        if stays_open := bool(self._backlog) and self._transport.can_write_eof():
            self._closing = True
        return stays_open

    def connection_lost(self) -> None:
        self._backlog.clear()
        # It refers to the connection, which refers to us.
        self._on_catching_up = None
