"""One attempt at an answer: wait for the router's choice, send the request there, and pass its outputs up."""

import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from commutator.cluster.ejection import log_verdict
from commutator.cluster.pool import Member, Pool
from commutator.dispatch.encoding import Attachment
from commutator.dispatch.job import (
    WAIT_FOR_WORKER_S,
    FailedAttempt,
    History,
    Job,
    Outcome,
    Receiver,
    no_worker,
    no_worker_within,
    only_other_workers,
    workers_gone,
)
from commutator.dispatch.preparation import Preparation, SplitState, StepFailed
from commutator.dispatch.text_size import USUAL_FILE_TOKENS, estimate_tokens
from commutator.dispatch.waiters import Waiters
from commutator.protocol.context import Decision
from commutator.protocol.errors import CRASHED, LOST, Fault, RequestError
from commutator.protocol.hashing import extend_block_hashes
from commutator.protocol.messages import (
    GENERATE,
    TEXT_BLOCK_SIZE,
    TOKEN_BYTES,
    Reservation,
    TextRequest,
    TokenOutput,
    TokenRequest,
)
from commutator.protocol.tiers import misjudged_tokens
from commutator.proxy.upstreams import Upstreams
from commutator.router.load import QueuedRequest
from commutator.runtime.offload import offload

_ANY_LENGTH = 1 << 31


@dataclass(slots=True)
class Generate(Job):
    waiters: Waiters
    splits: SplitState
    upstreams: Upstreams
    request: TokenRequest | TextRequest
    receiver: Receiver[Any]
    attachments: tuple[Attachment, ...]
    begun: bool
    # These are the tokens that earlier workers gave.
    generated: bytes = b""
    queue_s: float = 0.0

    async def attempt(self, history: History) -> FailedAttempt | None:
        if spend := self.context.spend:
            self.context.spend = None
            await spend(self.context, *await self._size())
        if history.last is Outcome.RESTARTS:
            with self._counting_queue_time():
                await self.cluster.changes.until(lambda: self.pool.size > 1, WAIT_FOR_WORKER_S)
            # The time allowed in the queue starts when there are workers to queue for.
            self.context.progress_s = time.monotonic()
        min_workers = 2 if history.suspected else 1
        if self.pool.size_for(self.context.adapter_digest) < min_workers:
            with self._counting_queue_time():
                await self._wait_for_workers(min_workers)
            self.context.progress_s = time.monotonic()
        pool, queued = self.pool, self._for_router(resumed=self.begun or history.attempts > 0)
        queued.avoids = history.failed_on
        refusable = not (queued.resumed or self.context.first_output_s)
        tokens_before = self._output_tokens() if history.attempts or self.begun else 0
        preparation, member = None, None
        try:
            if not (
                self.waiters.enqueue(pool, queued, refusable=refusable)
                or await self._wait_in_queue(queued, min_workers)
            ):
                return FailedAttempt(Outcome.NOT_STARTED, no_worker("The workers left while the request was queued."))
            reservation = self._record_choice(queued)
            member, request = pool.connected[reservation.instance], self._for_worker(reservation, queued)
            connection, worker = member.connection, member.details
            has_steps = self.attachments or worker.needs_prefill or self.cluster.prefill_pool_for(worker)
            if has_steps and isinstance(request, TokenRequest):
                preparation = Preparation(self, worker, self.attachments, self.splits)
                request = await preparation.run(request, queued, may_split=not history.step_failures)

            def on_first_output() -> None:
                pool.router.prefilled(queued, now_s := time.monotonic())
                self.context.first_output_s = self.context.first_output_s or now_s
                if preparation:
                    preparation.arrived()
                if history.failed_on not in (None, reservation.instance):
                    # Another worker can run the request, so its failure was the first one's own.
                    self._blame(history.failed_on)
                self.waiters.made_room(pool)

            receiver, trace = self.receiver, self.context.traceparent
            if isinstance(request, TextRequest) and (upstream := self.upstreams.find(member, request, pool)):
                await upstream.generate(request, receiver, on_first_output)
            else:
                # Workers often fail together. A receipt shows whether this one was dead before the request reached it.
                outputs = connection.call(
                    GENERATE,
                    request,
                    receiver.decoder,
                    trace,
                    receipt=queued.resumed,
                    batched=True,
                    large=self.is_large,
                )
                with closing(outputs):
                    outputs.on_first_output = on_first_output
                    if preparation:
                        preparation.watch(outputs)
                    push = self._push_counting_media if self._grows else receiver.push
                    while await outputs.forward(push) and not receiver.finished:
                        await receiver.drain()
                        if receiver.finished:
                            break
            self._record_cache_hit(request, reservation)
            pool.router.outliers.succeeded(reservation.instance)
        except StepFailed as failure:
            queued.refused = True
            return FailedAttempt(Outcome.STEP_FAILED, failure.error)
        except RequestError as error:
            queued.refused = True
            return self._failure(error, queued, member) if member else FailedAttempt.of(error)
        finally:
            queued.output_tokens = self._output_tokens() - tokens_before
            if preparation:
                preparation.release()
            self.waiters.finish(pool, queued)
        return None

    async def _size(self) -> tuple[int, int]:
        """Returns the tokens of the whole request's prompts, and the most that this answer may have."""
        if isinstance(request := self.request, TextRequest):
            return await offload(len(request.body), estimate_tokens, request.body), _ANY_LENGTH
        return self.context.prompt_tokens, request.stopping.max_tokens

    def _failure(self, error: RequestError, queued: QueuedRequest, member: Member) -> FailedAttempt:
        pool, instance, answered = self.pool, member.instance.id, queued.decoding is not None
        if error.fault is Fault.OVERLOADED and not answered and pool.router.back_off(queued, time.monotonic()):
            return FailedAttempt(Outcome.OVERLOADED, error)
        has_others = any(other is not member and other.connected for other in pool.connected.values())
        if error.fault is Fault.INTERNAL and has_others:
            if not answered:
                return FailedAttempt(Outcome.ENGINE_ERROR, error, instance)
            self._blame(instance)
        if error.code == LOST and has_others and not answered and (error.param == CRASHED or member.details.restarts):
            return FailedAttempt(Outcome.CRASHED if error.param == CRASHED else Outcome.RESTARTS, error)
        return FailedAttempt.of(error)

    def _blame(self, instance: int | None) -> None:
        if instance is not None and self.pool.router.failed(instance, time.monotonic()):
            log_verdict(self.pool, instance)

    def _output_tokens(self) -> int:
        """Gives this choice's share of the request's tokens so far."""
        context = self.context
        return context.output_tokens // len(context.answers) if context.answers else 0

    def content(self) -> bytes:
        request = self.request
        if isinstance(request, TextRequest):
            return request.body
        return b"".join(
            [request.prompt, request.hash_salt.encode(), *(one.digest for one in request.files or request.media)]
        )

    def resume(self) -> int | None:
        if (generated := self.receiver.resume()) is None:
            return None
        before, self.generated = self.generated, generated
        return (len(generated) - len(before)) // TOKEN_BYTES

    async def _wait_in_queue(self, queued: QueuedRequest, min_workers: int) -> bool:
        with self._counting_queue_time():
            return await self.waiters.wait(self.pool, queued, min_workers, self.context)

    @contextmanager
    def _counting_queue_time(self) -> Iterator[None]:
        """Choices wait side by side, so the request's time in queues is that of the one that waited longest."""
        started_s = time.monotonic()
        try:
            yield
        finally:
            self.queue_s += time.monotonic() - started_s
            self.context.queue_s = max(self.context.queue_s, self.queue_s)

    async def _wait_for_workers(self, count: int) -> None:
        """Moves to another pool of the model if one can take the request, as after a change of chat template."""

        def usable() -> Pool | None:
            others = [pool for pool in self.cluster.pools_of(self.pool.card.name) if pool is not self.pool]
            able = [self.pool, *filter(self._can_move_to, others)]
            if others and not any(pool.size for pool in able):
                raise only_other_workers()
            model, cluster = self.pool.card.name, self.cluster
            stopped = cluster.configured.state_of(model) in ("stopped", "starting", "failed")
            stopped |= model in cluster.scaled_from_zero
            if stopped and not (self.pool.size or others or self.context.first_output_s):
                raise workers_gone("The model was stopped just as this request came.")
            name, digest = self.context.adapter, self.context.adapter_digest
            may_change = digest and not (self.context.first_output_s or any(pool.size_for(digest) for pool in able))
            if may_change and self.cluster.adapters.is_replaced(name, digest):
                raise workers_gone(f"The adapter {name!r} was replaced just as this request came. Send it again.")
            return next((pool for pool in able if pool.size_for(digest) >= count), None)

        if pool := await self.cluster.changes.until(usable, WAIT_FOR_WORKER_S):
            self.pool = pool
        elif self.pool.size >= count:
            raise no_worker(f"Too few workers have this version of the adapter {self.context.adapter!r}.")
        elif self.cluster.pools_of(self.pool.card.name):
            raise no_worker("This request may have caused a worker's death, so it is not given to the last one.")
        else:
            raise no_worker_within(WAIT_FOR_WORKER_S)

    def _can_move_to(self, pool: Pool) -> bool:
        if not pool.can_take_over(self.pool, begun=bool(self.context.first_output_s)):
            return False
        if isinstance(self.request, TextRequest) or pool.card.tokens is None or pool.card == self.pool.card:
            return True
        return self.request.prompt_length + len(self.generated) // TOKEN_BYTES < pool.card.tokens.context_length

    def _for_router(self, *, resumed: bool) -> QueuedRequest:
        request, pool, context = self.request, self.pool, self.context
        whose = context.priority, resumed, context.tenant, context.weight or 1.0
        if isinstance(request, TextRequest):
            return QueuedRequest(len(request.hashes) * TEXT_BLOCK_SIZE + 1, request.hashes, *whose, _ANY_LENGTH)
        tokens = request.prompt + self.generated
        queued = QueuedRequest(len(tokens) // TOKEN_BYTES, [], *whose, request.stopping.max_tokens)
        queued.adapter = context.adapter_digest
        if pool.router.policy.uses_prefixes:
            extend_block_hashes(queued.hashes, tokens, pool.block_size, request.hash_salt, request.media)
            if request.files:
                lengths = {span.digest: span.length for span in request.media}
                queued.media = {file.digest: lengths.get(file.digest, USUAL_FILE_TOKENS) for file in request.files}
        return queued

    def _for_worker(self, reservation: Reservation, queued: QueuedRequest) -> TokenRequest | TextRequest:
        request, tokens = self.request, self.pool.card.tokens
        if isinstance(request, TextRequest) or tokens is None:
            return replace(request, reservation=reservation)
        stopping = request.stopping
        # The pool that a request has moved to may have a shorter context.
        if 0 < (room := tokens.context_length - request.prompt_length) < stopping.max_tokens:
            stopping = replace(stopping, max_tokens=room, min_tokens=min(room, stopping.min_tokens))
        pull = self.pool.pull_for(queued)
        return replace(request, stopping=stopping, generated=self.generated, reservation=reservation, pull=pull)

    @property
    def _grows(self) -> bool:
        """Says whether the engine adds tokens for the files, so that its cache hit cannot be predicted."""
        return isinstance(self.request, TokenRequest) and bool(self.request.files) and not self.request.media

    def _push_counting_media(self, output: TokenOutput) -> bool:
        if output.media_tokens and not self.context.media_tokens:
            self.context.media_tokens = output.media_tokens
            self.context.prompt_tokens += output.media_tokens
        return self.receiver.push(output)

    def _record_choice(self, queued: QueuedRequest) -> Reservation:
        context, load = self.context, queued.load
        assert load is not None
        predicts = self.pool.router.policy.uses_prefixes and not self._grows
        work = queued.prompt_tokens, queued.new_tokens
        reservation = Reservation(self.pool.id, *load.target, *work, predicts, queued.priority, queued.loaded_tokens)
        if context.decision is None:
            sizes = *work, queued.fewest_new_tokens, load.requests - 1
            context.decision = Decision(time.time(), context.model, reservation.instance, *sizes)
            context.first_choice = self.request.id
        if context.first_choice == self.request.id:
            context.reservation = reservation
        return reservation

    def _record_cache_hit(self, request: TokenRequest | TextRequest, reservation: Reservation) -> None:
        receiver = self.receiver
        if self.begun or self.generated or self._grows:
            return
        if receiver.cached_tokens is not None:
            # A text engine's prompt was only estimated when it was routed.
            prompt_tokens = receiver.prompt_tokens or reservation.prompt_tokens
            predicted = reservation.cached_tokens * prompt_tokens // reservation.prompt_tokens
            wrong = misjudged_tokens(predicted, reservation.loaded_tokens, receiver.cached_tokens, receiver.loads)
            self.context.cache_hits.append((prompt_tokens, predicted, receiver.cached_tokens, wrong, receiver.loads))
        if isinstance(request, TokenRequest) and request.handoff:
            receiver.cached_tokens = max(receiver.cached_tokens or 0, request.handoff.cached_tokens)
