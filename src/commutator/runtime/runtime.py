"""One process's membership: its lease in discovery, its port and its connections."""

import secrets
import weakref
from collections.abc import Mapping
from typing import Any, Self

import msgspec

from commutator.protocol.errors import SetupError
from commutator.runtime.address import Endpoint
from commutator.runtime.client import Connection
from commutator.runtime.discovery import RECORD_VERSION, Instance
from commutator.runtime.server import Method, Server
from commutator.runtime.store import Store

HOST = "127.0.0.1"


class Runtime:
    def __init__(self, store: Store, port: int = 0) -> None:
        self.store = store
        self._port = port
        self._server: Server | None = None
        self._instances: list[Instance] = []
        self._connections: weakref.WeakSet[Connection] = weakref.WeakSet()

    async def serve(
        self, endpoint: Endpoint, methods: Mapping[str, Method], details: dict[str, Any] | None = None
    ) -> Instance:
        """Start to answer calls as a new instance of `endpoint`, and announce it."""
        server = self._server or await self._listen()
        instance = Instance(RECORD_VERSION, secrets.randbits(63), endpoint, HOST, self._port, details or {})
        server.instances[instance.id] = methods
        self._instances.append(instance)
        await self.store.put(instance.key, msgspec.json.encode(instance))
        return instance

    async def connect(self, instance: Instance) -> Connection:
        connection = await Connection.open(instance.host, instance.port)
        self._connections.add(connection)
        return connection

    async def drain(self, timeout_s: float) -> None:
        """Withdraw every instance, and give the calls in flight time to end."""
        while self._instances:
            await self.store.delete(self._instances.pop().key)
        if self._server:
            await self._server.drain(timeout_s)

    async def _listen(self) -> Server:
        server = Server()
        try:
            self._port = await server.listen(HOST, self._port)
        except OSError as error:
            raise SetupError(
                f"Cannot listen on {HOST}:{self._port}: {error.strerror}. Pass another --worker-port, or none."
            ) from error
        self._server = server
        return server

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        for connection in list(self._connections):
            connection.close()
        await self.store.close()
        if self._server:
            await self._server.close()
