"""The serving end of a connection: one task for each stream, and one frame for all that are ready."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

import msgspec

from commutator.protocol.errors import Fault, RequestError, invalid
from commutator.runtime.wire import (
    ITEM_OVERHEAD_BYTES,
    MAX_PAYLOAD_BYTES,
    WINDOW_BYTES,
    Call,
    CallerFrame,
    End,
    Failure,
    FramedProtocol,
    ServerFrame,
    encode,
)

log = logging.getLogger(__name__)

_EARLY_FLUSH_BYTES = 1 << 20


@dataclass(frozen=True)
class Method:
    handler: Callable[[Any], AsyncGenerator[Any, None]]
    request_type: Any = Any
    # A subscription has no end of its own, so a shutdown does not wait for it.
    subscription: bool = False


class _Stream:
    __slots__ = ("credit", "credited", "task")

    task: asyncio.Task[None]

    def __init__(self) -> None:
        self.credit = WINDOW_BYTES
        self.credited = asyncio.Event()


class Server:
    """Serves the methods of every instance in this process on one port."""

    def __init__(self) -> None:
        self.instances: dict[int, Mapping[str, Method]] = {}
        self.connections: set[_Connection] = set()
        self.calls: set[asyncio.Task[None]] = set()
        self.subscriptions: set[asyncio.Task[None]] = set()
        self._listener: asyncio.Server | None = None

    async def listen(self, host: str, port: int) -> int:
        self._listener = await asyncio.get_running_loop().create_server(lambda: _Connection(self), host, port)
        return int(self._listener.sockets[0].getsockname()[1])

    async def drain(self, timeout_s: float) -> None:
        """Refuse new calls, and give those in flight time to end."""
        self.instances.clear()
        if self.calls:
            await asyncio.wait(self.calls, timeout=timeout_s)

    async def close(self) -> None:
        if self._listener:
            self._listener.close()
        for connection in list(self.connections):
            connection.close()
        if tasks := self.calls | self.subscriptions:
            await asyncio.wait(tasks, timeout=1)


class _Connection(FramedProtocol[CallerFrame]):
    def __init__(self, server: Server) -> None:
        super().__init__(CallerFrame)
        self._server = server
        self._loop = asyncio.get_running_loop()
        self._streams: dict[int, _Stream] = {}
        self._outbox: ServerFrame | None = None
        self._outbox_bytes = 0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._server.connections.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._server.connections.discard(self)
        self._cancel_all()

    def close(self) -> None:
        self._flush()
        self.transport.close()
        self._cancel_all()

    def _cancel_all(self) -> None:
        while self._streams:
            self._streams.popitem()[1].task.cancel()

    def frame_received(self, frame: CallerFrame) -> None:
        for call in frame.calls:
            self._start(call)
        for credit in frame.credits:
            if stream := self._streams.get(credit.stream):
                stream.credit += credit.size
                stream.credited.set()
        for stream_id in frame.cancels:
            if stream := self._streams.pop(stream_id, None):
                stream.task.cancel()

    def _start(self, call: Call) -> None:
        if call.stream in self._streams:
            raise ValueError(f"stream {call.stream} is already open")
        methods = self._server.instances.get(call.instance)
        if methods is None:
            self._end(call.stream, RequestError(Fault.UNAVAILABLE, "The worker has left. Try again."))
        elif (method := methods.get(call.method)) is None:
            self._end(call.stream, RequestError(Fault.NOT_FOUND, f"This instance does not serve {call.method!r}."))
        else:
            stream = self._streams[call.stream] = _Stream()
            stream.task = self._loop.create_task(self._serve(call, method, stream))
            owner = self._server.subscriptions if method.subscription else self._server.calls
            owner.add(stream.task)
            stream.task.add_done_callback(owner.discard)

    async def _serve(self, call: Call, method: Method, stream: _Stream) -> None:
        failure = None
        try:
            async with aclosing(method.handler(_decode_request(call, method))) as outputs:
                async for output in outputs:
                    stream.credit -= self._send_item(call.stream, encode(output))
                    while stream.credit <= 0:
                        stream.credited.clear()
                        await stream.credited.wait()
        except RequestError as error:
            failure = error
        except asyncio.CancelledError:
            if call.stream not in self._streams:
                raise
            # Nobody here cancelled it: the handler awaited something that was cancelled.
            failure = RequestError(Fault.INTERNAL, "The worker's own work on this request was cancelled.")
        except Exception as error:
            log.exception("A call to %r failed", call.method)
            failure = RequestError(Fault.INTERNAL, f"{type(error).__name__}: {error}")
        if self._streams.pop(call.stream, None):
            self._end(call.stream, failure)

    def _send_item(self, stream_id: int, item: bytes) -> int:
        if len(item) > MAX_PAYLOAD_BYTES:
            raise RequestError(Fault.INTERNAL, f"One output was larger than {MAX_PAYLOAD_BYTES >> 20} MiB.")
        outbox = self._outbox or self._open_outbox()
        outbox.streams.append(stream_id)
        outbox.items.append(item)
        size = len(item) + ITEM_OVERHEAD_BYTES
        self._outbox_bytes += size
        if self._outbox_bytes > _EARLY_FLUSH_BYTES:
            self._flush()
        return size

    def _end(self, stream_id: int, error: RequestError | None) -> None:
        outbox = self._outbox or self._open_outbox()
        outbox.ends.append(End(stream_id, Failure.of(error) if error else None))

    def _open_outbox(self) -> ServerFrame:
        # An engine step wakes all of its streams at once, so they are ahead of this flush in the loop's queue.
        # That makes one frame a step, for any engine and with no timer.
        self._loop.call_soon(self._flush)
        self._outbox = ServerFrame()
        return self._outbox

    def _flush(self) -> None:
        if self._outbox:
            self.send(self._outbox)
            self._outbox = None
            self._outbox_bytes = 0


def _decode_request(call: Call, method: Method) -> Any:
    try:
        return msgspec.msgpack.decode(call.request, type=method.request_type)
    except msgspec.DecodeError as error:
        raise invalid(f"The request does not fit {call.method!r}: {error}") from error
