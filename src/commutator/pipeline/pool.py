"""The workers that serve one card: their connections, their KV events and the router that chooses among them."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, closing, suppress
from functools import partial
from typing import TypeVar

import msgspec

from commutator.model.card import ModelCard, WorkerDetails
from commutator.protocol.errors import Fault, RequestError
from commutator.protocol.hashing import extend_block_hashes
from commutator.protocol.messages import GENERATE, KV_EVENTS, KvEvents, TextRequest, TokenRequest
from commutator.router.index import Target
from commutator.router.load import Ticket
from commutator.router.router import Router, RouterMode
from commutator.runtime.client import Connection, RemoteStream
from commutator.runtime.discovery import Instance
from commutator.runtime.runtime import Runtime

log = logging.getLogger(__name__)

T = TypeVar("T")

MAX_HELD_REQUESTS = 8192
MAX_HOLD_S = 600.0
_RECONNECT_S = 0.5
_RESUBSCRIBE_S = 0.05
_EVENTS = msgspec.msgpack.Decoder(KvEvents)


class WorkerPool:
    def __init__(self, runtime: Runtime, card: ModelCard, mode: RouterMode, on_change: Callable[[], None]) -> None:
        self._block_size = card.tokens.block_size if card.tokens else 1
        self.router = Router(mode, self._block_size)
        self._uses_prefixes = mode is RouterMode.KV and card.tokens is not None
        self._runtime = runtime
        self._on_change = on_change
        self._connections: dict[int, Connection] = {}
        self._held: dict[Ticket, asyncio.Event] = {}

    @property
    def size(self) -> int:
        """Workers that can be reached now."""
        return len(self._connections)

    @asynccontextmanager
    async def call(
        self, request: TokenRequest | TextRequest, decoder: msgspec.msgpack.Decoder[T]
    ) -> AsyncIterator[RemoteStream[T]]:
        """Send the request to the router's choice, and keep its load booked until the block ends.

        The stream is handed over as it is, so that routing adds nothing to a token's way.
        """
        ticket = self._ticket_for(request)
        try:
            target = await self._route(ticket)
            if isinstance(request, TokenRequest):
                request.rank = target.rank
            connection = self._connections[target.instance]
            with closing(connection.call(target.instance, GENERATE, request, decoder)) as outputs:
                outputs.on_first_output = partial(self.router.prefilled, ticket)
                yield outputs
        finally:
            self.router.finish(ticket)
            self._assign()

    def _ticket_for(self, request: TokenRequest | TextRequest) -> Ticket:
        if isinstance(request, TextRequest):
            return Ticket(0, [])
        ticket = Ticket(request.prompt_length, [])
        if self._uses_prefixes:
            extend_block_hashes(ticket.hashes, request.prompt, self._block_size, request.salt, request.media)
        return ticket

    async def _route(self, ticket: Ticket) -> Target:
        if len(self._held) >= MAX_HELD_REQUESTS:
            raise RequestError(Fault.OVERLOADED, "Every worker is full, and so is the queue. Try again later.")
        while self._connections:
            self.router.submit(ticket)
            self._assign()
            if ticket.load is None:
                await self._hold(ticket)
            if ticket.load and self.router.loads.get(ticket.load.target) is ticket.load:
                return ticket.load.target
            # Its worker left between the choice and this task's turn.
            self.router.finish(ticket)
        raise RequestError(Fault.UNAVAILABLE, "This model has no worker at the moment. Try again.")

    async def _hold(self, ticket: Ticket) -> None:
        released = self._held[ticket] = asyncio.Event()
        try:
            async with asyncio.timeout(MAX_HOLD_S):
                await released.wait()
        except TimeoutError:
            raise RequestError(Fault.OVERLOADED, f"No worker had room within {MAX_HOLD_S:.0f} s.") from None
        finally:
            del self._held[ticket]

    def _assign(self) -> None:
        for ticket in self.router.assign() if self._connections else self._held:
            if released := self._held.get(ticket):
                released.set()

    async def keep(self, instance: Instance, details: WorkerDetails) -> None:
        """Route to a worker whenever it can be reached, until cancelled. Its streams in flight outlive that."""
        failures = 0
        while True:
            try:
                connection = await self._runtime.connect(instance)
            except RequestError as error:
                failures += 1
                # Not the first time, which is normal for a worker that has just died.
                if failures == 2:
                    log.warning("Worker %x of %s is listed but unusable: %s", instance.id, details.card.name, error)
            else:
                failures = 0
                await self._use(instance.id, details, connection)
            await asyncio.sleep(_RECONNECT_S)

    async def _use(self, instance: int, details: WorkerDetails, connection: Connection) -> None:
        targets = [Target(instance, rank) for rank in range(details.ranks)]
        self._connections[instance] = connection
        for target in targets:
            self.router.add_target(target, details.max_requests)
        self._assign()
        self._on_change()
        try:
            while self._uses_prefixes and not connection.lost.is_set():
                await self._follow_events(instance, connection)
                with suppress(TimeoutError):
                    async with asyncio.timeout(_RESUBSCRIBE_S):
                        await connection.lost.wait()
            await connection.lost.wait()
        finally:
            connection.close_when_idle()
            del self._connections[instance]
            for target in targets:
                self.router.remove_target(target)
            self._assign()
            self._on_change()

    async def _follow_events(self, instance: int, connection: Connection) -> None:
        """Returns when the index needs a new snapshot, which is how every subscription starts."""

        def apply(events: KvEvents) -> bool:
            target = Target(instance, events.rank)
            return target not in self.router.loads or self.router.index.apply(target, events)

        with suppress(RequestError), closing(connection.call(instance, KV_EVENTS, None, _EVENTS)) as stream:
            if await stream.forward(apply):
                log.warning("KV events of worker %x were lost. Reading its cache anew.", instance)
