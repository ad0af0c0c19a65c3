"""Joins `in=` to `out=`."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import aclosing, suppress
from functools import partial
from typing import TypeAlias

from commutator.cluster.cluster import read_details
from commutator.frontend.http.options import HttpInput
from commutator.frontend.local import terminal
from commutator.frontend.local.batch import BatchJob
from commutator.frontend.monitoring.autoscaling import Scaling, requests_on
from commutator.launch.config import BatchInput, LaunchConfig, LocalEngine, ModelsInFile, StdinInput, TextInput
from commutator.launch.frontends import CatalogSettings, Frontends
from commutator.launch.models.manager import Manager
from commutator.launch.models.service import manage
from commutator.launch.processes.lifecycle import Part, Signals, map_large_buffers, run_together
from commutator.launch.workers.fallback import local_workers
from commutator.launch.workers.local import COMMAND_KEY, LocalWorkers
from commutator.multimodal.fetch import Fetcher
from commutator.pipeline.catalog import Catalog
from commutator.protocol.errors import SetupError
from commutator.runtime.address import Endpoint
from commutator.runtime.discovery import make_store, watch_instances
from commutator.runtime.network import Listening, cluster_secret
from commutator.runtime.runtime import Runtime
from commutator.runtime.stores.location import KUBERNETES, MEMORY
from commutator.runtime.stores.threaded import ThreadedStore

log = logging.getLogger(__name__)

# A session is an input that talks to one model, and returns the exit status.
Session: TypeAlias = Callable[[Catalog, str], Awaitable[int]]

_MENTION_WAIT_S = 2.0
_CATCH_UP_S, _POD_CATCH_UP_S = 5.0, 20.0
_TWO_KINDS_OF_MODEL = "The config file has `models`, so the command takes no MODEL or engine. Move them into the file."
_NO_MODEL = "There is no model to serve. Pass MODEL, or add `models:` to the config file."


class Launch:
    """The constructor does all the blocking work. It opens the input first, so that a mistake costs no download."""

    def __init__(self, config: LaunchConfig, on_ready: Callable[[str, str], object] = lambda url, model: None) -> None:
        self._on_ready = on_ready
        self._config = config
        self._signals = Signals()
        self._store = make_store(config.discovery)
        # This only checks the flag, before anything is loaded.
        Fetcher(config.allowed_media)
        self._secret = cluster_secret()
        self._http = Frontends(config.input) if isinstance(config.input, HttpInput) else None
        self._session = self._open_session()
        engine, file = config.output, self._http.config_file if self._http else None
        # A frontend with out=dyn may be given the same file for its tenants.
        if file and isinstance(engine, LocalEngine if file.config.models else ModelsInFile):
            raise SetupError(_TWO_KINDS_OF_MODEL if file.config.models else _NO_MODEL)
        self._workers = local_workers(config, engine, self._signals) if isinstance(engine, LocalEngine) else None
        self._manager = None
        if isinstance(engine, ModelsInFile):
            assert file is not None
            self._manager = Manager(config, engine, file.config, self._signals)
            file.subscribers.append(self._manager.apply)

    def run(self) -> int:
        """Returns the exit status. A signal is how a server normally ends, but it leaves a session unfinished."""
        # With discovery in memory the engine runs in this process, and mapping each of its tensors would slow it.
        if self._http and self._config.discovery != MEMORY:
            map_large_buffers()
        status = self._signals.run(self._run())
        if status is None and self._session and self._signals.received:
            return 128 + self._signals.received
        return status or 0

    def _open_session(self) -> Session | None:
        match self._config.input:
            case TextInput():
                return partial(terminal.chat, on_interrupt=self._signals.on_interrupt)
            case StdinInput():
                return partial(terminal.answer_once, prompt=terminal.read_stdin())
            case BatchInput(path, output, resume):
                return BatchJob(path, output, resume).run
            case _:
                return None

    async def _run(self) -> int | None:
        workers, manager = self._workers, self._manager
        timeouts = self._config.timeouts
        listening = own.listening if (own := workers or manager) else Listening()
        async with Runtime(self._store, lambda: listening, self._secret, timeouts.stuck_s) as runtime:
            parts: list[Part] = [workers.run(runtime)] if workers else [manage(manager, runtime)] if manager else []
            settings = self._catalog_settings()
            catalog = settings.catalog(runtime)
            parts.append(catalog.cluster.run())
            if http := self._http:
                scaling = self._scaling(catalog)
                if self._config.workloads:
                    # This needs the `kubernetes` extra.
                    from commutator.launch.scaler import Scaler

                    scaler = Scaler(self._config.workloads, self._store)
                    scaling = scaler.scaling
                    parts.append(scaler.run())
                parts += [self._serve_http(http, catalog, settings, scaling), self._announce_http(catalog, http)]
            elif self._session:
                parts.append(self._run_session(catalog, self._session))
            return await run_together(*parts)

    async def _serve_http(self, http: Frontends, catalog: Catalog, settings: CatalogSettings, scaling: Scaling) -> None:
        if isinstance(self._store, ThreadedStore) and not (self._workers or self._manager):
            # Requests come as soon as the probe is answered. They must not be told that a served model is missing.
            patience_s = _POD_CATCH_UP_S if self._config.discovery == KUBERNETES else _CATCH_UP_S
            with suppress(TimeoutError):
                await asyncio.wait_for(_catch_up(catalog, settings.scope), patience_s)
        await http.serve(catalog, settings, self._config.timeouts.drain_s, scaling)

    def _scaling(self, catalog: Catalog) -> Scaling:
        if manager := self._manager:
            manager.is_busy = lambda name: requests_on(catalog.cluster.pools_of(name)) > 0
            manager.has_worker = lambda name: bool(catalog.cluster.pools_of(name))
            return Scaling(manager.sizes, manager.resize, manager.used)
        if workers := self._workers:
            own = {workers.model_name: workers.sizes}
            return Scaling(lambda name: own.get(name, {}), lambda name, role, count: workers.resize(role, count))
        return Scaling()

    def _catalog_settings(self) -> CatalogSettings:
        config, workers, own = self._config, self._workers, self._workers or self._manager
        remote = config.output if isinstance(config.output, Endpoint) else config.namespace
        return CatalogSettings(
            config.discovery,
            own.endpoint.namespace if own else remote,
            config.router_mode,
            config.migration_limit,
            config.split,
            config.allowed_media,
            expected_model=workers.model_name if workers else config.model_name,
            starts_on_demand=bool(workers and "decode" in workers.sizes and not workers.sizes["decode"].least),
            command_key=COMMAND_KEY,
            workloads=config.workloads,
        )

    async def _announce_http(self, catalog: Catalog, http: Frontends) -> None:
        url = http.url
        if manager := self._manager:
            await manager.changes.until(lambda: manager.settled)
            running = {name for name, one in manager.published.models.items() if one.state == "running"}
            await catalog.wait_until(lambda: catalog.cluster.configured.models and running <= catalog.models.keys())
            await http.all_see(name := next(iter(manager.published.models)))
            log.info("Ready: the config file's %d models are served at %s/v1", len(manager.published.models), url)
            self._on_ready(f"{url}/v1", name)
            await asyncio.Event().wait()
        if self._workers:
            name = await _own_model(catalog, self._workers)
            await http.all_see(name)
            log.info("Ready: %s is served at %s/v1", name, url)
            listed = set(catalog.models)
        else:
            log.info("Ready: discovered models are served at %s/v1", url)
            listed = set()
            await catalog.wait_until(lambda: catalog.models)
            await http.all_see(name := next(iter(catalog.models)))
        self._on_ready(f"{url}/v1", name)
        while True:
            await catalog.wait_until(lambda: catalog.models.keys() != listed)  # noqa: B023
            for name in sorted(catalog.models.keys() ^ listed):
                log.info("%s is %s.", name, "unlisted: it has no worker" if name in listed else "listed")
            listed = set(catalog.models)

    async def _run_session(self, catalog: Catalog, session: Session) -> int:
        if self._workers:
            return await session(catalog, await _own_model(catalog, self._workers))
        name = self._config.model_name
        message = (
            f"Waiting for a worker of {name or 'any model'}. Start one with in=dyn://namespace.component.endpoint."
        )
        mention = asyncio.get_running_loop().call_later(_MENTION_WAIT_S, log.info, message)
        await catalog.wait_until(lambda: name in catalog.models if name else catalog.models)
        mention.cancel()
        if name is None:
            name, *others = sorted({pool.card.name for pool in catalog.cluster.pools if not pool.prefills})
            if others:
                raise SetupError(
                    f"Several models are served: {', '.join([name, *others])}. Choose one with --model-name."
                )
        return await session(catalog, name)


async def _catch_up(catalog: Catalog, scope: Endpoint | str | None) -> None:
    """Waits until the catalog has every model that discovery lists now."""
    async with aclosing(watch_instances(catalog.cluster.runtime.store, scope)) as listings:
        workers = filter(None, map(read_details, (await anext(listings)).values()))
    names = {worker.card.name for worker in workers if worker.role not in ("prefill", "encode")}
    await catalog.wait_until(lambda: names <= catalog.models.keys())


async def _own_model(catalog: Catalog, workers: LocalWorkers) -> str:
    await workers.ready.wait()
    name = workers.model_name
    await catalog.wait_until(lambda: name in catalog.models and catalog.cluster.count(name) >= workers.count)
    return name
