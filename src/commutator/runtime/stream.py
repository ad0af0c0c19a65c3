"""The caller's side of one call."""

import asyncio
from collections import deque
from collections.abc import Callable
from typing import Generic, Self, TypeVar

import msgspec

from commutator.protocol.errors import Fault, RequestError
from commutator.runtime.wire import ITEM_OVERHEAD_BYTES, WINDOW_BYTES, CallerFrame, Credit

T = TypeVar("T")

_CREDIT_BYTES = WINDOW_BYTES // 2
# Only a server that ignores the window can reach this.
_MAX_BUFFERED_ITEMS = WINDOW_BYTES // ITEM_OVERHEAD_BYTES + 1


class RemoteStream(Generic[T]):
    """The outputs of one call. Iterate over it or `forward` it. Closing it before its end cancels the call."""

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
        if self.on_first_output:
            self.on_first_output()
            self.on_first_output = None
        self._consumed_bytes += len(item) + ITEM_OVERHEAD_BYTES
        if self._consumed_bytes >= _CREDIT_BYTES:
            self._send(CallerFrame(credits=[Credit(self._id, self._consumed_bytes)]))
            self._consumed_bytes = 0
        try:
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
