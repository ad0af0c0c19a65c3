"""The `out=` side of a command that starts its own engine."""

import asyncio
import logging
import os
from dataclasses import replace
from pathlib import Path

from commutator.engines.registry import load_engine, prepare_engine
from commutator.engines.spec import EngineSpec
from commutator.launch.child import WorkerConfig
from commutator.launch.config import LaunchConfig, LocalEngine
from commutator.launch.placement import place, usable_cores, visible_gpus
from commutator.launch.supervisor import Supervisor
from commutator.model.source import ModelSource
from commutator.runtime.address import Endpoint, private_namespace
from commutator.runtime.discovery import MEMORY
from commutator.runtime.runtime import Runtime
from commutator.worker.worker import serve_engine

log = logging.getLogger(__name__)


class LocalWorkers:
    """Making one does the blocking work: downloads, checks, and loading an engine that runs in this process."""

    def __init__(self, config: LaunchConfig, engine: LocalEngine) -> None:
        self.count = engine.workers or 1
        self.ready = asyncio.Event()
        self.endpoint = (
            config.input
            if isinstance(config.input, Endpoint)
            else Endpoint(config.namespace or private_namespace(), "backend", "generate")
        )
        # A frontend keeps its own process, so that it neither waits for an engine's GIL nor dies with it.
        in_process = config.discovery == MEMORY or (
            isinstance(config.input, Endpoint) and engine.workers is None and engine.gpus_per_worker is None
        )
        placements = (
            [] if in_process else place(self.count, engine.gpus_per_worker, visible_gpus(), usable_cores(), os.environ)
        )
        spec = _spec(engine, config.model_name)
        prepare_engine(spec)
        self.model_name = spec.model_name
        log.info("Loading %s with out=%s.", spec.model_name, spec.kind)
        self._own = (load_engine(spec), spec) if in_process else None
        self.own_port = engine.worker_port if in_process else 0
        self._children = [
            (
                WorkerConfig(
                    replace(spec, host_memory_share=where.host_memory_share, gpu_memory_share=where.gpu_memory_share),
                    self.endpoint,
                    config.discovery,
                    engine.worker_port and engine.worker_port + index,
                ),
                where.environment,
            )
            for index, where in enumerate(placements)
        ]

    async def run(self, runtime: Runtime) -> None:
        if self._own:
            await serve_engine(runtime, self.endpoint, *self._own, self.ready.set)
        else:
            await Supervisor(self._children, self.ready.set).run()


def _spec(engine: LocalEngine, model_name: str | None) -> EngineSpec:
    source = ModelSource.find(engine.model, engine.revision) if engine.model else None
    default_name = source.name if source else Path(engine.file).stem if engine.file else engine.kind
    return EngineSpec(
        kind=engine.kind,
        model_name=model_name or default_name,
        file=engine.file,
        source=source,
        context_length=engine.context_length,
        block_size=engine.block_size,
        dtype=engine.dtype,
        arguments=engine.arguments,
    )
