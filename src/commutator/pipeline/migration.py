"""Moves a request to another worker when its own is lost."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

import msgspec
from xxhash import xxh3_64_intdigest

from commutator.pipeline.helpers import Preparation
from commutator.pipeline.observer import current
from commutator.pipeline.pool import WorkerPool
from commutator.protocol.errors import DEPARTURES, LOST, NOT_STARTED, Fault, RequestError
from commutator.protocol.messages import TOKEN_BYTES, TextRequest, TokenRequest
from commutator.runtime.stream import RemoteStream

log = logging.getLogger(__name__)

T = TypeVar("T")

DEFAULT_MIGRATION_LIMIT = 3
# One loss is bad luck, and tells a harmful request from a harmless one no better than a coin.
_SUSPECT_AFTER_LOSSES = 2
# A harmful request fails again where it failed before. One that got this far on its next worker was a bystander.
_CLEARING_TOKENS = 32
_REMEMBER_S = 300.0
_MAX_REMEMBERED = 4096
# Bounds the moves that do not count against the limit.
_MAX_ATTEMPTS = 100


class Migrator:
    """A request may itself be what kills its workers.

    So one that has lost two in a row never gets the last worker. Its losses are remembered by its content, because a
    client that retries would otherwise start the count again.
    """

    def __init__(self, pool: WorkerPool, limit: int) -> None:
        self._pool = pool
        self._limit = limit
        # Fingerprint to losses and expiry.
        self._suspects: dict[int, tuple[int, float]] = {}

    async def run(
        self,
        request: TokenRequest | TextRequest,
        decoder: msgspec.msgpack.Decoder[T],
        read: Callable[[RemoteStream[T]], Awaitable[None]],
        prepare_to_resume: Callable[[], bool],
        *,
        begun: bool = False,
        preparation: Preparation | None = None,
    ) -> None:
        """`read` is called once for each worker tried. `prepare_to_resume` says whether the answer can go on.

        A request that continues an answer which has `begun` goes to the head of the queue.
        """
        suspicion = earlier = self._earlier_losses(request)
        losses = 0
        try:
            for attempt in range(_MAX_ATTEMPTS):
                generated = _generated(request)
                needed = 2 if suspicion >= _SUSPECT_AFTER_LOSSES else 1
                try:
                    await self._pool.call(
                        request, decoder, read, resumed=begun or attempt > 0, min_workers=needed, preparer=preparation
                    )
                    if earlier:
                        self._suspects.pop(_fingerprint(request), None)
                    return
                except RequestError as error:
                    if preparation and preparation.may_retry(error):
                        error.code = NOT_STARTED
                    if error.code not in DEPARTURES:
                        raise
                    if error.code != NOT_STARTED:
                        can_resume = prepare_to_resume()
                        if _generated(request) - generated >= _CLEARING_TOKENS:
                            suspicion = 0
                        if error.code == LOST:
                            losses += 1
                            suspicion += 1
                        if self._limit == 0 or losses > self._limit:
                            raise _give_up(error, f"The request may be moved {self._limit} times") from None
                        if not can_resume:
                            raise _give_up(error, "This model's engine cannot resume an answer") from None
                        if observation := current.get():
                            observation.migrations += 1
                # Lets the pool see that the worker is gone.
                await asyncio.sleep(0)
            raise RequestError(Fault.UNAVAILABLE, "No worker stayed long enough to answer. Try again.")
        except BaseException:
            if losses:
                self._remember(request, suspicion)
            raise

    async def last_output(self, request: TokenRequest | TextRequest, decoder: msgspec.msgpack.Decoder[T]) -> T:
        """For a request whose answer is one output."""
        outputs: list[T] = []

        async def read(stream: RemoteStream[T]) -> None:
            outputs[:] = [output async for output in stream]

        await self.run(request, decoder, read, lambda: True)
        if not outputs:
            raise RequestError(Fault.INTERNAL, "The engine gave no answer.")
        return outputs[-1]

    def _earlier_losses(self, request: TokenRequest | TextRequest) -> int:
        if not self._suspects:
            return 0
        losses, expires_s = self._suspects.get(_fingerprint(request), (0, 0.0))
        if expires_s < time.monotonic():
            return 0
        if losses > max(self._limit, _SUSPECT_AFTER_LOSSES - 1):
            raise RequestError(
                Fault.INTERNAL,
                f"{losses} workers died while they ran this prompt, so it is refused for {_REMEMBER_S / 60:g} minutes.",
                code="request_quarantined",
            )
        return losses

    def _remember(self, request: TokenRequest | TextRequest, losses: int) -> None:
        if losses >= _SUSPECT_AFTER_LOSSES:
            log.warning("Request %s failed after losing %d workers, and may be the cause.", request.id, losses)
        self._suspects[_fingerprint(request)] = (losses, time.monotonic() + _REMEMBER_S)
        if len(self._suspects) > _MAX_REMEMBERED:
            del self._suspects[next(iter(self._suspects))]


def _generated(request: TokenRequest | TextRequest) -> int:
    return len(request.generated) // TOKEN_BYTES if isinstance(request, TokenRequest) else 0


def _fingerprint(request: TokenRequest | TextRequest) -> int:
    if isinstance(request, TextRequest):
        return xxh3_64_intdigest(request.body)
    return xxh3_64_intdigest(b"".join([request.prompt, request.salt.encode(), *(one.digest for one in request.media)]))


def _give_up(error: RequestError, reason: str) -> RequestError:
    return RequestError(Fault.UNAVAILABLE, f"{error.message} {reason}. Try again.", code=LOST)
