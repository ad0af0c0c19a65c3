"""The calling end of a connection."""

import asyncio
import itertools
from collections.abc import Callable
from typing import Any, Generic, Self, TypeVar

import msgspec

from commutator.protocol.channel import Channel
from commutator.protocol.errors import Fault, RequestError
from commutator.runtime.wire import (
    HELLO_TIMEOUT_S,
    ITEM_OVERHEAD_BYTES,
    MAX_PAYLOAD_BYTES,
    WINDOW_BYTES,
    Call,
    CallerFrame,
    Credit,
    FramedProtocol,
    ServerFrame,
    encode,
)

T = TypeVar("T")

# Only a server that ignores the window can reach this.
_MAX_BUFFERED_ITEMS = WINDOW_BYTES // ITEM_OVERHEAD_BYTES + 1


class RemoteStream(Generic[T]):
    """The outputs of one call. Closing it before its end cancels the call."""

    __slots__ = ("_channel", "_connection", "_consumed_bytes", "_decode", "_id", "backlog", "on_first_output")

    def __init__(
        self, connection: "Connection", stream_id: int, items: Channel[bytes], decode: Callable[[bytes], T]
    ) -> None:
        self._connection = connection
        self._id = stream_id
        self._channel = items
        # Outputs that have arrived and can be read without a wait.
        self.backlog = items.items
        self._decode = decode
        self._consumed_bytes = 0
        self.on_first_output: Callable[[], None] | None = None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        while not self.backlog:
            await self._channel.arrival()
        item = self.backlog.popleft()
        if self.on_first_output:
            self.on_first_output()
            self.on_first_output = None
        self._consumed_bytes += len(item) + ITEM_OVERHEAD_BYTES
        if self._consumed_bytes >= WINDOW_BYTES // 2:
            self._connection.send(CallerFrame(credits=[Credit(self._id, self._consumed_bytes)]))
            self._consumed_bytes = 0
        try:
            return self._decode(item)
        except msgspec.DecodeError as error:
            raise RequestError(Fault.INTERNAL, f"The worker sent an output that cannot be read: {error}") from error

    def close(self) -> None:
        self._connection.cancel(self._id)


class Connection(FramedProtocol[ServerFrame]):
    def __init__(self) -> None:
        super().__init__(ServerFrame)
        self._streams: dict[int, Channel[bytes]] = {}
        self._stream_ids = itertools.count()
        self._settled = asyncio.Event()
        self._close_when_idle = False
        self.lost = asyncio.Event()

    @staticmethod
    async def open(host: str, port: int) -> "Connection":
        try:
            async with asyncio.timeout(HELLO_TIMEOUT_S):
                _, connection = await asyncio.get_running_loop().create_connection(Connection, host, port)
        except (OSError, OverflowError, UnicodeError) as error:
            reason = str(error) or "it did not answer"
            raise RequestError(Fault.UNAVAILABLE, f"Cannot reach {host}:{port}: {reason}") from error
        try:
            await connection._settled.wait()
            if connection.lost.is_set():
                raise RequestError(Fault.UNAVAILABLE, f"Cannot use {host}:{port}: {connection.close_reason}")
        except BaseException:
            connection.close()
            raise
        return connection

    def call(self, instance: int, method: str, request: Any, decoder: msgspec.msgpack.Decoder[T]) -> RemoteStream[T]:
        """Send the request now. The caller must close the stream."""
        if self.transport.is_closing():
            raise self._lost_error()
        payload = encode(request)
        if len(payload) > MAX_PAYLOAD_BYTES:
            raise RequestError(Fault.TOO_LARGE, f"The request is larger than {MAX_PAYLOAD_BYTES >> 20} MiB.")
        stream_id = next(self._stream_ids)
        items = self._streams[stream_id] = Channel(_MAX_BUFFERED_ITEMS)
        self.send(CallerFrame(calls=[Call(stream_id, instance, method, payload)]))
        return RemoteStream(self, stream_id, items, decoder.decode)

    def cancel(self, stream_id: int) -> None:
        if stream_id in self._streams:
            self.send(CallerFrame(cancels=[stream_id]))
            self._end(stream_id, None)

    def close(self) -> None:
        self.transport.abort()

    def close_when_idle(self) -> None:
        self._close_when_idle = True
        if not self._streams:
            self.transport.close()

    def greeted(self) -> None:
        self._settled.set()

    def frame_received(self, frame: ServerFrame) -> None:
        streams = self._streams
        for stream_id, item in zip(frame.streams, frame.items, strict=True):
            items = streams.get(stream_id)
            if items is not None and not items.put(item):
                self.cancel(stream_id)
        for end in frame.ends:
            if end.stream in streams:
                self._end(end.stream, end.failure.to_error() if end.failure else None)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self.lost.set()
        self._settled.set()
        for stream_id in list(self._streams):
            self._end(stream_id, self._lost_error())

    def _end(self, stream_id: int, error: RequestError | None) -> None:
        self._streams.pop(stream_id).close(error)
        if self._close_when_idle:
            self.close_when_idle()

    def _lost_error(self) -> RequestError:
        return RequestError(Fault.UNAVAILABLE, f"The worker was lost: {self.close_reason}. Try again.")
