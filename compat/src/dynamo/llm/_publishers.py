"""Takes a custom engine's reports of its KV cache and its load."""

import asyncio
from collections.abc import Sequence
from typing import Any

from commutator.engines.common.kv_events import KvTranslator
from commutator.engines.spec import DEFAULT_BLOCK_SIZE
from dynamo.runtime import Endpoint


class KvEventPublisher:
    """An engine may call these methods from its own threads."""

    def __init__(
        self,
        endpoint: Endpoint,
        worker_id: int | None = None,
        kv_block_size: int = DEFAULT_BLOCK_SIZE,
        dp_rank: int = 0,
        enable_local_indexer: bool = False,
        zmq_endpoint: str | None = None,
        **tuning: object,
    ) -> None:
        if dp_rank:
            raise ValueError("`dp_rank` is not supported for a custom engine. Serve each rank as a worker of its own.")
        if not isinstance(endpoint, Endpoint):
            # 0.x passed the component.
            endpoint = endpoint.endpoint("generate")
        self._loop = endpoint._runtime.event_loop()
        sink = endpoint._native.kv._publisher
        self._translator = KvTranslator(sink, 0, kv_block_size)
        self._relay = None
        if zmq_endpoint:
            from commutator.engines.common.kv_feed import KvFeed

            self._relay = asyncio.run_coroutine_threadsafe(
                KvFeed().follow(sink, {0: zmq_endpoint}, kv_block_size), self._loop
            )

    def publish_stored(
        self,
        token_ids: Sequence[int],
        num_block_tokens: Sequence[int],
        block_hashes: Sequence[int],
        parent_hash: int | None = None,
        block_mm_infos: object = None,
        lora_name: str | None = None,
        is_eagle: bool | None = None,
        cache_salt: str | None = None,
    ) -> None:
        # A last block that is not full cannot be reused.
        full = sum(size == self._translator.block_size for size in num_block_tokens)
        self._send(
            type="BlockStored",
            token_ids=list(token_ids[: full * self._translator.block_size]),
            block_hashes=list(block_hashes[:full]),
            parent_block_hash=parent_hash,
            lora_name=lora_name,
            cache_salt=cache_salt,
        )

    def publish_removed(self, block_hashes: Sequence[int]) -> None:
        self._send(type="BlockRemoved", block_hashes=list(block_hashes))

    def publish_batch(self, events: Sequence[dict[str, Any]]) -> None:
        for event in events:
            fields = {name: value for name, value in event.items() if name != "type"}
            self.publish_stored(**fields) if event["type"] == "stored" else self.publish_removed(**fields)

    def shutdown(self) -> None:
        if self._relay:
            self._relay.cancel()

    def _send(self, **event: Any) -> None:
        self._loop.call_soon_threadsafe(self._translator.apply, [event])


class WorkerMetricsPublisher:
    """Our routers know a worker's load from what they have sent it, so these reports are not needed."""

    async def create_endpoint(self, *arguments: object, **options: object) -> None:
        pass

    def publish(self, *arguments: object, **options: object) -> None:
        pass
