"""The calling end of a connection, and of each stream on it."""

import asyncio
import hmac
import itertools
from collections import deque
from collections.abc import Callable
from typing import Any, Generic, Self, TypeVar

import msgspec

from commutator.protocol.errors import LEFT, LOST, NOT_STARTED, Fault, RequestError
from commutator.runtime.heartbeat import HEARTBEAT_S, MISSED_HEARTBEATS, STUCK_S
from commutator.runtime.network import SECRET_VARIABLE, drop_when_stalled
from commutator.runtime.parts import encode_in_parts
from commutator.runtime.stores.location import join_address
from commutator.runtime.tls import PEER_HAS_NONE, ClusterTls
from commutator.runtime.wire import (
    ITEM_OVERHEAD_BYTES,
    MAX_PAYLOAD_BYTES,
    WINDOW_BYTES,
    Call,
    CallerFrame,
    Credit,
    FramedProtocol,
    Proof,
    ServerFrame,
    encode,
)

T = TypeVar("T")

# This is short, so that an instance whose link has returned is dialled afresh, without TCP's growing pauses.
_DIAL_S = 3.0
# Together these stay well within what a frame may hold beside its largest payload.
_MAX_BATCHED_CALLS, _MAX_BATCHED_BYTES = 32, 64 << 10
_CREDIT_BYTES = WINDOW_BYTES // 2
# Only a server that ignores the window can reach this.
_MAX_BUFFERED_ITEMS = WINDOW_BYTES // ITEM_OVERHEAD_BYTES + 1


class RemoteStream(Generic[T]):
    """Yields the outputs of one call, by iteration or `forward`. Closing it before its end cancels the call."""

    __slots__ = (
        "_backlog", "_cancel", "_consume", "_consumed_bytes", "_decode", "_ended", "_error", "_id", "_loop",
        "_send", "_taken", "_waiter", "on_first_output",
    )  # fmt: skip

    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        send: Callable[[CallerFrame], None],
        cancel: Callable[[int], None],
        stream_id: int,
        decode: Callable[[bytes], T],
    ) -> None:
        self._loop = loop
        self._send = send
        self._cancel = cancel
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

        It is called as the output is read from the socket. Waking a task instead would add a quarter to a token's cost.
        """
        self._consume = consume
        try:
            while self._backlog and self._consume is not None:
                self.receive(self._backlog.popleft())
            if self._consume is not None and not self._ended:
                self._waiter = self._loop.create_future()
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
        self._backlog.clear()
        self._taken.clear()
        self._cancel(self._id)

    def receive(self, item: bytes) -> None:
        """Never raises or waits, because the connection that calls it serves other streams too."""
        consume = self._consume
        if consume is None:
            self._backlog.append(item)
            if len(self._backlog) > _MAX_BUFFERED_ITEMS:
                self.fail(RequestError(Fault.INTERNAL, "The worker sent more than this stream had room for."))
            return
        self._consumed_bytes += len(item) + ITEM_OVERHEAD_BYTES
        if self._consumed_bytes >= _CREDIT_BYTES:
            self._send(CallerFrame(credits=[Credit(self._id, self._consumed_bytes)]))
            self._consumed_bytes = 0
        try:
            if self.on_first_output:
                self.on_first_output()
                self.on_first_output = None
            if not consume(self._decode(item)):
                self._consume = None
                self._wake()
        except msgspec.DecodeError as error:
            self.fail(RequestError(Fault.INTERNAL, f"The worker sent an output that cannot be read: {error}"))
        except Exception as error:
            self.fail(error)

    def end(self, error: Exception | None) -> None:
        self._ended = True
        self._error = error
        self._wake()

    def fail(self, error: Exception) -> None:
        self.close()
        self.end(error)

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)


class _Caller(FramedProtocol[ServerFrame]):
    def __init__(self, instance: int, secret: bytes | None, tls: ClusterTls | None, *, heartbeat: bool) -> None:
        super().__init__(ServerFrame, secret, instance, heartbeat, tls)
        self._loop = asyncio.get_running_loop()
        self._settled = asyncio.Event()

    async def dial(self, host: str, port: int) -> None:
        address = join_address(host, port)
        try:
            async with asyncio.timeout(_DIAL_S):
                await self._loop.create_connection(lambda: self, host, port)
        except (OSError, OverflowError, ValueError) as error:
            reason = str(error) or "it did not answer"
            raise RequestError(Fault.UNAVAILABLE, f"Cannot reach {address}: {reason}.") from error
        try:
            await self._settled.wait()
            if self.transport.is_closing():
                raise RequestError(Fault.UNAVAILABLE, f"Cannot use {address}: {self.close_reason}.")
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self.transport.abort()

    def hello_received(self) -> None:
        assert self.peer is not None
        if self.lacks_tls:
            self.refuse(PEER_HAS_NONE)
        else:
            self.send(Proof(self.mac(b"caller", self.hello, self.peer)))

    def proof_received(self, proof: Proof) -> None:
        assert self.peer is not None
        if proof.refusal is not None:
            self.refuse(proof.refusal)
        elif not hmac.compare_digest(proof.mac, self.mac(b"server", self.hello, self.peer)):
            self.refuse(f"it does not know the cluster's secret. Set {SECRET_VARIABLE} to the same value on both sides")
        else:
            self.admit()
            self._settled.set()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._settled.set()


class _HeartbeatListener(_Caller):
    # We count our own checks and not seconds, so that a stall of this process is not blamed on the other.
    missed_heartbeats = 0

    def admit(self) -> None:
        super().admit()
        # Heartbeats that came together with the proof are not frames.
        self._buffer.clear()

    def data_received(self, data: bytes) -> None:
        if not self.admitted:
            super().data_received(data)
        elif self.session is None or self.decrypt(self.session, data):
            self.missed_heartbeats = 0


class Connection(_Caller):
    """Carries any number of calls to one instance."""

    def __init__(self, instance: int, secret: bytes | None, tls: ClusterTls | None) -> None:
        super().__init__(instance, secret, tls, heartbeat=False)
        self._heartbeat = _HeartbeatListener(instance, secret, tls, heartbeat=True)
        self._heartbeat_check: asyncio.TimerHandle | None = None
        self._streams: dict[int, RemoteStream[Any]] = {}
        self._outbox: list[Call] = []
        self._unreceived: set[int] = set()
        self._stream_ids = itertools.count()
        self._close_when_idle = False
        self.leaving = False
        # This is set when it takes no more calls, before any stream learns of that.
        self.gone = asyncio.Event()

    @classmethod
    async def open(
        cls, host: str, port: int, instance: int, secret: bytes | None, tls: ClusterTls | None = None
    ) -> Self:
        connection = cls(instance, secret, tls)
        await connection._heartbeat.dial(host, port)
        try:
            await connection.dial(host, port)
        except BaseException:
            connection._heartbeat.close()
            raise
        # This covers a path that loses this connection's packets and not the heartbeat's.
        drop_when_stalled(connection.transport.get_extra_info("socket"), STUCK_S)
        connection._check_heartbeat()
        return connection

    @property
    def takes_calls(self) -> bool:
        return not self.gone.is_set() and not self.transport.is_closing()

    def call(
        self,
        method: str,
        request: Any,
        decoder: msgspec.msgpack.Decoder[T],
        traceparent: str = "",
        *,
        receipt: bool = False,
        batched: bool = False,
        large: bool = False,
    ) -> RemoteStream[T]:
        """Send the request now. The caller must close the stream.

        With `receipt`, an instance that was already dead or frozen ends it as NOT_STARTED, and not as LOST.
        With `batched`, it leaves at the end of this turn of the event loop, in one frame with any others.
        With `large`, its long byte strings are not copied, and it leaves in pieces.
        """
        if not self.takes_calls:
            raise RequestError(Fault.UNAVAILABLE, "The worker has left.", code=NOT_STARTED)
        payload: Any = encode_in_parts(request) if large else encode(request)
        if (payload.size if large else len(payload)) > MAX_PAYLOAD_BYTES:
            raise RequestError(Fault.TOO_LARGE, f"The request is larger than {MAX_PAYLOAD_BYTES >> 20} MiB.")
        stream_id = next(self._stream_ids)
        stream = self._streams[stream_id] = RemoteStream(self._loop, self.send, self._cancel, stream_id, decoder.decode)
        if receipt:
            self._unreceived.add(stream_id)
        call = Call(stream_id, method, payload, receipt, traceparent)
        if large:
            self._flush()
            self.send_parts(encode_in_parts(CallerFrame([call])))
            return stream
        self._outbox.append(call)
        if not batched or len(payload) > _MAX_BATCHED_BYTES or len(self._outbox) >= _MAX_BATCHED_CALLS:
            self._flush()
        elif len(self._outbox) == 1:
            self._loop.call_soon(self._flush)
        return stream

    def _flush(self, *cancels: int) -> None:
        if self._outbox or cancels:
            calls, self._outbox = self._outbox, []
            self.send(CallerFrame(calls, cancels=list(cancels)))

    def close_when_idle(self) -> None:
        self._close_when_idle = True
        if not self._streams:
            self.transport.close()

    def frame_received(self, frame: ServerFrame) -> None:
        if frame.leaving:
            self.leaving = True
            self.gone.set()
        if frame.receipts:
            self._unreceived.difference_update(frame.receipts)
        streams = self._streams
        for stream_id, item in zip(frame.streams, frame.items, strict=True):
            if stream := streams.get(stream_id):
                stream.receive(item)
        for end in frame.ends:
            if end.stream in streams:
                self._end(end.stream, end.failure.to_error() if end.failure else None)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._heartbeat.close()
        if self._heartbeat_check:
            self._heartbeat_check.cancel()
        self.gone.set()
        for stream_id in list(self._streams):
            code = NOT_STARTED if stream_id in self._unreceived else LEFT if self.leaving else LOST
            self._end(
                stream_id, RequestError(Fault.UNAVAILABLE, f"The worker was lost: {self.close_reason}.", code=code)
            )

    def _check_heartbeat(self) -> None:
        self._heartbeat.missed_heartbeats += 1
        if self._heartbeat.missed_heartbeats > MISSED_HEARTBEATS:
            self.close_reason = f"it gave no sign of life for {MISSED_HEARTBEATS * HEARTBEAT_S:g} s"
            self.close()
        else:
            self._heartbeat_check = self._loop.call_later(HEARTBEAT_S, self._check_heartbeat)

    def _cancel(self, stream_id: int) -> None:
        if stream_id in self._streams:
            self._flush(stream_id)
            self._end(stream_id, None)

    def _end(self, stream_id: int, error: RequestError | None) -> None:
        self._unreceived.discard(stream_id)
        self._streams.pop(stream_id).end(error)
        if self._close_when_idle:
            self.close_when_idle()
