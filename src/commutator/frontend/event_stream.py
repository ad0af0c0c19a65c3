"""Writes a streamed response without waking its task for each token."""

import asyncio
import types
from collections.abc import Callable, Generator
from typing import Any

from commutator.frontend.asgi import Headers, Send
from commutator.frontend.formats.reply import Reply
from commutator.pipeline.generation import Delta, Generation, Sink

_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    # Otherwise nginx holds the events back.
    (b"x-accel-buffering", b"no"),
)


class Flusher:
    """Writes every stream that has events, at the end of this turn of the event loop. There is no timer."""

    def __init__(self) -> None:
        self._due: list[EventStream] = []

    def add(self, stream: "EventStream") -> None:
        if not self._due:
            asyncio.get_running_loop().call_soon(self._flush)
        self._due.append(stream)

    def _flush(self) -> None:
        due, self._due = self._due, []
        for stream in due:
            stream.flush()


class EventStream(Sink):
    """The response starts with the first delta, so that until then a refusal can still be a plain HTTP error."""

    __slots__ = (
        "_blocked", "_event", "_events", "_flusher", "_headers", "_opening", "_send", "_write_chunk", "has_output",
        "reply",
    )  # fmt: skip

    def __init__(
        self,
        send: Send,
        write_chunk: Callable[[bytes], bool],
        flusher: Flusher,
        reply: Reply,
        generation: Generation,
        headers: Callable[[], Headers],
    ) -> None:
        self._send = send
        self._write_chunk = write_chunk
        self._flusher = flusher
        self._opening = reply.opening_events(generation)
        self._event = reply.event
        self.reply = reply
        # None once the response has started.
        self._headers: Callable[[], Headers] | None = headers
        self._events: list[bytes] = []
        # A write that is waiting for the client to read.
        self._blocked: asyncio.Task[None] | None = None
        self.has_output = False

    def put(self, delta: Delta) -> bool:
        if not self._events:
            self.has_output = True
            self._flusher.add(self)
        self._events.append(self._event(delta))
        return self._blocked is None

    async def drain(self) -> None:
        while self._blocked:
            await asyncio.wait([self._blocked])

    def start_over(self) -> bool:
        return not self.has_output

    async def end(self, last_events: bytes) -> None:
        await self.drain()
        self._events.append(last_events)
        await self._write(more=False)

    def abandon(self) -> None:
        self._events.clear()
        if self._blocked:
            self._blocked.cancel()

    def flush(self) -> None:
        """ASGI's `send` waits only when the client is behind. So start it here, and give it a task only if it does."""
        if self._events and self._blocked is None:
            if self._headers is None and self._write_chunk(b"".join(self._events)):
                self._events.clear()
                return
            steps = self._write(more=True).__await__()
            for awaited in steps:
                self._blocked = asyncio.create_task(self._finish_write(steps, awaited))
                break

    async def _finish_write(self, steps: Generator[Any, None, None], awaited: Any) -> None:
        try:
            await _resume(steps, awaited)
        finally:
            self._blocked = None
        self.flush()

    async def _write(self, *, more: bool) -> None:
        body = b"".join(self._events)
        self._events.clear()
        try:
            if self._headers:
                headers, self._headers, body = _HEADERS + self._headers(), None, self._opening + body
                await self._send({"type": "http.response.start", "status": 200, "headers": headers})
            await self._send({"type": "http.response.body", "body": body, "more_body": more})
        except (OSError, RuntimeError):
            # uvloop refuses a write to a socket that has just failed. The request learns of that as a disconnect.
            pass


@types.coroutine
def _resume(steps: Generator[Any, None, None], awaited: Any) -> Generator[Any, None, None]:
    """Go on with a coroutine that was started outside any task, and stopped at `awaited`."""
    yield awaited
    yield from steps
