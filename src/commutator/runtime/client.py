"""The calling end of a connection."""

import asyncio
import hmac
import itertools
from typing import Any, Self, TypeVar

import msgspec

from commutator.protocol.errors import LEFT, LOST, NOT_STARTED, Fault, RequestError
from commutator.runtime.heartbeat import HEARTBEAT_S, MISSED_HEARTBEATS, STUCK_S
from commutator.runtime.network import SECRET_VARIABLE, drop_when_stalled
from commutator.runtime.stores.location import join_address
from commutator.runtime.stream import RemoteStream
from commutator.runtime.wire import (
    MAX_PAYLOAD_BYTES,
    Call,
    CallerFrame,
    FramedProtocol,
    Proof,
    ServerFrame,
    encode,
)
from commutator.telemetry import tracing

T = TypeVar("T")

# Short, so that an instance whose link has returned is dialled afresh instead of after TCP's growing pauses.
_DIAL_S = 3.0
# Together well within what a frame may hold beside its largest payload.
_MAX_BATCHED_CALLS, _MAX_BATCHED_BYTES = 32, 64 << 10


class _Caller(FramedProtocol[ServerFrame]):
    def __init__(self, instance: int, secret: bytes | None, *, heartbeat: bool) -> None:
        super().__init__(ServerFrame, secret, instance, heartbeat)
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
    # Counted in our own turns and not in seconds, so that a stall of this process is not blamed on the other.
    missed_heartbeats = 0

    def data_received(self, data: bytes) -> None:
        self.missed_heartbeats = 0
        if not self.admitted:
            super().data_received(data)


class Connection(_Caller):
    """To one instance."""

    def __init__(self, instance: int, secret: bytes | None) -> None:
        super().__init__(instance, secret, heartbeat=False)
        self._heartbeat = _HeartbeatListener(instance, secret, heartbeat=True)
        self._heartbeat_check: asyncio.TimerHandle | None = None
        self._streams: dict[int, RemoteStream[Any]] = {}
        self._outbox: list[Call] = []
        self._unreceived: set[int] = set()
        self._stream_ids = itertools.count()
        self._close_when_idle = False
        self.leaving = False
        # Set when it takes no more calls, before any stream learns of that.
        self.gone = asyncio.Event()

    @classmethod
    async def open(cls, host: str, port: int, instance: int, secret: bytes | None) -> Self:
        connection = cls(instance, secret)
        await connection._heartbeat.dial(host, port)
        try:
            await connection.dial(host, port)
        except BaseException:
            connection._heartbeat.close()
            raise
        # For a path that loses this connection's packets and not the heartbeat's.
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
        *,
        receipt: bool = False,
        batched: bool = False,
    ) -> RemoteStream[T]:
        """Send the request now. The caller must close the stream.

        With `receipt`, an instance that was already dead or frozen ends it as NOT_STARTED, and not as LOST.
        With `batched`, it leaves at the end of this turn of the event loop, in one frame with any others.
        """
        if not self.takes_calls:
            raise RequestError(Fault.UNAVAILABLE, "The worker has left.", code=NOT_STARTED)
        payload = encode(request)
        if len(payload) > MAX_PAYLOAD_BYTES:
            raise RequestError(Fault.TOO_LARGE, f"The request is larger than {MAX_PAYLOAD_BYTES >> 20} MiB.")
        stream_id = next(self._stream_ids)
        stream = self._streams[stream_id] = RemoteStream(self._loop, self.send, self._cancel, stream_id, decoder.decode)
        if receipt:
            self._unreceived.add(stream_id)
        self._outbox.append(Call(stream_id, method, payload, receipt, tracing.traceparent()))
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
