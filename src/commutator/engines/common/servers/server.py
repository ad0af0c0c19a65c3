"""Watches over an engine that is a server: one that this worker started, or one that already ran."""

import asyncio
import logging
from abc import abstractmethod
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import NoReturn, TypeVar

from commutator.engines.common.servers.process import ServerProcess
from commutator.engines.spec import ENGINE_KEY_VARIABLE
from commutator.protocol.engine import Engine, EngineLimits, KvSink, OutputT, RequestT
from commutator.protocol.errors import LOST, Fault, RequestError, SetupError, engine_lost

log = logging.getLogger(__name__)

T = TypeVar("T")

_POLL_S = 0.2
_CHECK_EVERY_S = 1.0
# A server that is only slow keeps its requests for this long.
_CHECK_TIMEOUT_S = 10.0
# For the worker to withdraw, which ends the requests that wait for it.
_WITHDRAW_S = 10.0


def cut_short() -> RequestError:
    return engine_lost("The engine's stream ended before the answer did.")


def unreadable(error: Exception) -> RequestError:
    return RequestError(Fault.INTERNAL, f"The engine sent a message that cannot be read: {error}")


def key_refused() -> RequestError:
    return RequestError(Fault.INTERNAL, f"The engine refused this worker. Set {ENGINE_KEY_VARIABLE} to its key.")


async def when_up(name: str, ask: Callable[[], Awaitable[T]], process: ServerProcess | None = None) -> T:
    """Asks until the server answers. A model can take any time to load, so only its process's end stops the wait."""
    mentioned = process is not None
    while True:
        try:
            return await asyncio.wait_for(ask(), _CHECK_TIMEOUT_S)
        except (RequestError, TimeoutError) as error:
            if process and not process.alive:
                raise SetupError(f"{name} did not start. {await process.stderr_tail()}") from None
            if isinstance(error, RequestError) and not error.fault.retryable:
                raise SetupError(f"{name} is not a server that this engine can use. {error}") from None
            if not mentioned:
                log.info("Waiting for %s. %s", name, error)
                mentioned = True
        await asyncio.sleep(_POLL_S)


class ServerEngine(Engine[RequestT, OutputT]):
    def __init__(self, address: str, process: ServerProcess | None) -> None:
        self.name = process.name if process else address
        self.comes_back = process is None
        self._process = process
        self._suspected = asyncio.Event()
        self._cleared = asyncio.Event()

    @abstractmethod
    async def describe(self) -> EngineLimits:
        """Raises a RequestError that is worth a retry while the server is not ready."""

    @abstractmethod
    async def check(self) -> None:
        """Raises RequestError if the server is down."""

    async def follow_cache(self, kv: KvSink) -> None:
        """For a server that sends KV events: pass them on until cancelled."""

    async def start(self) -> None:
        try:
            self.limits = await when_up(self.name, self.describe, self._process)
        except SetupError:
            if self._process or self.limits is Engine.limits:
                raise
            # It worked before, so what answers now may be a proxy's stand-in. The worker's probe decides.

    async def run(self, kv: KvSink) -> None:
        following = asyncio.create_task(self.follow_cache(kv))
        try:
            while True:
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._suspected.wait(), _CHECK_EVERY_S)
                cleared, self._cleared, self._suspected = self._cleared, asyncio.Event(), asyncio.Event()
                await self._confirm_alive()
                cleared.set()
        finally:
            following.cancel()

    async def _confirm_alive(self) -> None:
        try:
            await asyncio.wait_for(self.check(), _CHECK_TIMEOUT_S)
        except RequestError as error:
            if error.fault is not Fault.OVERLOADED:
                raise SetupError(f"{self.name} is down. {error}") from None
        except TimeoutError:
            raise SetupError(f"{self.name} has not answered for {_CHECK_TIMEOUT_S:g} s.") from None

    async def fail(self, error: RequestError) -> NoReturn:
        """Ends a request that the server failed.

        If the server is dying, the worker must withdraw first: otherwise the request would fail for good, or be sent
        straight back here.
        """
        if error.fault is Fault.INTERNAL or error.code == LOST:
            self._suspected.set()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._cleared.wait(), _WITHDRAW_S)
        raise error

    async def stderr_tail(self) -> str:
        return await self._process.stderr_tail() if self._process else ""

    async def close(self) -> None:
        if self._process:
            await self._process.stop()
