"""The buffer behind every stream."""

import asyncio
from collections import deque
from typing import Generic, Self, TypeVar

from commutator.protocol.errors import Fault, RequestError

T = TypeVar("T")


class Channel(Generic[T]):
    """A bounded buffer from a producer that never waits to one consumer.

    The producer serves many streams, so overflow fails this one instead of holding up the rest.
    """

    __slots__ = ("_error", "_limit", "_loop", "_waiter", "closed", "items")

    def __init__(self, limit: int) -> None:
        self.items: deque[T] = deque()
        self._limit = limit
        self._loop = asyncio.get_running_loop()
        self._waiter: asyncio.Future[None] | None = None
        self._error: RequestError | None = None
        self.closed = False

    def put(self, item: T) -> bool:
        """Returns False when the consumer will not get the item: the producer should stop."""
        if self.closed:
            return False
        if len(self.items) >= self._limit:
            self.close(RequestError(Fault.SLOW_CONSUMER, "The stream was cancelled because it was read too slowly."))
            return False
        self.items.append(item)
        self._wake()
        return True

    def close(self, error: RequestError | None = None) -> None:
        """The consumer gets what is buffered, then the error or the end. Only the first close counts."""
        if not self.closed:
            self.closed = True
            self._error = error
            self._wake()

    def arrival(self) -> asyncio.Future[None]:
        """For a consumer that found `items` empty: what to wait for. Raises at the stream's end."""
        if self.closed:
            raise self._error or StopAsyncIteration
        self._waiter = self._loop.create_future()
        return self._waiter

    def _wake(self) -> None:
        waiter = self._waiter
        if waiter is not None:
            self._waiter = None
            if not waiter.done():
                waiter.set_result(None)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        while not self.items:
            await self.arrival()
        return self.items.popleft()
