"""What every API's response has in common."""

import secrets
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, Literal

import msgspec

from commutator.frontend.formats.answers import Answer
from commutator.pipeline.generation import Delta, Generation, Usage
from commutator.protocol import pieces
from commutator.protocol.chunks import TokenLogprobs
from commutator.protocol.errors import Fault, RequestError

encode = msgspec.json.Encoder().encode

STATUS = {
    Fault.INVALID_REQUEST: 400,
    Fault.UNAUTHORIZED: 401,
    Fault.NOT_FOUND: 404,
    Fault.SLOW_CONSUMER: 408,
    Fault.TOO_LARGE: 413,
    Fault.OVERLOADED: 429,
    Fault.INTERNAL: 500,
    Fault.UNAVAILABLE: 503,
}


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


class Reply(ABC):
    """Writes the response to one request, whole or as server-sent events."""

    # The opening and the closing events repeat this much of the request.
    repeated_bytes = 0

    @abstractmethod
    def whole(self, answers: list[Answer], usage: Usage) -> dict[str, Any]: ...

    @abstractmethod
    def opening_events(self, generation: Generation) -> bytes:
        """Returns the events that start the stream. It is called before `event`."""

    @abstractmethod
    def event(self, delta: Delta) -> bytes: ...

    def around_text(self, index: int) -> tuple[bytes, bytes] | None:
        """If this choice's events differ only in their text, returns what stands before and after its JSON."""
        return None

    @abstractmethod
    def closing_events(self, usage: Usage) -> bytes: ...

    @abstractmethod
    def error_events(self, error: RequestError) -> bytes: ...


@dataclass(slots=True)
class ContentBlock:
    """Holds a stretch of reasoning or of text, or one tool call with its arguments as the text."""

    kind: Literal["reasoning", "text", "call"]
    id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)
    logprobs: list[TokenLogprobs] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockReply(Reply):
    """Serves the APIs whose one answer is a list of blocks. Their events concern the last block."""

    def __init__(self) -> None:
        self.blocks: list[ContentBlock] = []
        self.finish_reason: str | None = None
        self.stop: str | None = None
        self._call_index: object = None
        self._logprobs: list[TokenLogprobs] = []

    def whole(self, answers: list[Answer], usage: Usage) -> dict[str, Any]:
        (answer,) = answers
        for delta in answer.deltas:
            self.event(delta)
        return self.result(usage)

    def event(self, delta: Delta) -> bytes:
        extra = delta.extra or {}
        events = self._write("reasoning", extra.get("reasoning_content") or extra.get("reasoning") or "")
        # The logprobs of tokens that end inside a character go with the text that completes it.
        self._logprobs = [] if extra else self._logprobs + (delta.logprobs or [])
        if delta.text:
            events += self._write("text", delta.text, self._logprobs)
            self._logprobs = []
        for call in extra.get("tool_calls") or ():
            function = call.get("function") or {}
            if (call.get("index") or 0) != self._call_index or call.get("id") not in (None, "", self.blocks[-1].id):
                self._call_index = call.get("index") or 0
                events += self._open(
                    ContentBlock("call", call.get("id") or new_id("call_"), function.get("name") or "")
                )
            events += self._write("call", function.get("arguments") or "")
        if delta.finish_reason:
            self.finish_reason, self.stop = delta.finish_reason, delta.stop
            events += self.closed(self.blocks[-1]) if self.blocks else b""
        return events

    def _write(
        self, kind: Literal["reasoning", "text", "call"], text: str, logprobs: list[TokenLogprobs] | None = None
    ) -> bytes:
        if not text:
            return b""
        events = b"" if self.blocks and self.blocks[-1].kind == kind else self._open(ContentBlock(kind, new_id("")))
        self.blocks[-1].pieces.append(text)
        self.blocks[-1].logprobs += logprobs or ()
        return events + self.grew(self.blocks[-1], text, logprobs or [])

    def _open(self, block: ContentBlock) -> bytes:
        events = self.closed(self.blocks[-1]) if self.blocks else b""
        self.blocks.append(block)
        return events + self.opened(block)

    @abstractmethod
    def result(self, usage: Usage) -> dict[str, Any]: ...

    @abstractmethod
    def opened(self, block: ContentBlock) -> bytes: ...

    @abstractmethod
    def grew(self, block: ContentBlock, text: str, logprobs: list[TokenLogprobs]) -> bytes: ...

    @abstractmethod
    def closed(self, block: ContentBlock) -> bytes: ...


def typed_event(kind: str, **fields: Any) -> bytes:
    # Unlike formatting, joining lets go of the GIL while it copies a long event.
    return b"".join((b"event: %b\ndata: " % kind.encode(), pieces.encode({"type": kind, **fields}), b"\n\n"))
