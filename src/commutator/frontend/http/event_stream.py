"""Writes a streamed response without waking its task for each token."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from commutator.frontend.formats.reply import Reply
from commutator.frontend.http.asgi import Headers, Send
from commutator.frontend.http.connection import Shortcut
from commutator.pipeline.generation import Delta, Generation, Sink

# Without the last, nginx holds the events back.
_HEADERS = b"content-type: text/event-stream; charset=utf-8\r\ncache-control: no-cache\r\nx-accel-buffering: no\r\n"


class Flusher:
    """Writes every stream that has events, at the end of this turn of the event loop. There is no timer."""

    def __init__(self) -> None:
        self._due: list[EventStream] = []
        self._call_soon = asyncio.get_running_loop().call_soon

    def add(self, stream: "EventStream") -> None:
        if not self._due:
            self._call_soon(self._flush)
        self._due.append(stream)

    def _flush(self) -> None:
        due, self._due = self._due, []
        for stream in due:
            stream.flush()


class EventStream(Sink):
    """The response starts with the first delta, so that until then a refusal can still be a plain HTTP error."""

    __slots__ = (
        "_blocked", "_ends_at_once", "_event", "_events", "_flusher", "_headers", "_opening", "_shortcut", "has_output",
        "reply",
    )  # fmt: skip

    def __init__(
        self, shortcut: Shortcut, flusher: Flusher, reply: Reply, generation: Generation, headers: Callable[[], Headers]
    ) -> None:
        self._shortcut = shortcut
        self._flusher = flusher
        self._opening = reply.opening_events(generation)
        self._event = reply.event
        self.reply = reply
        # This is None once the response has started.
        self._headers: Callable[[], Headers] | None = headers
        self._events: list[bytes] = []
        self._ends_at_once = generation.ends_with_last_delta
        # This task waits for the client to read.
        self._blocked: asyncio.Task[None] | None = None
        self.has_output = False

    def put(self, delta: Delta) -> bool:
        if not self._events:
            self.has_output = True
            if not (delta.finish_reason and self._ends_at_once):
                self._flusher.add(self)
        self._events.append(self._event(delta))
        return self._blocked is None

    async def drain(self) -> None:
        while self._blocked:
            await asyncio.wait([self._blocked])

    def start_over(self) -> bool:
        return not self.has_output

    async def end(self, send: Send, last_events: bytes) -> None:
        if self._blocked:
            await self.drain()
        # As in `write_chunk`, the socket may just have failed.
        with suppress(OSError, RuntimeError):
            await send({"type": "http.response.body", "body": self._take() + last_events})

    def abandon(self) -> None:
        # The function refers to the exchange, which refers to us.
        self._headers = None
        self._events.clear()
        if self._blocked:
            self._blocked.cancel()

    def flush(self) -> None:
        if self._events and self._blocked is None:
            if self._shortcut.client_is_behind:
                self._blocked = asyncio.create_task(self._flush_later())
            elif body := self._take():
                self._shortcut.write_chunk(body)

    async def _flush_later(self) -> None:
        try:
            await self._shortcut.drain()
        finally:
            self._blocked = None
        self.flush()

    def _take(self) -> bytes:
        body = b"".join(self._events)
        self._events.clear()
        if self._headers is None:
            return body
        self._shortcut.start_stream(_HEADERS + b"".join([b"%b: %b\r\n" % pair for pair in self._headers()]))
        self._headers = None
        return self._opening + body
