"""All that reaches into uvicorn: limits that it lacks, and shortcuts past ASGI where that costs the most."""

import asyncio
from collections.abc import Callable
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

HEAD_TIMEOUT_S = 10.0
MAX_HEAD_BYTES = 64 << 10
SHORTCUT = "commutator.shortcut"


class Shortcut:
    """In each request's scope, under SHORTCUT."""

    __slots__ = ("_cycle", "_head", "_on_disconnect", "_protocol", "_transport")

    def __init__(self, protocol: "Protocol", cycle: RequestResponseCycle) -> None:
        self._protocol = protocol
        self._cycle = cycle
        self._transport = protocol.transport
        self._head: bytes | None = None

    def whole_body(self) -> bytes | bytearray:
        """Empty unless all of it has arrived."""
        cycle = self._cycle
        if cycle.more_body or not cycle.body:
            return b""
        body, cycle.body = cycle.body, type(cycle.body)()
        return body

    def on_disconnect(self, callback: Callable[[], object] | None) -> None:
        """Spares a task for each request that would only wait for this."""
        self._on_disconnect = callback
        self._protocol.on_lost = self._disconnected if callback else None
        if callback and self._protocol.lost:
            self._disconnected()
        elif callback:
            # uvicorn stops reading after a large body, and then would not hear of it.
            self._cycle.flow.resume_reading()

    def _disconnected(self) -> None:
        # uvicorn tells only the last of several pipelined requests.
        self._cycle.disconnected = True
        if self._on_disconnect:
            self._on_disconnect()

    @property
    def client_is_behind(self) -> bool:
        return self._cycle.flow.write_paused

    async def drain(self) -> None:
        await self._cycle.flow.drain()

    def start_stream(self, headers: bytes) -> None:
        """A 200 with these lines, which must hold nothing from a client. It leaves with the first chunk."""
        cycle = self._cycle
        cycle.response_started = cycle.chunked_encoding = True
        headers += b"".join([b"%b: %b\r\n" % pair for pair in cycle.default_headers])
        closing = b"" if cycle.keep_alive else b"connection: close\r\n"
        self.join_head_and_body()
        self._head = b"HTTP/1.1 200 OK\r\n%b%btransfer-encoding: chunked\r\n\r\n" % (headers, closing)

    def write_chunk(self, body: bytes) -> None:
        # uvloop refuses a write to a socket that has just failed. The request learns of that as a disconnect.
        if not self._transport.is_closing():
            self._cycle.transport.write(b"%x\r\n%b\r\n" % (len(body), body))

    def join_head_and_body(self) -> None:
        """The response's first two writes become one. Call it once the request's body has been read."""
        stand_in: Any = self
        self._cycle.transport = stand_in

    def write(self, data: bytes) -> None:
        if self._head is None:
            self._head = data
        else:
            self._cycle.transport = self._transport
            self._transport.write(self._head + data)

    def close(self) -> None:
        self._transport.close()


class Protocol(HttpToolsProtocol):
    """uvicorn bounds neither the time nor the size of a request's head."""

    on_lost: Callable[[], object] | None = None
    lost = False
    _head_deadline: asyncio.TimerHandle | None = None
    _head_bytes = 0
    _body_ended = False

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._start_head()

    def connection_lost(self, exc: Exception | None) -> None:
        self._end_head()
        super().connection_lost(exc)
        self.lost = True
        if self.on_lost:
            self.on_lost()

    def data_received(self, data: bytes) -> None:
        if self._body_ended and self._head_deadline:
            self._end_head()
        before, self._body_ended = self.cycle, False
        super().data_received(data)
        if self.cycle is not before or (before and not before.response_complete) or self.lost:
            return
        if self._body_ended:
            self._end_head()
            self._head_deadline = self.loop.call_later(self.timeout_keep_alive, self.transport.abort)
        else:
            # Also covers the rest of a body that we have already refused.
            self._start_head()
            self._head_bytes += len(data)
            if self._head_bytes > MAX_HEAD_BYTES and not (before and before.more_body):
                self.send_400_response(f"The request's headers are over {MAX_HEAD_BYTES >> 10} KiB.")

    def on_headers_complete(self) -> None:
        self._end_head()
        super().on_headers_complete()
        scope: Any = self.scope
        scope[SHORTCUT] = Shortcut(self, self.cycle)

    def on_message_complete(self) -> None:
        self._body_ended = True
        super().on_message_complete()

    def _start_head(self) -> None:
        if self._head_deadline is None:
            self._head_bytes = 0
            self._head_deadline = self.loop.call_later(HEAD_TIMEOUT_S, self.transport.abort)

    def _end_head(self) -> None:
        if self._head_deadline:
            self._head_deadline.cancel()
            self._head_deadline = None
