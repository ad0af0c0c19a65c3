"""`in=http`: one frontend, or with `--frontend-workers` several processes on one port."""

import asyncio
import socket
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import msgspec

from commutator.frontend.http.options import HttpInput
from commutator.frontend.http.server import HttpServer
from commutator.frontend.monitoring.monitor import Monitor, Scaling
from commutator.frontend.monitoring.siblings import Siblings
from commutator.launch.processes.children import Child, be_child
from commutator.launch.processes.lifecycle import Signals, run_together
from commutator.launch.processes.supervisor import Supervisor
from commutator.multimodal.fetch import Fetcher
from commutator.pipeline.catalog import Catalog
from commutator.protocol.errors import first_error_only
from commutator.router.router import RouterMode
from commutator.router.split import SplitMode
from commutator.runtime.address import Endpoint
from commutator.runtime.discovery import make_store
from commutator.runtime.network import cluster_secret
from commutator.runtime.runtime import Runtime

_POLL_S = 0.05
_JOIN_S = 10.0


@dataclass(frozen=True)
class Routing:
    """All that a catalog is made from."""

    discovery: str | None
    scope: Endpoint | str | None
    mode: RouterMode
    migration_limit: int
    split: SplitMode
    allowed_media: tuple[str, ...]
    expected_model: str | None
    # A request for it waits while its first worker is started.
    starts_on_demand: bool

    def catalog(self, runtime: Runtime) -> Catalog:
        catalog = Catalog(runtime, self.scope, self.mode, self.migration_limit, self.split, Fetcher(self.allowed_media))
        if self.expected_model:
            catalog.observer.expect(self.expected_model)
            catalog.on_demand = self.expected_model if self.starts_on_demand else None
        return catalog


@dataclass(frozen=True)
class _Task:
    routing: Routing
    http: HttpInput
    drain_s: float
    siblings: Siblings
    listener: int


class Frontends:
    """This process is the first. It holds every listener, so that connections wait while another restarts."""

    def __init__(self, options: HttpInput) -> None:
        self._options = options
        self._server = HttpServer(options)
        self.url = self._server.url

    async def serve(self, catalog: Catalog, routing: Routing, drain_s: float, scaling: Scaling) -> None:
        """Until cancelled. Then they all drain at once."""
        others = self._server.spare_listeners
        folder = tempfile.TemporaryDirectory(prefix="commutator-") if others else None
        monitor = self._monitor = Monitor(catalog, Siblings(0, 1 + len(others), folder.name if folder else ""))

        def start(process: int, listener: socket.socket) -> Child:
            task = _Task(routing, self._options, drain_s, replace(monitor.siblings, process=process), listener.fileno())
            return Child(__name__, msgspec.to_builtins(asdict(task)), descriptors=[listener.fileno()])

        starters = {process: partial(start, process, listener) for process, listener in enumerate(others, 1)}
        try:
            with first_error_only():
                async with asyncio.TaskGroup() as tasks:
                    tasks.create_task(_serve(self._server, monitor, drain_s))
                    tasks.create_task(monitor.plan(self._options.goals, scaling))
                    tasks.create_task(Supervisor("Frontend", starters, lambda: None, lambda: drain_s).run())
        finally:
            if folder:
                folder.cleanup()

    async def all_see(self, model: str) -> None:
        """Waits until the others are connected to as many of its workers as this one."""
        while self._server.spare_listeners:
            counts = [snapshot.workers.get(model, 0) for snapshot in await self._monitor.snapshots()]
            if len(counts) == self._monitor.siblings.count and min(counts) >= counts[-1]:
                return
            await asyncio.sleep(_POLL_S)


async def _serve(server: HttpServer, monitor: Monitor, drain_s: float) -> None:
    await run_together(monitor.siblings.answer(monitor.snapshot), server.serve(monitor, drain_s))


def _main(given: Any, announce: Callable[..., None]) -> None:
    task = msgspec.convert(given, _Task)
    server = HttpServer(task.http, socket.socket(fileno=task.listener))

    async def serve() -> int | None:
        async with Runtime(make_store(task.routing.discovery), secret=cluster_secret()) as runtime:
            catalog = task.routing.catalog(runtime)
            return await run_together(catalog.run(), join(Monitor(catalog, task.siblings)))

    async def join(monitor: Monitor) -> None:
        # After a restart, connections are waiting. They must not be told that a model which others serve is missing.
        served = {name for snapshot in await task.siblings.ask() for name in snapshot.workers}
        with suppress(TimeoutError):
            await asyncio.wait_for(monitor.catalog.wait_until(lambda: served <= monitor.catalog.models.keys()), _JOIN_S)
        announce()
        await _serve(server, monitor, task.drain_s)

    Signals().run(serve())


if __name__ == "__main__":
    be_child(_main)
