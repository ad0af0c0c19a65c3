"""Filters narrow the targets that a request may go to now. A request that is left with none stays in the queue."""

from collections.abc import Callable
from typing import TypeAlias

from commutator.router.load import Load, QueuedRequest

Filter: TypeAlias = Callable[[QueuedRequest, list[Load], float], list[Load]]


def not_backing_off(request: QueuedRequest, loads: list[Load], now_s: float) -> list[Load]:
    """If all are backing off, all are kept, so that a client hears of the overload at once."""
    return [load for load in loads if load.back_off_until_s <= now_s] or loads


# They run in this order. Put a filter that must hold before one that only prefers, as `not_backing_off` does.
FILTERS: tuple[Filter, ...] = (not_backing_off,)
