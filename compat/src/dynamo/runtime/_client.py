"""Implements Dynamo's client, whose outputs come wrapped."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

import commutator
from dynamo.runtime._context import Context


class Annotated:
    def __init__(self, data: Any) -> None:
        self._data = data

    def data(self) -> Any:
        return self._data

    def is_error(self) -> bool:
        """An output is never an error here, because errors are raised."""
        return False

    def event(self) -> None:
        return None

    comments = id = event

    def __repr__(self) -> str:
        return f"Annotated({self._data!r})"


class Client:
    def __init__(self, client: commutator.Client) -> None:
        self._client = client
        self.instance_ids = client.instance_ids
        self.wait_for_instances = client.wait_for_instances

    async def round_robin(self, request: Any, annotated: bool = True, context: Context | None = None) -> Any:
        return _outputs(await self._client.round_robin(request), annotated, context)

    async def random(self, request: Any, annotated: bool = True, context: Context | None = None) -> Any:
        return _outputs(await self._client.random(request), annotated, context)

    async def direct(
        self, request: Any, instance_id: int, annotated: bool = True, context: Context | None = None
    ) -> Any:
        return _outputs(await self._client.direct(request, instance_id), annotated, context)

    generate = round_robin


class StaticClient(Client):
    """A static endpoint has one instance, which needs no waiting for."""

    async def generate(self, request: Any, annotated: bool = True, context: Context | None = None) -> Any:
        await self.wait_for_instances()
        return await self.round_robin(request, annotated, context)

    static = generate


async def _outputs(stream: commutator.Stream, annotated: bool, context: Context | None) -> AsyncGenerator[Any, None]:
    async def close_when_stopped(context: Context) -> None:
        await context.async_killed_or_stopped()
        await stream.aclose()

    closing = asyncio.create_task(close_when_stopped(context)) if context else None
    try:
        async with aclosing(stream):
            async for output in stream:
                yield Annotated(output) if annotated else output
    finally:
        if closing:
            closing.cancel()
