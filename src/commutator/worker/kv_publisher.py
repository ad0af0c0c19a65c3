"""Numbers an engine's KV events and hands them to routers."""

import secrets
from collections.abc import AsyncGenerator

from commutator.protocol.channel import Channel
from commutator.protocol.messages import KvEvents

# A router that falls this far behind is cut off, and starts again from a snapshot.
_MAX_UNREAD_EVENTS = 1024


class _Rank:
    def __init__(self, rank: int) -> None:
        self.rank = rank
        self.epoch = secrets.randbits(63)
        self.sequence = 0
        self.hashes: set[int] = set()

    def snapshot(self) -> KvEvents:
        return KvEvents(self.epoch, self.sequence, self.rank, reset=True, stored=list(self.hashes))


class KvPublisher:
    """Keeps a copy of the cache's hashes, so that a router can join at any time."""

    def __init__(self, ranks: int = 1) -> None:
        self._ranks = [_Rank(rank) for rank in range(ranks)]
        self._subscribers: set[Channel[KvEvents]] = set()
        self.updates = 0

    @property
    def cached_blocks(self) -> int:
        return sum(len(state.hashes) for state in self._ranks)

    def update(self, stored: list[int], removed: list[int], rank: int = 0) -> None:
        self.updates += 1
        if stored or removed:
            state = self._ranks[rank]
            state.sequence += 1
            state.hashes.difference_update(removed)
            state.hashes.update(stored)
            self._publish(KvEvents(state.epoch, state.sequence, rank, stored=stored, removed=removed))

    def clear(self, rank: int = 0) -> None:
        self._ranks[rank] = _Rank(rank)
        self._publish(self._ranks[rank].snapshot())

    async def subscribe(self, _request: object = None) -> AsyncGenerator[KvEvents, None]:
        """A snapshot of each rank, then every change."""
        events: Channel[KvEvents] = Channel(_MAX_UNREAD_EVENTS + len(self._ranks))
        for state in self._ranks:
            events.put(state.snapshot())
        self._subscribers.add(events)
        try:
            async for event in events:
                yield event
        finally:
            self._subscribers.remove(events)

    def _publish(self, event: KvEvents) -> None:
        for events in self._subscribers:
            events.put(event)
