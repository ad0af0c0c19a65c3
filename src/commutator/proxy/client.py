"""Posts to one HTTP server on kept connections. A response is handed over as it is read, so no task wakes for it."""

import asyncio
import ssl
import time
from abc import ABC, abstractmethod
from functools import cache
from typing import cast
from urllib.parse import quote, urlsplit

import httptools

from commutator.engines.common.servers.messages import CONNECT_S, connection_failed, no_connection, unreadable

# A connection that has been idle for long may have been forgotten on the way, and would then only hang.
IDLE_S = 15.0
# A kept connection that closes within this time of a request, and with no answer, was closing already.
# llama.cpp, for one, closes a connection that has carried a stream, and does not say that it will.
_STALE_S = 1.0
# A response that its reader has finished with may take this long to end, so that its connection can be kept.
_ENDING_S = 1.0
_MAX_HEAD_BYTES = 64 << 10


class Response(ABC):
    """Is told of one response. An exception from `feed` or `end` goes to `fail`."""

    __slots__ = ()

    @abstractmethod
    def start(self, status: int, content_type: bytes) -> None: ...

    @abstractmethod
    def feed(self, piece: bytes) -> None: ...

    @abstractmethod
    def end(self) -> None: ...

    @abstractmethod
    def fail(self, error: Exception, *, stale: bool = False) -> None:
        """With `stale`, the server had closed a kept connection, and has most likely not seen the request."""


class Connection(asyncio.Protocol):
    """Carries one request at a time. The `on_` methods are the parser's callbacks."""

    transport: asyncio.Transport

    def __init__(self, client: "Client") -> None:
        self._client = client
        self._parser = httptools.HttpResponseParser(self)
        self._response: Response | None = None
        self._headers: dict[bytes, bytes] = {}
        self._in_body = self._busy = False
        self._head_bytes = 0
        self._stale_until_s = 0.0
        self._ending: asyncio.TimerHandle | None = None
        # This is zero until its first response has ended.
        self.idle_since_s = 0.0

    def send(self, request: bytes, response: Response) -> None:
        self._response, self._busy, self._head_bytes = response, True, 0
        self._stale_until_s = self.idle_since_s and time.monotonic() + _STALE_S
        if self.transport.is_closing():
            self._fail(connection_failed("the server closed it"))
        else:
            self.transport.write(request)

    def release(self, response: Response, *, cancel: bool) -> None:
        """The response is told nothing more. Closing the connection is how a server learns of a cancellation."""
        if self._response is response:
            self.set_reading(response, True)
            self._response = None
            if cancel:
                self.transport.abort()
            else:
                self._ending = asyncio.get_running_loop().call_later(_ENDING_S, self.transport.abort)

    def set_reading(self, response: Response, reading: bool) -> None:
        if self._response is response and not self.transport.is_closing():
            (self.transport.resume_reading if reading else self.transport.pause_reading)()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._client.forget(self)
        if self._ending:
            self._ending.cancel()
        # A body with neither a length nor chunks ends with its connection.
        if self._in_body and not (exc or self._headers.keys() & (b"content-length", b"transfer-encoding")):
            self._end_response()
        self._fail(connection_failed(exc or "the server closed it"))
        # It refers back to this object.
        del self._parser

    def data_received(self, data: bytes) -> None:
        if not self._in_body:
            self._head_bytes += len(data)
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self._fail(unreadable(error))
        if not self._in_body and self._head_bytes > _MAX_HEAD_BYTES:
            self._fail(unreadable(f"its headers are over {_MAX_HEAD_BYTES >> 10} KiB"))

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self._in_body:
            self._headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        if not self._busy:
            # Some servers say 408 before they close an idle connection.
            self._client.forget(self)
            self.transport.abort()
        elif (status := self._parser.get_status_code()) >= 200:
            self._in_body = True
            if self._response:
                self._response.start(status, self._headers.get(b"content-type", b""))

    def on_body(self, piece: bytes) -> None:
        if response := self._response:
            try:
                response.feed(piece)
            except Exception as error:
                self._fail(error)

    def on_message_complete(self) -> None:
        self._headers = {}
        if not self._in_body:
            return
        self._in_body = self._busy = False
        self._head_bytes = 0
        if self._ending:
            self._ending.cancel()
            self._ending = None
        self._end_response()
        if self._parser.should_keep_alive() and not self.transport.is_closing():
            self.transport.resume_reading()
            self._client.keep(self)
        else:
            self.transport.abort()

    def _end_response(self) -> None:
        response, self._response = self._response, None
        if response:
            try:
                response.end()
            except Exception as error:
                response.fail(error)

    def _fail(self, error: Exception) -> None:
        response, self._response = self._response, None
        self.transport.abort()
        if response:
            response.fail(error, stale=not self._head_bytes and time.monotonic() < self._stale_until_s)


class Client:
    def __init__(self, url: str, api_key: str | None) -> None:
        parts = urlsplit(url)
        self._tls = parts.scheme == "https"
        self._host, self._port = parts.hostname or "", parts.port or (443 if self._tls else 80)
        self._prefix = quote(parts.path, safe="/%:@!$&'()*+,;=").encode()
        self._headers = b"host: %b\r\ncontent-type: application/json\r\naccept-encoding: identity\r\n%b" % (
            parts.netloc.encode("idna"),
            f"authorization: Bearer {api_key}\r\n".encode() if api_key else b"",
        )
        self.connections: set[Connection] = set()
        # The connection that was used last is at the end.
        self._idle: dict[Connection, None] = {}

    def request(self, path: bytes, body: bytes) -> bytes:
        parts = self._prefix, path, self._headers, len(body), body
        return b"POST %b%b HTTP/1.1\r\n%bcontent-length: %d\r\n\r\n%b" % parts

    @property
    def has_idle(self) -> bool:
        return bool(self._idle)

    def take_idle(self) -> Connection | None:
        return self._idle.popitem()[0] if self._idle else None

    async def connect(self) -> Connection:
        try:
            async with asyncio.timeout(CONNECT_S):
                _, connection = await asyncio.get_running_loop().create_connection(
                    lambda: Connection(self), self._host, self._port, ssl=_tls_context() if self._tls else None
                )
        except OSError as error:
            raise no_connection(str(error) or f"it did not answer within {CONNECT_S:g} s") from None
        # It is counted only now, since uvloop never reports the loss of one whose making was cancelled.
        if not connection.transport.is_closing():
            self.connections.add(connection)
        return connection

    def keep(self, connection: Connection) -> None:
        connection.idle_since_s = time.monotonic()
        self._idle[connection] = None

    def forget(self, connection: Connection) -> None:
        self._idle.pop(connection, None)
        self.connections.discard(connection)

    def close_idle(self, now_s: float) -> None:
        while self._idle and (oldest := next(iter(self._idle))).idle_since_s < now_s - IDLE_S:
            self.forget(oldest)
            oldest.transport.abort()

    def close(self) -> None:
        self._idle.clear()
        for connection in list(self.connections):
            connection.transport.abort()


@cache
def _tls_context() -> ssl.SSLContext:
    return ssl.create_default_context()
