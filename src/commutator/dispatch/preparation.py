"""The steps before a worker can answer: leasing a prompt's embeddings from encoders, and its KV from a prefill worker.

Each of those workers keeps its result for as long as our call to it stays open.
"""

import asyncio
import time
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from commutator.cluster.pool import Pool
from commutator.dispatch.encoding import Attachment, call_encoder, choose_encoder
from commutator.dispatch.job import WAIT_FOR_WORKER_S, Job, no_worker
from commutator.model.card import WorkerDetails
from commutator.protocol.errors import Fault, RequestError
from commutator.protocol.messages import GENERATE, Handoff, Reservation, TokenOutput, TokenRequest
from commutator.router.load import QueuedRequest
from commutator.router.split import SplitMode
from commutator.runtime.client import RemoteStream
from commutator.runtime.tasks import all_of

_OUTPUTS = msgspec.msgpack.Decoder(TokenOutput)


class SplitState(NamedTuple):
    mode: SplitMode
    # This counts what became of the prompts that a prefill worker could have taken.
    outcomes: Counter[str]


class StepFailed(Exception):
    """A prefill or encode worker failed, which says nothing about the worker that was to answer."""

    def __init__(self, error: RequestError) -> None:
        self.error = error


class Preparation:
    """Holds the prefill and encode results of one attempt. Call `release` when the attempt ends, whatever happens."""

    def __init__(
        self, job: Job, worker: WorkerDetails, attachments: tuple[Attachment, ...], splits: SplitState
    ) -> None:
        self._job = job
        self._worker = worker
        self._attachments = attachments
        self._splits = splits
        self._prefill: RemoteStream[TokenOutput] | None = None
        self._on_arrival: Callable[[], None] | None = None
        self._on_release: list[Callable[[], object]] = []

    async def run(self, request: TokenRequest, queued: QueuedRequest, *, may_split: bool) -> TokenRequest:
        """Returns the request with directions to its KV and embeddings."""
        cluster, worker, mode = self._job.cluster, self._worker, self._splits.mode
        pool = cluster.prefill_pool_for(worker) if may_split and not request.score_prompt else None
        if worker.needs_prefill:
            mode = SplitMode.ALWAYS
            pool = await self._job.wait_for(lambda: cluster.prefill_pool_for(worker), WAIT_FOR_WORKER_S)
            if pool is None:
                raise no_worker("This model's decode workers cannot prefill, and it has no prefill worker. Start one.")
        elif worker.always_splits:
            mode, pool = SplitMode.ALWAYS, cluster.prefill_pool_for(worker)
        handoff = None
        if pool and (remote := pool.splitter.split(queued, mode, time.monotonic())):
            self._on_release.append(lambda: pool.router.finish(remote, time.monotonic()))
            handoff, ready_s = await self._prefill_on(pool, remote, request), time.monotonic()
            self._on_arrival = lambda: pool.splitter.moved(queued.missing_tokens, time.monotonic() - ready_s)
        elif pool:
            self._splits.outcomes["local"] += 1
        return replace(request, handoff=handoff, embeddings=await self._lease_embeddings())

    def watch(self, outputs: RemoteStream[Any]) -> None:
        """Fails the answer if its prefill fails. A decode worker would wait much longer for a frozen or dead peer."""

        async def follow(prefill: RemoteStream[TokenOutput]) -> None:
            try:
                await prefill.forward(lambda _: True)
            except RequestError as error:
                outputs.fail(self._prefill_failed(error))

        if self._prefill:
            self._on_release.append(asyncio.create_task(follow(self._prefill)).cancel)

    def arrived(self) -> None:
        """The first output shows that the worker has all it needs."""
        if self._on_arrival:
            self._on_arrival()
        self.release()

    def release(self) -> None:
        while self._on_release:
            self._on_release.pop()()

    async def _lease_embeddings(self) -> tuple[dict[str, Any], ...]:
        async def lease(attachment: Attachment) -> dict[str, Any]:
            encoder = await choose_encoder(self._job, self._worker, attachment)
            try:
                encoded, stream = await call_encoder(self._job, encoder, attachment, lease=True)
            except RequestError as error:
                raise StepFailed(error) from None
            self._on_release.append(stream.close)
            return encoded.descriptor or {}

        return tuple(await all_of(map(lease, self._attachments))) if self._attachments else ()

    async def _prefill_on(self, pool: Pool, remote: QueuedRequest, request: TokenRequest) -> Handoff:
        assert remote.load is not None
        member = pool.connected[remote.load.target.instance]
        work = remote.prompt_tokens, remote.new_tokens
        reservation = Reservation(pool.id, *remote.load.target, *work, priority=remote.priority)
        request = replace(
            request,
            prefill_only=True,
            reservation=reservation,
            pull=pool.pull_for(remote),
            embeddings=await self._lease_embeddings(),
        )
        try:
            tokens = member.details.card.tokens
            # A worker of an older version would ignore the files.
            if not all(tokens and file.kind in tokens.engine_media_kinds for file in request.files):
                raise RequestError(Fault.UNAVAILABLE, "The prefill worker cannot read this request's media.")
            stream = self._prefill = member.connection.call(
                GENERATE, request, _OUTPUTS, self._job.context.traceparent, batched=True, large=self._job.is_large
            )
            self._on_release.append(stream.close)
            output = await anext(stream, None)
            if output is None or output.handoff is None:
                raise RequestError(Fault.INTERNAL, "The prefill worker gave nothing to decode from.")
        except RequestError as error:
            if error.fault is Fault.OVERLOADED:
                pool.router.back_off(remote, time.monotonic())
            raise self._prefill_failed(error) from None
        self._splits.outcomes["split"] += 1
        # Without a finish reason, the engine is still computing, and sends the KV as it goes.
        if output.finish_reason:
            pool.router.prefilled(remote, time.monotonic())
            pool.router.finish(remote, time.monotonic())
        return output.handoff

    def _prefill_failed(self, error: RequestError) -> Exception:
        """Every prefill worker would refuse an invalid request, so only a local prefill is worth another attempt."""
        self._splits.outcomes["failed"] += 1
        only_way = self._worker.needs_prefill or self._worker.always_splits
        return error if only_way and error.fault is Fault.INVALID_REQUEST else StepFailed(error)
