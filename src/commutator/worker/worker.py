"""Puts any engine on the network, with the card that frontends need to use it."""

import asyncio
from collections.abc import Callable
from typing import Any

import msgspec

from commutator.engines.spec import EngineSpec
from commutator.model.card import CARD_VERSION, ModelCard, WorkerDetails, digest_of
from commutator.protocol.engine import Engine, TextEngine
from commutator.protocol.messages import GENERATE, KV_EVENTS, TextRequest, TokenRequest
from commutator.runtime.address import Endpoint
from commutator.runtime.runtime import Runtime
from commutator.runtime.server import Method
from commutator.worker.kv_publisher import KvPublisher

DRAIN_S = 20.0


async def serve_engine(
    runtime: Runtime,
    endpoint: Endpoint,
    engine: Engine[Any, Any],
    spec: EngineSpec,
    on_ready: Callable[[], object],
) -> None:
    """Serve until cancelled, then let the requests in flight finish. Raises the engine's error if it dies."""
    limits = engine.limits
    publisher = KvPublisher(limits.ranks)
    card = await _publish_card(runtime, engine, spec)
    methods = {
        GENERATE: Method(engine.generate, TokenRequest if card.tokens else TextRequest),
        KV_EVENTS: Method(publisher.subscribe, subscription=True),
    }
    details = WorkerDetails(card, ranks=limits.ranks, max_requests=limits.max_requests)
    running = asyncio.create_task(engine.run(publisher))
    try:
        await runtime.serve(endpoint, methods, msgspec.to_builtins(details))
        on_ready()
        # Shielded, because the engine must outlive a cancellation for the drain to finish.
        await asyncio.shield(running)
    finally:
        try:
            await runtime.drain(1.0 if running.done() else DRAIN_S)
        finally:
            running.cancel()


async def _publish_card(runtime: Runtime, engine: Engine[Any, Any], spec: EngineSpec) -> ModelCard:
    if isinstance(engine, TextEngine):
        return ModelCard(CARD_VERSION, spec.model_name)
    for content in spec.folder.files.values():
        await runtime.store.put_blob(digest_of(content), content)
    tokens = spec.folder.token_spec(
        engine.limits.context_length or spec.folder.context_length(spec.context_length),
        engine.limits.block_size or spec.block_size,
    )
    return ModelCard(CARD_VERSION, spec.model_name, tokens)
