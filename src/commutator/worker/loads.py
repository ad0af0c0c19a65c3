"""Tells each router what the others have sent here, so that several frontends do not herd onto one worker."""

import asyncio
from collections.abc import AsyncGenerator

from commutator.protocol.messages import Booked, Booking


class LoadBoard:
    def __init__(self) -> None:
        # By router and rank.
        self._booked: dict[tuple[int, int], Booked] = {}
        self._subscribers: dict[asyncio.Event, int] = {}

    def started(self, booking: Booking) -> None:
        self._booked.setdefault((booking.router, booking.rank), Booked())
        self._changing(booking).started(booking.prompt_tokens, booking.new_tokens)

    def prefilled(self, booking: Booking) -> None:
        self._changing(booking).prefilled(booking.new_tokens)

    def ended(self, booking: Booking) -> None:
        booked = self._changing(booking)
        booked.ended(booking.prompt_tokens)
        if not booked.requests:
            del self._booked[booking.router, booking.rank]

    async def subscribe(self, router: int) -> AsyncGenerator[dict[int, Booked], None]:
        """The others' load on each rank that has any. Changes that come faster than they are read are merged."""
        changed = asyncio.Event()
        self._subscribers[changed] = router
        try:
            while True:
                ranks: dict[int, Booked] = {}
                for (owner, rank), booked in self._booked.items():
                    if owner != router:
                        ranks.setdefault(rank, Booked()).add(booked)
                yield ranks
                await changed.wait()
                changed.clear()
        finally:
            del self._subscribers[changed]

    def _changing(self, booking: Booking) -> Booked:
        for changed, router in self._subscribers.items():
            if router != booking.router:
                changed.set()
        return self._booked[booking.router, booking.rank]
