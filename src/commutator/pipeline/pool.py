"""The workers that serve one card: their connections, their KV events and the router that chooses among them."""

import asyncio
import logging
import random
import secrets
import time
from collections.abc import Awaitable, Callable
from contextlib import closing, suppress
from functools import partial
from typing import Any, Protocol, TypeVar

import msgspec

from commutator.model.card import ModelCard, WorkerDetails
from commutator.pipeline.observer import current
from commutator.pipeline.tasks import Changes
from commutator.protocol.errors import DEPARTURES, NOT_STARTED, Fault, RequestError
from commutator.protocol.hashing import extend_block_hashes
from commutator.protocol.messages import (
    GENERATE,
    KV_EVENTS,
    LOADS,
    TEXT_BLOCK_SIZE,
    TOKEN_BYTES,
    KvEvents,
    Reservation,
    Reserved,
    TextRequest,
    TokenRequest,
)
from commutator.router.index import Target
from commutator.router.load import Ticket
from commutator.router.router import Router, RouterMode
from commutator.runtime.client import Connection
from commutator.runtime.stream import RemoteStream

log = logging.getLogger(__name__)

T = TypeVar("T")

MAX_HELD_REQUESTS = 1024
MAX_HOLD_S = 120.0
# How long a request that was accepted waits for a worker to come back, as a restarted one does.
WAIT_FOR_WORKER_S = 30.0
_RESUBSCRIBE_S = 0.05
_ASK_ATTEMPTS = 3
_LOADS = msgspec.msgpack.Decoder(dict[int, Reserved])
_EVENTS = msgspec.msgpack.Decoder(KvEvents)


class Preparer(Protocol):
    """`helpers.Preparation`, which uses pools itself."""

    def needed(self, worker: WorkerDetails) -> bool: ...

    async def send(self, worker: WorkerDetails, ticket: Ticket, send: Callable[[], RemoteStream[Any]]) -> Any: ...

    def arrived(self) -> None: ...

    def release(self) -> None: ...


class WorkerPool:
    def __init__(self, card: ModelCard, mode: RouterMode, on_change: Callable[[], None]) -> None:
        self.name = card.name
        self._id = secrets.randbits(63)
        self._block_size = card.tokens.block_size if card.tokens else TEXT_BLOCK_SIZE
        self.router = Router(mode, self._block_size)
        self._uses_prefixes = mode is RouterMode.KV
        self._on_change = on_change
        self._connections: dict[int, Connection] = {}
        self._held: dict[Ticket, asyncio.Event] = {}
        self._joins = Changes()
        self.details: dict[int, WorkerDetails] = {}

    @property
    def size(self) -> int:
        """Workers that can be reached now."""
        return len(self._connections)

    @property
    def held(self) -> int:
        return len(self._held)

    async def call(
        self,
        request: TokenRequest | TextRequest,
        decoder: msgspec.msgpack.Decoder[T],
        read: Callable[[RemoteStream[T]], Awaitable[None]],
        *,
        resumed: bool,
        min_workers: int,
        preparer: Preparer | None = None,
    ) -> None:
        """Send the request to the router's choice, and keep its load reserved until `read` returns.

        The stream is handed over as it is, so that routing adds nothing to a token's way.
        """
        if not resumed and len(self._held) >= MAX_HELD_REQUESTS:
            raise RequestError(Fault.OVERLOADED, "Every worker is full, and so is the queue. Try again later.")
        ticket, observation, submitted_s = self._ticket_for(request), current.get(), time.monotonic()

        def on_first_output() -> None:
            self.router.prefilled(ticket, now_s := time.monotonic())
            if observation:
                observation.first_output(now_s)
            if preparer:
                preparer.arrived()

        try:
            worker = self.details[(await self._route(ticket, resumed, min_workers)).instance]
            if observation:
                observation.routed(ticket, submitted_s)
            # Workers often fail together, and moving to one that is already dead says nothing about the request.
            send = partial(self.sender(ticket), request, decoder, resumed)
            preparer = preparer if preparer and preparer.needed(worker) else None
            outputs = await preparer.send(worker, ticket, send) if preparer else send()
            outputs.on_first_output = on_first_output
            try:
                await read(outputs)
            finally:
                outputs.close()
        except RequestError as error:
            if error.fault is Fault.OVERLOADED and self.router.refused(ticket, time.monotonic()):
                error.code = NOT_STARTED
            raise
        finally:
            if preparer:
                preparer.release()
            self.router.finish(ticket, time.monotonic())
            if self._held:
                self._assign()

    def sender(self, ticket: Ticket) -> Callable[[TokenRequest | TextRequest, Any, bool], RemoteStream[Any]]:
        """For a ticket that has just been reserved. It can be called later, when the worker may be gone."""
        assert ticket.load is not None
        target = ticket.load.target
        connection = self._connections[target.instance]

        def send(request: TokenRequest | TextRequest, decoder: Any, receipt: bool) -> RemoteStream[Any]:
            request.reservation = Reservation(self._id, *target, ticket.prompt_tokens, ticket.new_tokens)
            return connection.call(GENERATE, request, decoder, receipt=receipt, batched=True)

        return send

    async def ask(self, method: str, request: object, decoder: msgspec.msgpack.Decoder[T]) -> T:
        """A short call with one output, which any worker can answer."""
        for attempts_left in reversed(range(_ASK_ATTEMPTS)):
            await self._wait_for_workers(1)
            try:
                with closing(random.choice(list(self._connections.values())).call(method, request, decoder)) as outputs:
                    async for output in outputs:
                        return output
            except RequestError as error:
                if error.code not in DEPARTURES or not attempts_left:
                    raise
            await asyncio.sleep(0)
        raise RequestError(Fault.INTERNAL, "The worker gave no answer.")

    def _ticket_for(self, request: TokenRequest | TextRequest) -> Ticket:
        if isinstance(request, TextRequest):
            return Ticket(len(request.hashes) * TEXT_BLOCK_SIZE + 1, request.hashes)
        tokens = request.prompt + request.generated
        ticket = Ticket(len(tokens) // TOKEN_BYTES, [])
        if self._uses_prefixes:
            extend_block_hashes(ticket.hashes, tokens, self._block_size, request.salt, request.media)
        return ticket

    async def _route(self, ticket: Ticket, resumed: bool, min_workers: int) -> Target:
        while True:
            if self.size < min_workers:
                await self._wait_for_workers(min_workers)
            self.router.submit(ticket, first=resumed)
            self._assign()
            if ticket.load is None:
                await self._hold(ticket)
            if ticket.load and self.router.loads.get(ticket.load.target) is ticket.load and self.size >= min_workers:
                return ticket.load.target
            # Workers left between the choice and this task's turn.
            self.router.finish(ticket, time.monotonic())
            self._assign()

    async def _wait_for_workers(self, count: int) -> None:
        if not await self._joins.until(lambda: self.size >= count, WAIT_FOR_WORKER_S):
            message = (
                "Two workers died while they ran this request, so it is not given to the last one."
                if self.size
                else f"This model has had no worker for {WAIT_FOR_WORKER_S:g} s. Try again."
            )
            raise RequestError(Fault.UNAVAILABLE, message, code="no_worker")

    async def _hold(self, ticket: Ticket) -> None:
        released = self._held[ticket] = asyncio.Event()
        try:
            async with asyncio.timeout(MAX_HOLD_S):
                await released.wait()
        except TimeoutError:
            raise RequestError(Fault.OVERLOADED, f"No worker had room within {MAX_HOLD_S:g} s.") from None
        finally:
            del self._held[ticket]

    def _assign(self) -> None:
        for ticket in self.router.assign(time.monotonic()) if self._connections else self._held:
            if released := self._held.get(ticket):
                released.set()

    async def use(self, instance: int, details: WorkerDetails, connection: Connection) -> None:
        """Route to a worker until it is gone. Its streams in flight may outlive that."""
        targets = [Target(instance, rank) for rank in range(details.ranks)]
        self._connections[instance], self.details[instance] = connection, details
        for target in targets:
            self.router.add_target(target, details.max_requests)
        self._joins.announce()
        self._assign()
        self._on_change()
        following = [
            asyncio.create_task(self._follow_events(instance, connection)),
            asyncio.create_task(self._follow_loads(targets, connection)),
        ]
        try:
            await connection.gone.wait()
        finally:
            for task in following:
                task.cancel()
            del self._connections[instance], self.details[instance]
            for target in targets:
                self.router.remove_target(target)
            if not self._connections:
                self._assign()
            self._on_change()

    async def _follow_loads(self, targets: list[Target], connection: Connection) -> None:
        def apply(ranks: dict[int, Reserved]) -> bool:
            for target in targets:
                self.router.report(target, ranks.get(target.rank) or Reserved(), time.monotonic())
            return True

        with suppress(RequestError), closing(connection.call(LOADS, self._id, _LOADS)) as stream:
            await stream.forward(apply)
        apply({})

    async def _follow_events(self, instance: int, connection: Connection) -> None:
        def apply(events: KvEvents) -> bool:
            target = Target(instance, events.rank)
            return target not in self.router.loads or self.router.index.apply(target, events)

        # Every subscription starts with a snapshot, so subscribing again mends any gap.
        while self._uses_prefixes:
            with suppress(RequestError), closing(connection.call(KV_EVENTS, None, _EVENTS)) as stream:
                if await stream.forward(apply):
                    log.warning("KV events of worker %x were lost. Reading its cache anew.", instance)
            await asyncio.sleep(_RESUBSCRIBE_S)
