"""Serving an endpoint, with or without a model."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterable
from pathlib import Path
from typing import Any, Literal

from commutator.component.client import Client, Instances
from commutator.engines.function import TextFunctionEngine, TokenFunctionEngine, callers_fault_on_value_error
from commutator.engines.spec import DEFAULT_BLOCK_SIZE, EngineSpec
from commutator.model.source import ModelSource
from commutator.protocol.errors import SetupError
from commutator.protocol.hashing import extend_block_hashes
from commutator.protocol.messages import GENERATE, pack_tokens
from commutator.runtime import address
from commutator.runtime.runtime import Runtime
from commutator.runtime.server import Method
from commutator.worker.activity import Activity
from commutator.worker.worker import Timeouts, serve_engine


class Membership:
    """What a Runtime's endpoints share."""

    def __init__(self, runtime: Runtime, timeouts: Timeouts) -> None:
        self.runtime = runtime
        self.timeouts = timeouts
        self.stopping = asyncio.Event()
        self.serving: set[asyncio.Task[None]] = set()
        self.watching: set[asyncio.Task[None]] = set()

    async def serve_until_shutdown(self, serve: Coroutine[Any, Any, None]) -> None:
        """`serve` drains when it is cancelled."""
        task = asyncio.create_task(serve)
        self.serving.add(task)
        task.add_done_callback(self.serving.discard)
        stopping = asyncio.create_task(self.stopping.wait())
        try:
            await asyncio.wait([task, stopping], return_when=asyncio.FIRST_COMPLETED)
        finally:
            stopping.cancel()
            task.cancel()
            await asyncio.wait([task])
        if not task.cancelled():
            task.result()

    async def close(self) -> None:
        try:
            # Handlers may call other components until their own calls have ended.
            if self.serving:
                await asyncio.wait(self.serving)
        finally:
            for task in self.watching:
                task.cancel()
            await asyncio.gather(*self.watching, return_exceptions=True)
            await self.runtime.__aexit__()


class KvReporter:
    """Tells routers which prefixes an engine holds. Call it on the runtime's event loop."""

    def __init__(self, endpoint: "Endpoint") -> None:
        self._endpoint = endpoint

    def stored(self, token_ids: Iterable[int], *, cache_salt: str | None = None) -> list[int]:
        """The engine holds every full block of this sequence. Returns the blocks' hashes, for `removed`."""
        activity, spec = self._model()
        hashes = extend_block_hashes([], pack_tokens(token_ids), spec.block_size, cache_salt or "")
        activity.kv.update(list(hashes), [])
        return hashes

    def removed(self, block_hashes: Iterable[int]) -> None:
        self._model()[0].kv.update([], list(block_hashes))

    def cleared(self) -> None:
        self._model()[0].kv.clear()

    def _model(self) -> tuple[Activity, EngineSpec]:
        if self._endpoint._model is None:
            raise SetupError("KV events belong to a model. Report them once `serve_model` has started.")
        return self._endpoint._model


class Endpoint:
    """Get one from `Runtime.endpoint`."""

    def __init__(self, membership: Membership, name: address.Endpoint) -> None:
        self._membership = membership
        self._name = name
        self._model: tuple[Activity, EngineSpec] | None = None
        self.kv = KvReporter(self)

    def __str__(self) -> str:
        return str(self._name)

    async def serve(
        self, handler: Callable[[Any], AsyncGenerator[Any, None]], *, request_type: Any = Any, static: bool = False
    ) -> None:
        """Answer calls with `handler` until shutdown. A static endpoint is not announced: callers name its address."""
        runtime = self._membership.runtime
        methods = {GENERATE: Method(callers_fault_on_value_error(handler), request_type)}

        async def serve() -> None:
            instance = await runtime.serve(self._name, methods, static=static)
            try:
                await asyncio.Event().wait()
            finally:
                await runtime.drain(instance, self._membership.timeouts.drain_s)

        await self._membership.serve_until_shutdown(serve())

    async def serve_model(
        self,
        handler: Callable[[dict[str, Any]], AsyncGenerator[dict[str, Any], None]],
        model: str | Path,
        *,
        takes: Literal["tokens", "text"] = "tokens",
        name: str | None = None,
        revision: str | None = None,
        context_length: int | None = None,
        kv_cache_block_size: int = DEFAULT_BLOCK_SIZE,
    ) -> None:
        """Register a model with frontends, and be its engine until shutdown.

        For an engine that takes tokens, `model` is a Hugging Face id or a folder. For one that takes text it is a name.
        """
        if takes not in ("tokens", "text") or kv_cache_block_size < 1 or (context_length or 1) < 1:
            raise SetupError('`takes` must be "tokens" or "text", and the lengths above 0.')
        source = None if takes == "text" else await asyncio.to_thread(ModelSource.find, str(model), revision)
        name = name or (source.name if source else str(model))
        spec = EngineSpec(
            "function", name, source=source, context_length=context_length, block_size=kv_cache_block_size
        )
        if source:
            await asyncio.to_thread(spec.folder.check)
        activity = Activity(TokenFunctionEngine(handler, name) if source else TextFunctionEngine(handler), name)
        self._model = (activity, spec)
        membership = self._membership
        await membership.serve_until_shutdown(
            serve_engine(membership.runtime, self._name, activity, spec, membership.timeouts, lambda: None)
        )

    async def client(self, *, address: str | None = None) -> Client:
        """For the instances in discovery, or for the static one at `address` (`HOST:PORT`)."""
        instances = Instances(self._membership.runtime, self._name, address)
        self._membership.watching.add(asyncio.create_task(instances.run()))
        return Client(instances)
