"""Implements `dynamo.runtime`, in the forms of 0.x and of 1.x."""

import asyncio
import functools
from collections.abc import AsyncGenerator, Callable, Coroutine
from contextlib import aclosing
from typing import Any

from pydantic import BaseModel

import commutator
from dynamo._translation import environment
from dynamo.runtime._client import Client
from dynamo.runtime._context import Context
from dynamo.runtime._endpoint import Endpoint

__all__ = [
    "Client", "Component", "Context", "DistributedRuntime", "Endpoint", "Namespace", "dynamo_endpoint", "dynamo_worker",
]  # fmt: skip

# Dynamo's programs expect a shutdown to wait for their longest request.
_DRAIN_S = 900.0


class DistributedRuntime:
    def __init__(
        self,
        event_loop: asyncio.AbstractEventLoop | None = None,
        discovery_backend: str | bool | None = None,
        request_plane: str | None = None,
        enable_nats: bool | None = None,
        **planes: object,
    ) -> None:
        """In 0.x the second argument said whether it is static."""
        self._static = discovery_backend is True
        backend = "file" if self._static else discovery_backend or None
        store = environment.discovery(None if backend is None else str(backend))
        self._native = commutator.Runtime(store, drain_timeout_s=_DRAIN_S, **environment.listening())
        self._loop = event_loop or asyncio.get_running_loop()
        self._endpoints: dict[str, Endpoint] = {}
        self._open: asyncio.Future[None] = self._loop.create_future()
        self._holder: asyncio.Task[None] | None = None
        self._stopping = False
        # A shutdown does not wait for these calls.
        self._abrupt: set[asyncio.Task[Any]] = set()

    def endpoint(self, path: str) -> Endpoint:
        name = path.removeprefix("dyn://")
        if name not in self._endpoints:
            self._endpoints[name] = Endpoint(self, name)
        return self._endpoints[name]

    def namespace(self, name: str) -> "Namespace":
        return Namespace(self, name)

    def event_loop(self) -> asyncio.AbstractEventLoop:
        return self._loop

    def shutdown(self) -> None:
        """This may be called from any thread, or from a signal's handler."""
        self._stopping = True
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._native.shutdown)
            for task in list(self._abrupt):
                self._loop.call_soon_threadsafe(task.cancel)

    async def _opened(self) -> None:
        self._holder = self._holder or asyncio.create_task(self._hold())
        await asyncio.shield(self._open)

    async def _hold(self) -> None:
        """Dynamo's runtime is never closed by its program. This task ends with the event loop."""
        try:
            async with self._native:
                self._open.set_result(None)
                await asyncio.Event().wait()
        except Exception as error:
            if self._open.done():
                raise
            self._open.set_exception(error)


class Namespace:
    def __init__(self, runtime: DistributedRuntime, name: str) -> None:
        self._runtime, self._name = runtime, name

    def component(self, name: str) -> "Component":
        return Component(self._runtime, f"{self._name}.{name}")


class Component:
    def __init__(self, runtime: DistributedRuntime, name: str) -> None:
        self._runtime, self._name = runtime, name

    async def create_service(self) -> None:
        await self._runtime._opened()

    def endpoint(self, name: str) -> Endpoint:
        return self._runtime.endpoint(f"{self._name}.{name}")


def dynamo_worker(static: bool = False, enable_nats: bool | None = None) -> Callable[..., Any]:
    def decorate(worker: Callable[..., Coroutine[Any, Any, Any]]) -> Callable[..., Any]:
        @functools.wraps(worker)
        async def run(*arguments: Any, **options: Any) -> Any:
            runtime = DistributedRuntime(asyncio.get_running_loop(), static)
            try:
                return await worker(runtime, *arguments, **options)
            finally:
                if runtime._holder:
                    runtime._holder.cancel()
                    await asyncio.wait([runtime._holder])

        return run

    return decorate


def dynamo_endpoint(request_model: Any, response_model: Any = None) -> Callable[..., Any]:
    """Parses the last positional argument, a JSON string or a dict, if `request_model` is pydantic's."""

    def decorate(handler: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(handler)
        async def generate(*arguments: Any, **options: Any) -> AsyncGenerator[Any, None]:
            *others, request = arguments
            if isinstance(request_model, type) and issubclass(request_model, BaseModel):
                parse = request_model.model_validate_json if isinstance(request, str) else request_model.model_validate
                request = parse(request)
            async with aclosing(handler(*others, request, **options)) as outputs:
                async for output in outputs:
                    yield output.model_dump(mode="json") if isinstance(output, BaseModel) else output

        return generate

    return decorate
