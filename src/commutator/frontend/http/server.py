"""Listens for HTTP clients and runs the app, for `in=http`."""

import asyncio
import logging
import socket
import ssl
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from commutator.frontend.http.app import App
from commutator.frontend.http.capacity import Capacity
from commutator.frontend.http.connection import Connection
from commutator.frontend.http.cors import Cors
from commutator.frontend.http.flusher import Flusher
from commutator.frontend.http.options import ANY_ORIGIN, HttpInput
from commutator.frontend.http.paced_transport import PacedTransport
from commutator.frontend.monitoring.monitor import Monitor
from commutator.frontend.monitoring.siblings import Siblings
from commutator.frontend.tenants.gate import Gate
from commutator.pipeline.catalog import Catalog
from commutator.protocol.errors import SetupError
from commutator.runtime.network import drop_when_stalled, is_loopback, listen
from commutator.runtime.stores.location import join_address
from commutator.runtime.tasks import all_of
from commutator.telemetry.usage import UsageLog
from commutator.tenancy.tenant import Config

if TYPE_CHECKING:
    from commutator.frontend.stored.service import StorageService
    from commutator.storage.database import Database

log = logging.getLogger(__name__)

STALLED_CLIENT_S = 60
_BACKLOG = 4096
# At the end, clients get this long to read what they have been sent.
_CLOSE_S = 1.0
_CLOSE_POLL_S = 0.01


class HttpServer:
    """Takes the port, the certificate and the database when it is made, so a mistake shows before a model loads."""

    def __init__(
        self, options: HttpInput, inherited: socket.socket | None = None, config: Config | None = None
    ) -> None:
        """A process that has inherited its listener is also given the config that is in force."""
        self._options = options
        self.config_file = None
        if options.config_file:
            # This is imported here, so that a server with no config file does not pay for it.
            from commutator.frontend.tenants.config_file import ConfigFile, read_config

            path = Path(options.config_file)
            self.config_file = ConfigFile(path, config or read_config(path))
        self._usage_log = UsageLog(Path(options.usage_log)) if options.usage_log else None
        has_keys = options.api_key or (self.config_file and self.config_file.config.tenants)
        self._tls = _tls_context(options.tls_certificate, options.tls_key) if options.tls_certificate else None
        self.database: Database | None = None
        if options.storage:
            # This is imported here, so that a server which stores nothing does not pay for it.
            from commutator.storage import database

            self.database = database.Database(options.storage)
        # The spare listeners are for the other frontend processes.
        self._listener, *self.spare_listeners = [inherited] if inherited else _listeners(options)
        self.url = f"http{'s' if options.tls_certificate else ''}://{join_address(*self._listener.getsockname()[:2])}"
        if not (has_keys or inherited or is_loopback(options.host)):
            log.warning("Anyone who can reach %s can use the models. Set COMMUTATOR_API_KEY to prevent that.", self.url)
        if self.database and not inherited:
            log.info("Responses, files and batches are stored in %s.", self.database.backend.place)
        if ANY_ORIGIN in options.origins and not (has_keys or inherited):
            log.warning("Any web page can use the models. Set COMMUTATOR_API_KEY, or name each origin in place of '*'.")

    def monitor(self, catalog: Catalog, siblings: Siblings | None = None) -> Monitor:
        waiters, file = catalog.dispatch.waiters, self.config_file
        waiters.waits = waiters.waits._replace(first_token_s=self._options.goals.ttft_ms / 1000)
        gate = Gate(catalog.dispatch, self._options.api_key, file.config if file else None)
        return Monitor(catalog, gate, siblings, self._usage_log, lambda: file.problem if file else None)

    async def serve(self, monitor: Monitor, drain_s: float) -> None:
        """Serves until it is cancelled, and then gives the requests in flight time to finish."""
        storage, background = None, []
        if self.database:
            from commutator.frontend.stored.service import StorageService

            background.append((storage := StorageService(self.database, monitor)).run())
        if self.config_file:
            background.append(self.config_file.watch(monitor.gate.apply))
        if self._usage_log:
            background.append(self._usage_log.run())
        try:
            await all_of([self._serve(monitor, drain_s, storage), *background])
        finally:
            if self._usage_log:
                await self._usage_log.flush()
            if self.database:
                await self.database.close()

    async def _serve(self, monitor: Monitor, drain_s: float, storage: "StorageService | None") -> None:
        app = App(monitor, self._options.dynamo_metrics, storage)
        handler, capacity = Cors(app, self._options.origins) if self._options.origins else app, Capacity()
        server = await asyncio.get_running_loop().create_server(
            partial(Connection, handler, capacity, Flusher()), sock=self._listener, backlog=_BACKLOG, ssl=self._tls
        )
        try:
            await asyncio.Event().wait()
        finally:
            try:
                # The port stays open meanwhile, so that a load balancer reads "draining" instead of timing out.
                await app.drain(drain_s)
            finally:
                server.close()
                await _close(capacity.connections)


async def _close(connections: set[PacedTransport]) -> None:
    try:
        for connection in list(connections):
            connection.close()
        with suppress(TimeoutError):
            async with asyncio.timeout(_CLOSE_S):
                while connections:
                    await asyncio.sleep(_CLOSE_POLL_S)
    finally:
        for connection in list(connections):
            connection.abort()


def _listeners(options: HttpInput) -> list[socket.socket]:
    flags = "--http-port or --http-host"
    listeners = [listen(options.host, options.port, flags)]
    if options.processes > 1:
        # The first bind has shown that the port is free. A shared bind would have silently joined another server.
        with listeners[0] as probe:
            port = probe.getsockname()[1]
        listeners = [listen(options.host, port, flags, shared=True) for _ in range(options.processes)]
    for listener in listeners:
        # This frees a stalled client's place on a worker, at no cost for each token.
        drop_when_stalled(listener, STALLED_CLIENT_S)
    return listeners


def _tls_context(certificate: str, key: str | None) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        # With an empty password, an encrypted key fails instead of prompting.
        context.load_cert_chain(certificate, key, password="")
    except OSError as error:
        raise SetupError(
            f"Cannot use {certificate} and {key or 'the key within it'} for TLS: {error.strerror}. "
            "Pass a PEM certificate as --tls-cert, and its unencrypted key as --tls-key."
        ) from error
    return context
