"""Puts any engine on the network, with the card that frontends need to use it."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass

import msgspec

from commutator.model.card import CARD_VERSION, ModelCard, WorkerDetails, digest_of
from commutator.protocol.engine import TextEngine
from commutator.protocol.errors import SetupError, engine_lost
from commutator.protocol.messages import (
    GENERATE,
    KV_EVENTS,
    LOADS,
    TOKENIZE,
    TextRequest,
    TokenizeRequest,
    TokenRequest,
)
from commutator.runtime.address import Endpoint
from commutator.runtime.pulse import STUCK_S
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
                    raise SetupError(f"{error} {await activity.engine.last_words()}".strip()) from error
                log.warning("%s\nThis worker takes no requests until the engine works again.", error)
            await _wait_for_return(activity, timeouts.stuck_s)
            log.info("The engine works again.")
    finally:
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
    limits = activity.engine.limits
    card = await _publish_card(runtime, activity)
    methods = {
        GENERATE: Method(activity.generate, TokenRequest if card.tokens else TextRequest),
        KV_EVENTS: Method(activity.kv.subscribe, subscription=True),
        LOADS: Method(activity.loads.subscribe, int, subscription=True),
    }
    if card.tokens and activity.spec.folder.tokenizer_is_code:
        methods[TOKENIZE] = Method(await tokenizing_with_code(activity.spec), TokenizeRequest)
    details = WorkerDetails(card, ranks=limits.ranks, max_requests=limits.max_requests)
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


async def _publish_card(runtime: Runtime, activity: Activity) -> ModelCard:
    engine, spec = activity.engine, activity.spec
    if isinstance(engine, TextEngine):
        return ModelCard(CARD_VERSION, spec.model_name, None, engine.tasks)
    for content in spec.folder.files.values():
        await runtime.store.put_blob(digest_of(content), content)
    context_length = engine.limits.context_length or spec.folder.context_length(spec.context_length)
    tokens = spec.folder.token_spec(context_length, activity.block_size, spec.tool_parser, spec.reasoning_parser)
    return ModelCard(CARD_VERSION, spec.model_name, tokens, engine.tasks)
