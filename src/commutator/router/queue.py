"""The requests that have no target yet, in the order in which they are to get one."""

from bisect import insort
from collections.abc import Iterator

from commutator.router.load import QueuedRequest


class RequestQueue:
    """Requests that continue earlier work come first, then higher priorities, and then earlier arrivals."""

    def __init__(self) -> None:
        self._requests: list[QueuedRequest] = []

    def __len__(self) -> int:
        return len(self._requests)

    def __iter__(self) -> Iterator[QueuedRequest]:
        return iter(self._requests)

    def add(self, request: QueuedRequest) -> None:
        insort(self._requests, request, key=lambda queued: (not queued.resumed, -queued.priority))

    def discard(self, request: QueuedRequest) -> None:
        if request in self._requests:
            self._requests.remove(request)
