"""The calling end of a connection."""

import asyncio
import itertools
from collections import deque
from collections.abc import Callable
from typing import Any, Generic, Self, TypeVar

import msgspec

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

_CREDIT_BYTES = WINDOW_BYTES // 2
# Only a server that ignores the window can reach this.
_MAX_BUFFERED_ITEMS = WINDOW_BYTES // ITEM_OVERHEAD_BYTES + 1


class RemoteStream(Generic[T]):
    """The outputs of one call. Iterate over it or `forward` it. Closing it before its end cancels the call."""

    __slots__ = (
        "_backlog", "_connection", "_consume", "_consumed_bytes", "_decode", "_ended", "_error", "_id", "_taken",
        "_waiter", "on_first_output",
    )  # fmt: skip

    def __init__(self, connection: "Connection", stream_id: int, decode: Callable[[bytes], T]) -> None:
        self._connection = connection
        self._id = stream_id
        self._decode = decode
        self._backlog: deque[bytes] = deque()
        self._consume: Callable[[T], bool] | None = None
        self._consumed_bytes = 0
        self._taken: list[T] = []
        self._waiter: asyncio.Future[None] | None = None
        self._ended = False
        self._error: Exception | None = None
        self.on_first_output: Callable[[], None] | None = None

    async def forward(self, consume: Callable[[T], bool]) -> bool:
        """Call `consume` with each output, until it returns False (then True is returned) or the stream ends.

        It is called as the output is read from the socket. Waking a task instead would add a third to a token's cost.
        """
        self._consume = consume
        try:
            while self._backlog and self._consume is not None:
                self.receive(self._backlog.popleft())
            if self._consume is not None and not self._ended:
                self._waiter = asyncio.get_running_loop().create_future()
                await self._waiter
            if self._consume is None:
                return True
        finally:
            self._consume = None
        if self._error:
            raise self._error
        return False

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        # An output can be left over from a wait that was cancelled just as it arrived.
        if self._taken or await self.forward(self._take):
            return self._taken.pop()
        raise StopAsyncIteration

    def _take(self, output: T) -> bool:
        self._taken.append(output)
        return False

    def close(self) -> None:
        self._connection.cancel(self._id)

    def receive(self, item: bytes) -> None:
        """Never raises or waits, because the connection that calls it serves other streams too."""
        consume = self._consume
        if consume is None:
            self._backlog.append(item)
            if len(self._backlog) > _MAX_BUFFERED_ITEMS:
                self._fail(RequestError(Fault.INTERNAL, "The worker sent more than this stream had room for."))
            return
        if self.on_first_output:
            self.on_first_output()
            self.on_first_output = None
        self._consumed_bytes += len(item) + ITEM_OVERHEAD_BYTES
        if self._consumed_bytes >= _CREDIT_BYTES:
            self._connection.send(CallerFrame(credits=[Credit(self._id, self._consumed_bytes)]))
            self._consumed_bytes = 0
        try:
            if not consume(self._decode(item)):
                self._consume = None
                self._wake()
        except msgspec.DecodeError as error:
            self._fail(RequestError(Fault.INTERNAL, f"The worker sent an output that cannot be read: {error}"))
        except Exception as error:
            self._fail(error)

    def end(self, error: Exception | None) -> None:
        self._ended = True
        self._error = error
        self._wake()

    def _fail(self, error: Exception) -> None:
        self._backlog.clear()
        self.close()
        self.end(error)

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)


class Connection(FramedProtocol[ServerFrame]):
    def __init__(self) -> None:
        super().__init__(ServerFrame)
        self._streams: dict[int, RemoteStream[Any]] = {}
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
        stream = self._streams[stream_id] = RemoteStream(self, stream_id, decoder.decode)
        self.send(CallerFrame(calls=[Call(stream_id, instance, method, payload)]))
        return stream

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
            if stream := streams.get(stream_id):
                stream.receive(item)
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
        self._streams.pop(stream_id).end(error)
        if self._close_when_idle:
            self.close_when_idle()

    def _lost_error(self) -> RequestError:
        return RequestError(Fault.UNAVAILABLE, f"The worker was lost: {self.close_reason}. Try again.")
