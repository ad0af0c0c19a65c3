"""`in=http`: one frontend, or with `--frontend-workers` several processes on one port."""

import asyncio
import secrets
import socket
import tempfile
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from commutator.cluster.cluster import Cluster
from commutator.dispatch.dispatcher import DispatchState
from commutator.frontend.http.options import HttpInput
from commutator.frontend.http.server import HttpServer
from commutator.frontend.monitoring.autoscaling import Autoscaler, Scaling
from commutator.frontend.monitoring.monitor import Monitor
from commutator.frontend.monitoring.siblings import Siblings
from commutator.launch.processes.children import Child, be_child
from commutator.launch.processes.lifecycle import Signals, map_large_buffers, run_together
from commutator.launch.processes.supervisor import Supervisor
from commutator.multimodal.fetch import Fetcher
from commutator.pipeline.catalog import Catalog
from commutator.planner.workloads import Workload
from commutator.router.policies import RouterMode
from commutator.router.split import SplitMode
from commutator.runtime.address import Endpoint
from commutator.runtime.discovery import make_store
from commutator.runtime.network import cluster_secret
from commutator.runtime.runtime import Runtime
from commutator.runtime.stores.folder import FileStore
from commutator.runtime.tasks import all_of
from commutator.tenancy.tenant import Config

_POLL_S = 0.05
_JOIN_S = 10.0


@dataclass(frozen=True)
class CatalogSettings:
    """Holds all that a catalog is made from, in a form that can be sent to another process."""

    discovery: str | None
    scope: Endpoint | str | None
    mode: RouterMode
    migration_limit: int
    split: SplitMode
    allowed_media: tuple[str, ...]
    expected_model: str | None
    # A request for it waits while its first worker is started.
    starts_on_demand: bool
    command_key: str = ""
    workloads: tuple[Workload, ...] = ()

    def catalog(self, runtime: Runtime) -> Catalog:
        cluster = Cluster(runtime, self.scope, self.mode)
        if self.expected_model:
            cluster.expect(self.expected_model)
        for workload in self.workloads:
            cluster.expect(workload.model)
            if workload.role == "decode" and not workload.size.least:
                cluster.scaled_from_zero.add(workload.model)
        on_demand = self.expected_model if self.starts_on_demand else None
        dispatch = DispatchState(cluster, self.migration_limit, self.split, self.command_key)
        return Catalog(dispatch, Fetcher(self.allowed_media), on_demand)


@dataclass(frozen=True)
class _FrontendGroup:
    """Tells the processes of one command how to find each other."""

    count: int
    folder: str
    secret: str

    def config_copy(self, process: int) -> Path:
        return Path(self.folder, f"config-{process}")

    @asynccontextmanager
    async def join(self, process: int) -> AsyncIterator[Siblings]:
        async with Runtime(FileStore(Path(self.folder, "discovery")), secret=self.secret.encode()) as runtime:
            yield Siblings(process, self.count, runtime)


@dataclass(frozen=True)
class _ChildTask:
    settings: CatalogSettings
    http: HttpInput
    drain_s: float
    group: _FrontendGroup
    process: int
    listener: int


class Frontends:
    """This process is the first. It holds every listener, so that connections wait while another restarts."""

    def __init__(self, options: HttpInput) -> None:
        self._options = options
        self._server = HttpServer(options)
        self.url = self._server.url
        self.config_file = self._server.config_file
        self._monitor: Monitor | None = None

    async def serve(self, catalog: Catalog, settings: CatalogSettings, drain_s: float, scaling: Scaling) -> None:
        """Serves until cancelled. Then all the processes drain at once."""

        def start(process: int, listener: socket.socket) -> Child:
            # A process that restarts while the config file is bad must still have the last good one.
            file = self._server.config_file
            group.config_copy(process).write_bytes(msgspec.msgpack.encode(file and file.config))
            task = _ChildTask(settings, self._options, drain_s, group, process, listener.fileno())
            return Child(__name__, msgspec.to_builtins(asdict(task)), descriptors=[listener.fileno()])

        others, siblings = self._server.spare_listeners, None
        starters = {process: partial(start, process, listener) for process, listener in enumerate(others, 1)}
        async with AsyncExitStack() as exits:
            if others:
                folder = exits.enter_context(tempfile.TemporaryDirectory(prefix="commutator-"))
                group = _FrontendGroup(1 + len(others), folder, secrets.token_hex())
                siblings = await exits.enter_async_context(group.join(0))
            monitor = self._monitor = self._server.monitor(catalog, siblings)
            autoscaler = Autoscaler(monitor, self._options.goals, scaling)
            supervisor = Supervisor("Frontend", starters, lambda: None, lambda: drain_s)
            await all_of([_serve(self._server, monitor, drain_s), autoscaler.run(), supervisor.run()])

    async def all_see(self, model: str) -> None:
        """Waits until the others are connected to as many of its workers as this one."""
        while others := self._server.spare_listeners:
            counts = [one.workers.get(model, 0) for one in await self._monitor.snapshots()] if self._monitor else []
            if len(counts) > len(others) and min(counts) >= counts[-1]:
                return
            await asyncio.sleep(_POLL_S)


async def _serve(server: HttpServer, monitor: Monitor, drain_s: float) -> None:
    await monitor.siblings.offer(monitor.snapshot)
    await server.serve(monitor, drain_s)


def _main(given: Any, announce: Callable[..., None]) -> None:
    task = msgspec.convert(given, _ChildTask)
    config = msgspec.msgpack.decode(task.group.config_copy(task.process).read_bytes(), type=Config | None)
    server = HttpServer(task.http, socket.socket(fileno=task.listener), config)

    async def serve() -> int | None:
        async with (
            Runtime(make_store(task.settings.discovery), secret=cluster_secret()) as runtime,
            task.group.join(task.process) as siblings,
        ):
            catalog = task.settings.catalog(runtime)
            return await run_together(catalog.cluster.run(), join(server.monitor(catalog, siblings)))

    async def join(monitor: Monitor) -> None:
        # After a restart, connections are waiting. They must not be told that a model which others serve is missing.
        served = {name for snapshot in await monitor.siblings.ask() for name in snapshot.workers}
        with suppress(TimeoutError):
            await asyncio.wait_for(monitor.catalog.wait_until(lambda: served <= monitor.catalog.models.keys()), _JOIN_S)
        announce()
        await _serve(server, monitor, task.drain_s)

    map_large_buffers()
    Signals().run(serve())


if __name__ == "__main__":
    be_child(_main)
