"""Puts any engine on the network, with the card that frontends need to use it."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass

import msgspec
from msgspec.structs import replace

from commutator.model.card import CARD_VERSION, MediaSpec, ModelCard, WorkerDetails, digest_of
from commutator.protocol.engine import TextEngine
from commutator.protocol.errors import SetupError, engine_lost
from commutator.protocol.messages import (
    ENCODE,
    GENERATE,
    KV_EVENTS,
    LOADS,
    TOKENIZE,
    EncodeRequest,
    TextRequest,
    TokenizeRequest,
    TokenRequest,
)
from commutator.protocol.status import STATUS
from commutator.runtime.address import Endpoint
from commutator.runtime.heartbeat import STUCK_S
from commutator.runtime.runtime import Runtime
from commutator.runtime.server import Method
from commutator.worker.activity import Activity
from commutator.worker.tokenizing import tokenizing_with_code

log = logging.getLogger(__name__)

_RETRY_ENGINE_S = 1.0


@dataclass(frozen=True)
class Timeouts:
    drain_s: float = 20.0
    stuck_s: float = STUCK_S


async def serve_engine(
    runtime: Runtime, endpoint: Endpoint, activity: Activity, timeouts: Timeouts, on_ready: Callable[[], object]
) -> None:
    """Serve until cancelled, then let the requests in flight finish. Raises the engine's error if it dies for good."""
    try:
        await activity.start()
        while True:
            try:
                await _serve_one_life(runtime, endpoint, activity, timeouts, on_ready)
            except SetupError as error:
                if not activity.engine.comes_back:
                    raise SetupError(f"{error} {await activity.engine.stderr_tail()}".strip()) from error
                log.warning("%s\nThis worker takes no requests until the engine works again.", error)
            await _wait_for_return(activity, timeouts.stuck_s)
            log.info("The engine works again.")
    finally:
        if activity.encoder:
            activity.encoder.close()
        await activity.engine.close()


async def _wait_for_return(activity: Activity, stuck_s: float) -> None:
    """An engine can pass its own health check and still fail every request."""
    while True:
        await asyncio.sleep(_RETRY_ENGINE_S)
        await activity.start()
        if await activity.probe(stuck_s) is None:
            return


async def _serve_one_life(
    runtime: Runtime, endpoint: Endpoint, activity: Activity, timeouts: Timeouts, on_ready: Callable[[], object]
) -> None:
    details = await _publish_card(runtime, activity)
    card, span = details.card, None if details.role == "aggregated" else details.role
    methods = {
        GENERATE: Method(activity.generate, TokenRequest if card.tokens else TextRequest, span=span),
        STATUS: Method(activity.status),
        KV_EVENTS: Method(activity.kv.subscribe, subscription=True),
        LOADS: Method(activity.loads.subscribe, int, subscription=True),
    }
    if card.tokens and activity.spec.folder.tokenizer_is_code:
        methods[TOKENIZE] = Method(await tokenizing_with_code(activity.spec), TokenizeRequest)
    if activity.encoder:
        methods[ENCODE] = Method(activity.encoder.encode, EncodeRequest)
    instance = await runtime.serve(endpoint, methods, msgspec.to_builtins(details))
    # Tasks of their own, because the engine must outlive a cancellation for the drain to finish.
    life = [
        asyncio.create_task(activity.engine.run(activity.kv)),
        asyncio.create_task(activity.watch(timeouts.stuck_s)),
    ]
    for task in life:
        # In the same frame as the dying engine's errors, or a frontend would send those requests straight back.
        task.add_done_callback(lambda _: runtime.withdraw(instance))
    try:
        activity.serving = True
        on_ready()
        done, _ = await asyncio.wait(life, return_when=asyncio.FIRST_COMPLETED)
        done.pop().result()
    finally:
        activity.serving = False
        try:
            if any(task.done() for task in life):
                await runtime.drain(instance, 0, engine_lost("The worker's engine died."))
            else:
                await runtime.drain(instance, timeouts.drain_s)
        finally:
            for task in life:
                task.cancel()


async def _publish_card(runtime: Runtime, activity: Activity) -> WorkerDetails:
    engine, spec, limits = activity.engine, activity.spec, activity.engine.limits
    card = ModelCard(CARD_VERSION, spec.model_name, None, engine.tasks)
    if isinstance(engine, TextEngine):
        return WorkerDetails(card, spec.role, limits.ranks, limits.max_requests)
    for content in spec.folder.files.values():
        await runtime.store.put_blob(digest_of(content), content)
    context_length = limits.context_length or spec.folder.context_length(spec.context_length)
    tokens = spec.folder.token_spec(context_length, activity.block_size, spec.tool_parser, spec.reasoning_parser)
    if spec.role == "prefill" and engine.kv_layout is None:
        raise SetupError("With these arguments the engine cannot hand over KV, so it cannot be a prefill worker.")
    family = spec.folder.family if engine.takes_embeddings else None
    # KV or embeddings from other weights would give wrong answers, and no error.
    weights = (
        f"{spec.model_name} {await asyncio.to_thread(spec.model.fingerprint)}" if family or engine.kv_layout else ""
    )
    if family:
        tokens = replace(tokens, media=MediaSpec(family.kind, spec.folder.media_placeholder, weights))
    return WorkerDetails(
        replace(card, tokens=tokens),
        spec.role,
        limits.ranks,
        limits.max_requests,
        kv_format=engine.kv_layout and f"{weights} {engine.kv_layout} in blocks of {activity.block_size}",
        needs_prefill=engine.needs_prefill,
        encoder=weights if activity.encoder else None,
    )
