"""Prefill and encode workers, which prepare a request for the worker that answers it."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import msgspec
from msgspec.structs import replace

from commutator.model.card import WorkerDetails
from commutator.pipeline.encoders import Attachment, Encoders
from commutator.pipeline.pool import WAIT_FOR_WORKER_S, WorkerPool
from commutator.pipeline.tasks import Changes, all_of
from commutator.protocol.errors import DEPARTURES, TRANSFER_FAILED, Fault, RequestError
from commutator.protocol.messages import TokenOutput, TokenRequest
from commutator.router.load import Ticket
from commutator.router.router import RouterMode
from commutator.router.split import SplitMode, Splitter
from commutator.runtime.client import Connection
from commutator.runtime.stream import RemoteStream

log = logging.getLogger(__name__)

_OUTPUTS = msgspec.msgpack.Decoder(TokenOutput)
# Of helpers, for one request. It bounds the harm of a request that kills them.
_MAX_FAILURES = 3


@dataclass(slots=True)
class PrefillPool:
    workers: WorkerPool
    splitter: Splitter


class Helpers:
    """Those of every model. A worker's record says which of them fit it."""

    def __init__(self, mode: RouterMode, split: SplitMode, on_change: Callable[[], None]) -> None:
        self._mode = mode
        self._on_change = on_change
        self.split = split
        self.encoders = Encoders(on_change)
        # By KV format.
        self.prefill: dict[str | None, PrefillPool] = {}
        self.changes = Changes()
        # Of the requests that could have been split.
        self.outcomes: Counter[str] = Counter(dict.fromkeys(("split", "local", "failed"), 0))

    def count(self, name: str) -> int:
        details = [one for pool in self.prefill.values() for one in pool.workers.details.values()]
        details += [member.details for member in self.encoders.members if member.details.role == "encode"]
        return sum(one.card.name == name for one in details)

    async def use_for_prefill(self, instance: int, details: WorkerDetails, connection: Connection) -> None:
        if details.kv_format is None:
            return
        if details.kv_format not in self.prefill:
            workers = WorkerPool(details.card, self._mode, self._changed)
            self.prefill[details.kv_format] = PrefillPool(workers, Splitter(workers.router))
        workers = self.prefill[details.kv_format].workers
        try:
            await workers.use(instance, details, connection)
        finally:
            if not workers.size:
                del self.prefill[details.kv_format]

    def _changed(self) -> None:
        self.changes.announce()
        self._on_change()


class Preparation:
    """What helpers do for one request, again for each worker that it is sent to."""

    def __init__(self, helpers: Helpers, request: TokenRequest, attachments: tuple[Attachment, ...]) -> None:
        self._helpers = helpers
        self._request = request
        self._attachments = attachments
        self._failures = 0
        # A helper keeps what it has lent for as long as its stream is open.
        self._loans: list[RemoteStream[Any]] = []
        self._watch: asyncio.Task[None] | None = None
        self._on_arrival: Callable[[], None] | None = None
        self._end_errand: Callable[[float], None] | None = None

    def needed(self, worker: WorkerDetails) -> bool:
        self._request.handoff = None
        return bool(self._attachments) or worker.needs_prefill or worker.kv_format in self._helpers.prefill

    async def send(self, worker: WorkerDetails, ticket: Ticket, send: Callable[[], RemoteStream[Any]]) -> Any:
        """Prepares the request, and then calls `send`. Call `release` afterwards, whatever happens."""
        prefill = await self._prefill(worker, ticket)
        self._request.embeddings = await self._borrow_embeddings()
        outputs = send()
        if prefill:
            self._watch = asyncio.create_task(self._watch_prefill(prefill, outputs))
        return outputs

    def arrived(self) -> None:
        """The first output shows that the worker has all it needs."""
        if self._on_arrival:
            self._on_arrival()
        self.release()

    def release(self) -> None:
        if self._watch:
            self._watch.cancel()
        if self._end_errand:
            self._end_errand(time.monotonic())
        self._watch = self._on_arrival = self._end_errand = None
        while self._loans:
            self._loans.pop().close()

    def may_retry(self, error: RequestError) -> bool:
        self._failures += error.code == TRANSFER_FAILED
        return error.code == TRANSFER_FAILED and self._failures <= _MAX_FAILURES

    async def _borrow_embeddings(self) -> tuple[dict[str, Any], ...]:
        async def borrow(attachment: Attachment) -> dict[str, Any]:
            encoded, stream = await self._helpers.encoders.encode(attachment, lend=True)
            self._loans.append(stream)
            return encoded.ticket or {}

        return tuple(await all_of(map(borrow, self._attachments))) if self._attachments else ()

    async def _prefill(self, worker: WorkerDetails, ticket: Ticket) -> RemoteStream[TokenOutput] | None:
        helpers = self._helpers
        if worker.needs_prefill:
            if not await helpers.changes.until(lambda: worker.kv_format in helpers.prefill, WAIT_FOR_WORKER_S):
                message = "This model's decode workers cannot prefill, and it has no prefill worker. Start one."
                raise RequestError(Fault.UNAVAILABLE, message, code="no_worker")
        elif self._failures or worker.kv_format not in helpers.prefill:
            return None
        pool = helpers.prefill[worker.kv_format]
        moved_tokens, load = ticket.new_tokens, ticket.load
        errand = pool.splitter.split(
            ticket, SplitMode.ALWAYS if worker.needs_prefill else helpers.split, time.monotonic()
        )
        if errand is None or load is None:
            helpers.outcomes["local"] += 1
            return None
        self._end_errand = partial(pool.workers.router.finish, errand)
        try:
            stream, output = await self._run_errand(pool.workers, errand)
        except RequestError as error:
            helpers.outcomes["failed"] += 1
            if error.fault is Fault.OVERLOADED:
                pool.workers.router.refused(errand, time.monotonic())
            self.release()
            if worker.needs_prefill:
                raise _prefill_failed(error) if error.code in DEPARTURES else error from None
            log.debug("Request %s is prefilled where it is decoded: %s", self._request.id, error)
            self._failures += 1
            load.prefill_elsewhere(ticket, False)
            return None
        helpers.outcomes["split"] += 1
        self._request.handoff, ready_s = output.handoff, time.monotonic()
        self._on_arrival = lambda: pool.splitter.moved(moved_tokens, time.monotonic() - ready_s)
        return stream

    async def _run_errand(self, workers: WorkerPool, errand: Ticket) -> tuple[RemoteStream[TokenOutput], TokenOutput]:
        send = workers.sender(errand)
        request = replace(self._request, prefill_only=True, embeddings=await self._borrow_embeddings())
        stream: RemoteStream[TokenOutput] = send(request, _OUTPUTS, False)
        self._loans.append(stream)
        output = await anext(stream, None)
        if output is None or output.handoff is None:
            raise RequestError(Fault.INTERNAL, "The prefill worker gave nothing to decode from.")
        # Without a finish reason, the engine is still computing, and sends the KV as it goes.
        if output.finish_reason:
            workers.router.prefilled(errand, time.monotonic())
            workers.router.finish(errand, time.monotonic())
        return stream, output

    async def _watch_prefill(self, prefill: RemoteStream[TokenOutput], outputs: RemoteStream[Any]) -> None:
        """A decode worker would wait much longer for a peer that is frozen, and SGLang's also for one that is dead."""
        try:
            async for _ in prefill:
                pass
        except RequestError as error:
            self._helpers.outcomes["failed"] += 1
            outputs.fail(_prefill_failed(error) if error.code in DEPARTURES else error)


def _prefill_failed(error: RequestError) -> RequestError:
    return RequestError(Fault.UNAVAILABLE, f"The prefill failed. {error.message}", code=TRANSFER_FAILED)
