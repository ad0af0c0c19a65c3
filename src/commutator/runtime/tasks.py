"""Ways to wait for several tasks, or for a change."""

import asyncio
from collections.abc import Callable, Coroutine, Iterable
from typing import Any, TypeVar

from commutator.protocol.errors import first_error_only

T = TypeVar("T")


async def all_of(steps: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """The first failure cancels the rest."""
    with first_error_only():
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(step) for step in steps]
    return [task.result() for task in tasks]


class Changes:
    def __init__(self) -> None:
        self._event = asyncio.Event()
        self._subscribers: list[Callable[[], None]] = []

    def subscribe(self, on_change: Callable[[], None]) -> None:
        """Subscribers are called at once, before any waiting task runs."""
        self._subscribers.append(on_change)

    def announce(self) -> None:
        for on_change in self._subscribers:
            on_change()
        self._event.set()
        self._event = asyncio.Event()

    async def until(self, look: Callable[[], T], timeout_s: float | None = None) -> T | None:
        """Looks now and after each change. Returns the first true value, or None if the time ran out."""
        try:
            async with asyncio.timeout(timeout_s):
                while not (found := look()):
                    await self._event.wait()
        except TimeoutError:
            return None
        return found
