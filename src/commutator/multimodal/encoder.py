"""Answers frontends' calls to encode: runs a tower on a thread of its own, and keeps its recent results."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from commutator.protocol.errors import Fault, RequestError
from commutator.protocol.messages import HOLD_S, Encoded, EncodeRequest, pack_tokens
from commutator.transfer.offer import Offers

CACHE_BYTES = 512 << 20
MAX_QUEUED_FILES = 64


@dataclass(slots=True)
class _Encoding:
    result: asyncio.Future[tuple[list[int], Any]]
    waiters: int = 0


class Encoder:
    def __init__(self, encode: Callable[[EncodeRequest], tuple[list[int], Any]], offers: Offers) -> None:
        self._encode = encode
        self._offers = offers
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="encoder")
        # The least recently used comes first.
        self._cache: OrderedDict[bytes, tuple[list[int], Any]] = OrderedDict()
        self._tasks: dict[bytes, _Encoding] = {}
        self._started_s: float | None = None
        self.cached_bytes = 0
        self.encoded = 0

    @property
    def busy_s(self) -> float:
        """Returns how long the file that is being encoded has taken so far."""
        started_s = self._started_s
        return 0.0 if started_s is None else time.monotonic() - started_s

    async def encode(self, request: EncodeRequest) -> AsyncGenerator[Encoded, None]:
        """Yields nothing if it needs the content. A call for a lease ends once the embeddings have been read."""
        if request.digest in self._cache:
            self._cache.move_to_end(request.digest)
            tokens, rows = self._cache[request.digest]
        elif request.content is not None or request.digest in self._tasks:
            tokens, rows = await self._compute(request)
        else:
            return
        if not request.lease:
            yield Encoded(pack_tokens(tokens))
            return
        with self._offers.add(rows, writable=False, expires_s=HOLD_S) as offer, suppress(RequestError):
            yield Encoded(pack_tokens(tokens), offer.ticket)
            await offer.wait()

    def close(self) -> None:
        self._offers.close()
        self._thread.shutdown(wait=False, cancel_futures=True)

    async def _compute(self, request: EncodeRequest) -> tuple[list[int], Any]:
        """Callers with the same file share the work, which is dropped if they all leave before it starts."""
        digest, loop = request.digest, asyncio.get_running_loop()
        if digest not in self._tasks:
            if len(self._tasks) >= MAX_QUEUED_FILES:
                raise RequestError(Fault.OVERLOADED, "The encoder's queue is full. Try again later.")
            self._tasks[digest] = _Encoding(loop.run_in_executor(self._thread, self._run, request, loop))
        task = self._tasks[digest]
        task.waiters += 1
        try:
            return await asyncio.shield(task.result)
        finally:
            task.waiters -= 1
            if not task.waiters:
                self._tasks.pop(digest).result.cancel()

    def _run(self, request: EncodeRequest, loop: asyncio.AbstractEventLoop) -> tuple[list[int], Any]:
        self._started_s = time.monotonic()
        try:
            result = self._cache.get(request.digest) or self._encode(request)
        finally:
            self._started_s = None
        # The result is kept even if nobody waits any more: a client that timed out is likely to ask again.
        loop.call_soon_threadsafe(self._keep, request.digest, result)
        return result

    def _keep(self, digest: bytes, result: tuple[list[int], Any]) -> None:
        if digest not in self._cache:
            self.encoded += 1
            self._cache[digest] = result
            self.cached_bytes += result[1].nbytes
        while self.cached_bytes > CACHE_BYTES:
            self.cached_bytes -= self._cache.popitem(last=False)[1][1].nbytes
