"""Writes a streamed response without waking its task for each token."""

from collections.abc import Callable

from commutator.frontend.formats.reply import Reply
from commutator.frontend.http.paced_transport import PIECE_BYTES
from commutator.frontend.http.request import HttpRequest
from commutator.pipeline.generation import Delta, Sink

# Without the last, nginx holds the events back.
_HEADERS = b"content-type: text/event-stream; charset=utf-8\r\ncache-control: no-cache\r\nx-accel-buffering: no\r\n"


class EventStream(Sink):
    """The response starts with the first delta, so that until then a refusal can still be a plain HTTP error."""

    __slots__ = ("_ends_at_once", "_event", "_headers", "_http", "_opening", "has_output", "reply")

    def __init__(
        self, http: HttpRequest, reply: Reply, opening: bytes, ends_at_once: bool, headers: Callable[[], bytes]
    ) -> None:
        """With `ends_at_once`, the last delta waits for `end`, so that the two share a write."""
        self._http = http
        self._opening = opening
        self._event = reply.event
        self.reply = reply
        # This is None once the response has started.
        self._headers: Callable[[], bytes] | None = headers
        self._ends_at_once = ends_at_once
        self.has_output = False

    def put(self, delta: Delta) -> bool:
        events = self._event(delta) if self.has_output else self._start() + self._event(delta)
        if delta.finish_reason and self._ends_at_once:
            self._http.hold(events)
            return True
        return self._http.write(events)

    def text_writer(self, index: int) -> Callable[[str], bool]:
        around = self.reply.around_text(index)
        return self._http.json_writer(*around) if around else super().text_writer(index)

    async def drain(self) -> None:
        await self._http.drain()

    def start_over(self) -> bool:
        return not self.has_output

    def end(self, last_events: bytes) -> None:
        self._http.end_stream(last_events if self.has_output else self._start() + last_events)

    def abandon(self) -> None:
        # The function refers to the exchange, which refers to us.
        self._headers = None

    def _start(self) -> bytes:
        headers, self._headers, self.has_output = self._headers, None, True
        assert headers is not None
        self._http.start_stream(_HEADERS + headers())
        opening, self._opening = self._opening, b""
        if len(opening) <= PIECE_BYTES:
            return opening
        # Joining it to the next event would copy it.
        self._http.write(opening)
        return b""
