"""Keeps a connection to every instance in a scope."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import aclosing
from typing import Any

from commutator.protocol.errors import RequestError
from commutator.runtime.address import Endpoint
from commutator.runtime.client import Connection
from commutator.runtime.discovery import Instance, watch_instances
from commutator.runtime.runtime import Runtime

log = logging.getLogger(__name__)

_RECONNECT_S = 0.5


class Link:
    """Discovery says whom to dial, and the connection says who is alive.

    An instance that drops out of discovery stays in use while it answers, so a store that is down or comes back empty
    costs nothing. One that means to leave says so on the connection.
    """

    def __init__(self, runtime: Runtime, instance: Instance) -> None:
        self._runtime = runtime
        self.instance = instance
        self.listed = True
        self.ended = False

    async def keep(self, use: Callable[[Connection], Awaitable[None]]) -> None:
        """Call `use` with each new connection. It should return once the connection is `gone`."""
        failures = 0
        while self.listed:
            try:
                connection = await self._runtime.connect(self.instance)
            except RequestError as error:
                failures += 1
                # The first failure is not logged, since it is normal for an instance that has just died.
                if failures == 2 and self.listed:
                    log.warning("Instance %x of %s is unusable. %s", self.instance.id, self.instance.endpoint, error)
            else:
                failures = 0
                try:
                    await use(connection)
                finally:
                    connection.close_when_idle()
                if not connection.leaving:
                    log.warning("Lost instance %x: %s.", self.instance.id, connection.close_reason)
            await asyncio.sleep(_RECONNECT_S)
        self.ended = True


async def follow(
    runtime: Runtime, scope: Endpoint | str | None, attend: Callable[[Link], Coroutine[Any, Any, None]]
) -> None:
    """Run `attend` for each instance that appears, until cancelled."""
    links: dict[int, tuple[Link, asyncio.Task[None]]] = {}
    async with asyncio.TaskGroup() as tasks, aclosing(watch_instances(runtime.store, scope)) as watch:
        async for instances in watch:
            for instance_id, (link, task) in list(links.items()):
                link.listed = instance_id in instances and not link.ended
                link.instance = instances.get(instance_id, link.instance)
                if link.ended or (task.done() and not link.listed):
                    del links[instance_id]
            for instance in instances.values():
                if instance.id not in links:
                    link = Link(runtime, instance)
                    links[instance.id] = (link, tasks.create_task(attend(link)))
