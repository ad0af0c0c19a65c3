"""The buffer between a batch and each of its readers."""

import asyncio
from collections import deque
from typing import Generic, Self, TypeVar

from commutator.protocol.errors import Fault, RequestError

T = TypeVar("T")


class Channel(Generic[T]):
    """Buffers a bounded number of items between a producer that never waits and one consumer.

    The producer serves many streams, so overflow fails this one instead of holding up the rest.
    """

    __slots__ = ("_error", "_items", "_limit", "_loop", "_waiter", "closed")

    def __init__(self, limit: int) -> None:
        self._items: deque[T] = deque()
        self._limit = limit
        self._loop = asyncio.get_running_loop()
        self._waiter: asyncio.Future[None] | None = None
        self._error: RequestError | None = None
        self.closed = False

    def put(self, item: T) -> bool:
        """Returns False when the consumer will not get the item: the producer should stop."""
        if self.closed:
            return False
        if len(self._items) >= self._limit:
            self.close(RequestError(Fault.SLOW_CONSUMER, "The stream was cancelled because it was read too slowly."))
            return False
        self._items.append(item)
        self._wake()
        return True

    def close(self, error: RequestError | None = None) -> None:
        """The consumer gets what is buffered, then the error or the end. Only the first close counts."""
        if not self.closed:
            self.closed = True
            self._error = error
            self._wake()

    def _wake(self) -> None:
        waiter = self._waiter
        if waiter is not None and not waiter.done():
            waiter.set_result(None)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        while not self._items:
            if self.closed:
                raise self._error or StopAsyncIteration
            self._waiter = self._loop.create_future()
            await self._waiter
        return self._items.popleft()
