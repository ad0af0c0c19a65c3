"""Lets a program call the instances of an endpoint."""

import itertools
import random
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Self
from urllib.parse import urlsplit

import msgspec

from commutator.protocol.errors import NOT_STARTED, Fault, RequestError, SetupError
from commutator.protocol.messages import GENERATE
from commutator.runtime.address import Endpoint
from commutator.runtime.client import Connection, RemoteStream
from commutator.runtime.discovery import RECORD_VERSION, Instance, static_id
from commutator.runtime.links import Link, follow
from commutator.runtime.runtime import Runtime
from commutator.runtime.tasks import Changes
from commutator.telemetry import tracing

_ANYTHING = msgspec.msgpack.Decoder()


class Instances:
    """Keeps a connection to each instance of an endpoint."""

    def __init__(self, runtime: Runtime, endpoint: Endpoint, address: str | None) -> None:
        self.endpoint = endpoint
        self.connections: dict[int, Connection] = {}
        self.changes = Changes()
        self._runtime = runtime
        self._static = None if address is None else _static_instance(endpoint, address)

    async def run(self) -> None:
        if self._static:
            await self._attend(Link(self._runtime, self._static))
        else:
            await follow(self._runtime, self.endpoint, self._attend)

    async def _attend(self, link: Link) -> None:
        async def use(connection: Connection) -> None:
            self.connections[link.instance.id] = connection
            self.changes.announce()
            try:
                await connection.gone.wait()
            finally:
                del self.connections[link.instance.id]

        # A model's worker speaks to frontends only.
        if "card" not in link.instance.details:
            await link.keep(use)


def _static_instance(endpoint: Endpoint, address: str) -> Instance:
    with suppress(ValueError):
        url = urlsplit(f"//{address}")
        if url.hostname and url.port:
            return Instance(RECORD_VERSION, static_id(endpoint), endpoint, url.hostname, url.port)
    raise SetupError(f"{address!r} is not an address. Write HOST:PORT.")


class Stream:
    """Yields one call's outputs to `async for`. Closing or dropping it before its end cancels the call."""

    def __init__(self, send: Callable[[], RemoteStream[Any]]) -> None:
        self._send = send
        self._outputs = send()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        while True:
            try:
                return await anext(self._outputs)
            except RequestError as error:
                if error.code != NOT_STARTED:
                    raise
            # Its instance had begun to leave and never ran it, so it is safe to send again.
            self._outputs = self._send()

    async def aclose(self) -> None:
        self._outputs.close()

    def __del__(self) -> None:
        # There is nothing to close if sending failed, or if the loop has ended.
        with suppress(AttributeError, RuntimeError):
            self._outputs.close()


class Client:
    """`Endpoint.client` returns a client. It sends a request when the call is awaited, before any iteration."""

    def __init__(self, instances: Instances) -> None:
        self._instances = instances
        self._turns = itertools.count()

    def instance_ids(self) -> list[int]:
        """Returns the ids of the instances that this client has a working connection to."""
        return sorted(id_ for id_, connection in self._instances.connections.items() if connection.takes_calls)

    async def wait_for_instances(self, count: int = 1) -> list[int]:
        await self._instances.changes.until(lambda: len(self.instance_ids()) >= count)
        return self.instance_ids()

    async def round_robin(self, request: Any) -> Stream:
        return self._call(request, lambda instance_ids: instance_ids[next(self._turns) % len(instance_ids)])

    async def random(self, request: Any) -> Stream:
        return self._call(request, random.choice)

    async def direct(self, request: Any, instance_id: int) -> Stream:
        return self._call(request, lambda _: instance_id)

    def _call(self, request: Any, choose: Callable[[list[int]], int]) -> Stream:
        def send() -> RemoteStream[Any]:
            endpoint = self._instances.endpoint
            if not (instance_ids := self.instance_ids()):
                raise RequestError(Fault.UNAVAILABLE, f"{endpoint} has no instance. Await `wait_for_instances` first.")
            if (chosen := choose(instance_ids)) not in instance_ids:
                raise RequestError(Fault.UNAVAILABLE, f"{endpoint} has no instance {chosen}.")
            return self._instances.connections[chosen].call(GENERATE, request, _ANYTHING, tracing.traceparent())

        return Stream(send)
