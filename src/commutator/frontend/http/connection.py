"""Serves HTTP/1.1 on one client's connection. httptools parses it, and this module bounds it in time and size."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from contextvars import Context
from typing import TypeAlias, cast

import httptools

from commutator.frontend.http.capacity import Capacity
from commutator.frontend.http.flusher import Flusher
from commutator.frontend.http.paced_transport import PacedTransport
from commutator.frontend.http.request import HttpRequest, response_head

Handler: TypeAlias = Callable[[HttpRequest], Awaitable[None]]

HEAD_TIMEOUT_S = 10.0
MAX_HEAD_BYTES = 64 << 10
# This is longer than clients and load balancers keep idle connections, so that they never reuse one as it closes.
KEEP_ALIVE_S = 75.0
# Past either of these the connection is not read, until the handler has caught up.
_MAX_UNREAD_BYTES = 256 << 10
_MAX_PIPELINED = 16


class Connection(asyncio.Protocol):
    """Runs the handler on each request in turn, in a task of its own. The `on_` methods are the parser's callbacks."""

    transport: PacedTransport

    def __init__(self, handler: Handler, capacity: Capacity, flusher: Flusher) -> None:
        self._handler = handler
        self.capacity = capacity
        self.flusher = flusher
        self._loop = asyncio.get_running_loop()
        self._parser = self._new_parser()
        self._url = b""
        self._headers: dict[bytes, bytes] = {}
        # The parser holds these bytes of a head or a trailer. It is None if the present read has brought progress.
        self._held_bytes: int | None = 0
        # This request's body is still arriving.
        self._incoming: HttpRequest | None = None
        self._waiting: deque[HttpRequest] = deque()
        self._answering: HttpRequest | None = None
        self._task: asyncio.Task[None] | None = None
        # This is None while a request is being answered. It moves often, so the timer only follows when it fires.
        self._deadline_s: float | None = None
        self._timer: asyncio.Handle | None = None
        self._timer_s = 0.0
        self._reading = True

    def _new_parser(self) -> httptools.HttpRequestParser:
        parser = httptools.HttpRequestParser(self)
        # What follows a request with `Connection: close` is never answered, and must not fail that request.
        parser.set_dangerous_leniencies(lenient_data_after_close=True)
        return parser

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = PacedTransport(cast(asyncio.Transport, transport), self._caught_up)
        self.capacity.add(self.transport)
        self._close_in(HEAD_TIMEOUT_S)

    def connection_lost(self, exc: Exception | None) -> None:
        self.capacity.remove(self.transport)
        self.transport.connection_lost()
        if self._timer:
            self._timer.cancel()
        if self._answering:
            self._answering.client_left()
        self._waiting.clear()
        # Each of these refers back to this object.
        self._incoming = self._answering = self._task = self._timer = None
        del self._parser

    def data_received(self, data: bytes) -> None:
        held = self._held_bytes or 0
        self._held_bytes = held + len(data)
        try:
            self._parse(data)
        # Only CONNECT still asks for an upgrade once the header is gone.
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._refuse("The request is not valid HTTP/1.1.")
            return
        if self._held_bytes is None:
            self._advance()
        elif self._held_bytes > MAX_HEAD_BYTES:
            self._refuse(f"The request's headers are over {MAX_HEAD_BYTES >> 10} KiB.")
        elif not held and self._deadline_s is not None:
            self._close_in(min(HEAD_TIMEOUT_S, self._deadline_s - self._loop.time()))

    def _parse(self, data: bytes | memoryview) -> None:
        """Ignores offers to upgrade. The parser would drop the body of a request that makes one."""
        while data:
            try:
                self._parser.feed_data(data)
                return
            except httptools.HttpParserUpgrade as upgrade:
                data, parser = memoryview(data)[upgrade.args[0] :], self._parser
                start = b"%b %b HTTP/%b" % (parser.get_method(), self._url, parser.get_http_version().encode())
                lines = [b"%b: %b" % pair for pair in self._headers.items() if pair[0] != b"upgrade"]
                lines += [] if parser.should_keep_alive() else [b"connection: close"]
                self._parser = self._new_parser()
                self._parser.feed_data(b"\r\n".join([start, *lines, b"\r\n"]))

    def on_message_begin(self) -> None:
        self._url, self._headers = b"", {}

    def on_url(self, part: bytes) -> None:
        self._url += part

    def on_header(self, name: bytes, value: bytes) -> None:
        # Trailers come here too, and are ignored.
        if self._incoming is None:
            self._headers.setdefault(name.lower(), value)

    def on_headers_complete(self) -> None:
        parser = self._parser
        if not parser.should_upgrade():
            self._held_bytes = None
            http_1_1 = parser.get_http_version() != "1.0"
            keep_alive = http_1_1 and parser.should_keep_alive()
            request = HttpRequest(self, parser.get_method().decode(), self._url, self._headers, http_1_1, keep_alive)
            self._incoming = request
            self._waiting.append(request)

    def on_body(self, piece: bytes) -> None:
        self._held_bytes = None
        if request := self._incoming:
            request.add_piece(piece)

    def on_message_complete(self) -> None:
        if request := self._incoming:
            self._held_bytes = self._incoming = None
            request.end_body()
            if request.answered:
                self._after(request)

    def pause_writing(self) -> None:
        self.transport.pause_writing()

    def resume_writing(self) -> None:
        self.transport.resume_writing()

    def eof_received(self) -> bool:
        return self.transport.eof_received()

    def _caught_up(self) -> None:
        if self._answering:
            self._answering.client_caught_up()
        self._advance()

    def answered(self, request: HttpRequest) -> None:
        self._answering = None
        if request is self._incoming:
            # The rest of its body is read and dropped. Closing now could lose the client our answer.
            self._close_in(HEAD_TIMEOUT_S)
        else:
            self._after(request)
        if not (self._waiting or self.transport.is_closing()):
            self.capacity.idle[self.transport] = None
        self._advance()

    def _after(self, request: HttpRequest) -> None:
        if request.keep_alive:
            self._close_in(KEEP_ALIVE_S)
        else:
            self.transport.close()

    def _advance(self) -> None:
        if self._waiting and self._answering is None and not (self.transport.behind or self.transport.is_closing()):
            request = self._answering = self._waiting.popleft()
            self._deadline_s = None
            self.capacity.idle.pop(self.transport, None)
            # A new context keeps one request's trace and id from the next.
            self._task = self._loop.create_task(self._answer(request), context=Context())
        if self._incoming or self._waiting or not self._reading:
            self.regulate_reading()

    def regulate_reading(self) -> None:
        unread_bytes = self._incoming.unread_bytes if self._incoming else 0
        reading = unread_bytes <= _MAX_UNREAD_BYTES and len(self._waiting) <= _MAX_PIPELINED
        if reading != self._reading:
            self._reading = reading
            self.transport.set_reading(reading)

    async def _answer(self, request: HttpRequest) -> None:
        try:
            await self._handler(request)
        finally:
            if not request.answered:
                # Breaking off is the one way left to tell the client that its response is not whole.
                self.transport.abort()

    def _refuse(self, message: str) -> None:
        if not (self._answering and self._answering.responding):
            headers = b"content-type: text/plain\r\ncontent-length: %d\r\nconnection: close\r\n" % len(message)
            self.transport.write(response_head(400, headers) + message.encode())
        self.transport.close()

    def _close_in(self, timeout_s: float) -> None:
        self._deadline_s = deadline_s = self._loop.time() + timeout_s
        if self._timer is None or deadline_s < self._timer_s:
            if self._timer:
                self._timer.cancel()
            self._timer, self._timer_s = self._loop.call_at(deadline_s, self._check_deadline), deadline_s

    def _check_deadline(self) -> None:
        self._timer = None
        if self._deadline_s is None:
            return
        if (left_s := self._deadline_s - self._loop.time()) > 0:
            self._close_in(left_s)
        elif self._incoming or self._held_bytes:
            self.transport.abort()
        else:
            # A slow client may still be reading its last answer.
            self.transport.close()
