"""Reads one streamed answer from an OpenAI-compatible server."""

import asyncio
import re
import time
from collections.abc import Callable
from typing import Any, Protocol

import msgspec
from msgspec import Struct

from commutator.engines.common.servers.messages import (
    DONE,
    EventSplitter,
    check_size,
    cut_short,
    decode,
    error_from,
)
from commutator.protocol.chunks import Chunk, ChunkChoice, ChunkUsage
from commutator.proxy.client import Connection, Response

# A quote inside a string has a backslash before it, so this matches only a real field.
_TEXT_FIELD = re.compile(rb'"(?:content|text)"\s*:\s*("(?:[^"\\]++|\\.)++")')


class ChunkReceiver(Protocol):
    def push(self, output: Chunk) -> bool:
        """Returns False to ask for a `drain`, and so does a text writer."""

    def text_writer(self) -> Callable[[str], bool] | None:
        """If the last chunk held nothing but one choice's text, returns what takes more text for that choice."""

    async def drain(self) -> None: ...


class _Event(Struct):
    choices: list[ChunkChoice] | None = None
    usage: ChunkUsage | None = None
    error: Any = None
    object: Any = None


_decode_text = msgspec.json.Decoder(str).decode


class Answer(Response):
    """Nearly every event differs from the one before only in its text. Those events are compared, and not parsed."""

    __slots__ = (
        "_after", "_before", "_behind", "_connection", "_error", "_error_body", "_events", "_finished", "_on_output",
        "_put_text", "_receiver", "_status", "_text", "_waiter", "ended", "events", "reported_events", "reported_s",
        "stale",
    )  # fmt: skip

    def __init__(self, receiver: ChunkReceiver, on_output: Callable[[], None]) -> None:
        self._receiver = receiver
        # This is called before the first chunk is passed on.
        self._on_output = on_output
        self._connection: Connection | None = None
        self._events = EventSplitter()
        self._status = 0
        # This is None if the response is a stream.
        self._error_body: bytearray | None = None
        # These are the bytes around the text in the last event, and where the text lies. They hold with `_put_text`.
        self._before, self._after, self._text = b"", b"", slice(0)
        self._put_text: Callable[[str], bool] | None = None
        self._waiter: asyncio.Future[None] | None = None
        self._error: Exception | None = None
        self._finished = self._behind = self.ended = self.stale = False
        self.events = 0
        # The worker knows of this many events, the last of which came at about this time.
        self.reported_events = 0
        self.reported_s = 0.0

    async def read(self, connection: Connection, request: bytes) -> None:
        """Returns at the answer's end. If it is `stale` afterwards, it can be read again from another connection."""
        if self.stale:
            self._error, self.ended, self.stale = None, False, False
        self._connection = connection
        try:
            if self.ended:
                # It has failed while the connection was being made.
                connection.transport.abort()
            else:
                connection.send(request, self)
            while not self.ended:
                if self._behind:
                    await self._receiver.drain()
                    self._behind = False
                    connection.set_reading(self, True)
                else:
                    self._waiter = asyncio.get_running_loop().create_future()
                    await self._waiter
        finally:
            connection.release(self, cancel=not self.ended or self._error is not None)
        if self._error:
            raise self._error

    def start(self, status: int, content_type: bytes) -> None:
        if status != 200 or not content_type.lower().startswith(b"text/event-stream"):
            self._status, self._error_body = 500 if status == 200 else status, bytearray()

    def feed(self, piece: bytes) -> None:
        if self._put_text and piece.startswith(self._before) and piece.endswith(self._after):
            try:
                text = _decode_text(piece[self._text])
            except (msgspec.DecodeError, UnicodeError):
                text = ""
            if text:
                self.events += 1
                if not self._put_text(text):
                    self._pause()
                return
        if self._error_body is not None:
            self._error_body += piece
            check_size(len(self._error_body))
        elif not self.ended:
            self._read_events(piece)

    def _read_events(self, piece: bytes) -> None:
        self._put_text, whole, before = None, self._events.is_empty, self.events
        for data in self._events.split(piece):
            if data == DONE:
                self._end()
                return
            self._read_event(data)
        if whole and self.events == before + 1 and self._events.is_empty:
            self._learn(piece)

    def _read_event(self, data: bytes) -> None:
        event = decode(data, _Event)
        if event.error or event.object == "error":
            raise error_from(500, data)
        if not self.events:
            self.reported_events, self.reported_s = 1, time.monotonic()
            self._on_output()
        self.events += 1
        choices = event.choices or []
        for choice in choices:
            if choice.finish_reason:
                self._finished = True
        if not self._receiver.push(Chunk(choices, event.usage)):
            self._pause()

    def _learn(self, piece: bytes) -> None:
        found = _TEXT_FIELD.search(piece)
        # With a second such field, there is no telling which one holds the text.
        if found and not _TEXT_FIELD.search(piece, found.end()):
            start, end = found.span(1)
            self._before, self._after, self._text = piece[:start], piece[end:], slice(start, end - len(piece))
            self._put_text = self._receiver.text_writer()

    def end(self) -> None:
        if self._error_body is not None:
            raise error_from(self._status, bytes(self._error_body))
        if not (self._finished or self.ended):
            raise cut_short()
        self._end()

    def fail(self, error: Exception, *, stale: bool = False) -> None:
        if not self.ended:
            self._error, self.stale = error, stale
            self._end()

    def _end(self) -> None:
        self.ended, self._put_text = True, None
        self._wake()

    def _pause(self) -> None:
        if self._connection and not self._behind:
            self._behind = True
            self._connection.set_reading(self, False)
            self._wake()

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)
