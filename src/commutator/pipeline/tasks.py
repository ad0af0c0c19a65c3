"""Waiting, for several things or for a change."""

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

    def announce(self) -> None:
        self._event.set()
        self._event = asyncio.Event()

    async def until(self, condition: Callable[[], object], timeout_s: float | None = None) -> bool:
        """False if the time ran out."""
        try:
            async with asyncio.timeout(timeout_s):
                while not condition():
                    await self._event.wait()
        except TimeoutError:
            return False
        return True
