"""One HTTP request: its head, its body as that arrives, and the writing of its response."""

import asyncio
import time
from collections.abc import Callable
from email.utils import formatdate
from functools import lru_cache
from http import HTTPStatus
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

import httptools
import msgspec

from commutator.frontend.http.paced_transport import PIECE_BYTES
from commutator.protocol.errors import Fault, RequestError

if TYPE_CHECKING:
    from commutator.frontend.http.connection import Connection

JSON = b"content-type: application/json\r\n"
_encode = msgspec.json.Encoder().encode
_LAST_CHUNK = b"0\r\n\r\n"


class ClientGone(Exception):
    """The client closed its connection before it had sent the whole request."""


@lru_cache(maxsize=16)
def _first_lines(status: int, second: int) -> bytes:
    return f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\ndate: {formatdate(second, usegmt=True)}\r\n".encode()


def response_head(status: int, headers: bytes) -> bytes:
    return b"%b%b\r\n" % (_first_lines(status, int(time.time())), headers)


class HttpRequest:
    """A response's headers are given as whole lines. They are sent unchecked, so a client's text must be made safe."""

    __slots__ = (
        "_chunked", "_connection", "_expects_continue", "_held", "_on_leaving", "_pieces", "_transport",
        "_unsent", "_waiter", "answered", "body_ended", "extra_headers", "headers", "keep_alive", "left",
        "method", "path", "query", "responding", "unread_bytes",
    )  # fmt: skip

    def __init__(
        self,
        connection: "Connection",
        method: str,
        url: bytes,
        headers: dict[bytes, bytes],
        http_1_1: bool,
        keep_alive: bool,
    ) -> None:
        self._connection = connection
        self._transport = connection.transport
        self.method = method
        parts = httptools.parse_url(url)
        path = (parts.path or b"/").decode("ascii")
        self.path = unquote(path) if "%" in path else path
        self.query = parts.query or b""
        # The names are in lower case. A name that is repeated has its first value.
        self.headers = headers
        # HTTP/1.0 has no chunks, and its stream ends with the connection.
        self._chunked = http_1_1
        self.keep_alive = keep_alive
        self._expects_continue = b"expect" in headers and http_1_1 and headers[b"expect"].lower() == b"100-continue"
        # These bytes wait for the next part of the body, and the others for the end of this turn of the loop.
        self._held = b""
        self._unsent: list[bytes] = []
        self._pieces: list[bytes] = []
        self.unread_bytes = 0
        self._waiter: asyncio.Future[None] | None = None
        self._on_leaving: Callable[[], object] | None = None
        # These go into the response, whatever it turns out to be.
        self.extra_headers = b""
        self.body_ended = self.responding = self.answered = self.left = False

    def check_capacity(self) -> None:
        if not self._connection.capacity.admits_request():
            message = "This frontend is at its limit of open files. Try again."
            raise RequestError(Fault.UNAVAILABLE, message, code="too_many_connections")

    def take_body(self) -> bytes:
        """Returns what has arrived of the body since the last call."""
        body = b"".join(self._pieces)
        self._pieces.clear()
        self.unread_bytes = 0
        return body

    async def next_piece(self) -> tuple[bytes, bool]:
        """Returns a piece of the body, and whether more follow."""
        if self._expects_continue and not self.body_ended:
            self._expects_continue = False
            self._transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        while not (self._pieces or self.body_ended or self.left):
            await self._wait()
        if self.left:
            raise ClientGone
        piece = self.take_body()
        self._connection.regulate_reading()
        return piece, not self.body_ended

    def on_leaving(self, callback: Callable[[], object] | None) -> None:
        """Calls back when the client leaves, which spares each request a task that would only wait for that."""
        self._on_leaving = callback
        if callback and self.left:
            callback()

    def send_json(self, status: int, value: Any, headers: bytes = b"") -> None:
        self.send(status, JSON + headers, _encode(value))

    def send(self, status: int, headers: bytes, body: bytes = b"") -> None:
        length = b"" if status == HTTPStatus.NO_CONTENT else b"content-length: %d\r\n" % len(body)
        head, body = self._head(status, headers + length), b"" if self.method == "HEAD" else body
        # Joining a long body to its head would copy it.
        if len(body) > PIECE_BYTES:
            self._transport.write(head)
            self._transport.write(body)
        else:
            self._transport.write(head + body)
        self._end()

    def start_stream(self, headers: bytes, length: int | None = None) -> None:
        """Starts a 200 response. `write` sends each part of its body, and `end_stream` the last."""
        if length is not None:
            self._chunked = False
            headers += b"content-length: %d\r\n" % length
        self._held = self._head(200, headers + b"transfer-encoding: chunked\r\n" if self._chunked else headers)

    def write(self, part: bytes) -> bool:
        """Returns False if the writer should `drain` first. All the parts of one turn of the loop leave together."""
        if len(part) > PIECE_BYTES:
            self._write_long(part)
        elif part:
            if not self._unsent:
                flusher = self._connection.flusher
                if not flusher.due:
                    flusher.schedule()
                flusher.due.append((self._transport, self._unsent))
            self._unsent.append(self._held + self._framed(part))
            self._held = b""
        return not self._transport.behind

    def hold(self, part: bytes) -> None:
        """Takes a part that another will soon follow, so that the two can share a write."""
        self._held = b"".join([*self._unsent, self._held, self._framed(part)])
        self._unsent.clear()

    def json_writer(self, before: bytes, after: bytes) -> Callable[[str], bool]:
        """Returns a `write` for a JSON string between these bytes. It runs for every token, so it is one call."""
        if self._held or not self._chunked:
            return lambda text: self.write(before + _encode(text) + after)
        chunk = b"%%x\r\n%b%%b%b\r\n" % (before.replace(b"%", b"%%"), after.replace(b"%", b"%%"))
        size, unsent, flusher = len(before) + len(after), self._unsent, self._connection.flusher
        due, transport = flusher.due, self._transport
        outbox = transport, unsent

        def write(text: str) -> bool:
            if not unsent:
                if not due:
                    flusher.schedule()
                due.append(outbox)
            value = _encode(text)
            unsent.append(chunk % (size + len(value), value))
            return not transport.behind

        return write

    def end_stream(self, part: bytes = b"") -> None:
        if len(part) > PIECE_BYTES:
            self._write_long(part)
            part = b""
        self._transport.write(
            b"".join([*self._unsent, self._held, self._framed(part), _LAST_CHUNK if self._chunked else b""])
        )
        self._unsent.clear()
        self._end()

    def _write_long(self, part: bytes) -> None:
        """Frames the part without copying it."""
        before, after = (b"%x\r\n" % len(part), b"\r\n") if self._chunked else (b"", b"")
        for data in (b"".join([*self._unsent, self._held, before]), part, after):
            self._transport.write(data)
        self._unsent.clear()
        self._held = b""

    def _framed(self, part: bytes) -> bytes:
        return b"%x\r\n%b\r\n" % (len(part), part) if self._chunked and part else part

    async def drain(self) -> None:
        """Waits until the client has read most of what it was sent, or has left."""
        while self._transport.behind and not self.left:
            await self._wait()

    def _head(self, status: int, headers: bytes) -> bytes:
        self.responding = True
        if self._expects_continue and not self.body_ended:
            # The client may or may not send its body now, so nobody can tell where a next request would start.
            self.keep_alive = False
        closing = b"" if self.keep_alive else b"connection: close\r\n"
        return response_head(status, headers + self.extra_headers + closing)

    def _end(self) -> None:
        self.answered = True
        self._on_leaving = None
        self._pieces.clear()
        self.unread_bytes = 0
        if not self.left:
            self._connection.answered(self)

    async def _wait(self) -> None:
        """Each choice of an answer may be waiting, and cancelling one must not disturb the others."""
        if self._waiter is None:
            self._waiter = asyncio.get_running_loop().create_future()
        await asyncio.shield(self._waiter)

    def _wake(self) -> None:
        if waiter := self._waiter:
            self._waiter = None
            waiter.set_result(None)

    # The connection calls the rest.

    def add_piece(self, piece: bytes) -> None:
        if not self.answered:
            self._pieces.append(piece)
            self.unread_bytes += len(piece)
            self._wake()

    def end_body(self) -> None:
        self.body_ended = True
        self._wake()

    def client_caught_up(self) -> None:
        self._wake()

    def client_left(self) -> None:
        self.left = True
        self._wake()
        if self._on_leaving:
            self._on_leaving()
