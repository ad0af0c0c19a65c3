"""Moves a prompt's KV from a prefill worker to a decode worker, for the engines that run our scheduler."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Protocol

from commutator.protocol.messages import HOLD_S, Handoff, TokenIds
from commutator.transfer.claim import claim
from commutator.transfer.offer import Offers
from commutator.transfer.region import Deferred

# Each descriptor covers at most this much, which bounds the copies that both sides stage.
PART_BYTES = 32 << 20


class KvStore(Protocol):
    """Reads and writes a KV cache token by token. `blocks` and `tokens` are those of a whole sequence."""

    # Two caches with equal layouts can take each other's contents.
    layout: str
    token_bytes: int

    def gather(self, blocks: list[int], tokens: TokenIds, start: int, end: int) -> Any:
        """Copies out the KV of these positions. It may be called on any thread."""

    def empty(self, count: int) -> Any: ...

    async def scatter(self, blocks: list[int], tokens: TokenIds, start: int, contents: Any) -> None:
        """Once called, it must write before any later step runs, or not at all."""


@contextmanager
def lease(store: KvStore, offers: Offers, blocks: list[int], tokens: TokenIds) -> Iterator[Handoff]:
    """Offers the blocks to a decode worker. They must stay as they are until the lease ends, or for HOLD_S."""
    size, count = store.token_bytes, len(tokens)

    def gather(first: int, offset: int, length: int) -> Any:
        return store.gather(blocks, tokens, first + offset // size, first + (offset + length) // size)

    with ExitStack() as open_offers:
        part = max(1, PART_BYTES // size)
        sources = [Deferred(min(part, count - first) * size, partial(gather, first)) for first in range(0, count, part)]
        made = [open_offers.enter_context(offers.add(source, writable=False, expires_s=HOLD_S)) for source in sources]
        yield Handoff(count, {"tickets": [offer.ticket for offer in made]})


async def fetch(store: KvStore, handoff: Handoff, blocks: list[int], tokens: TokenIds, start: int, end: int) -> None:
    """Fills positions `start` to `end`, and reads nothing else."""
    first = 0
    for descriptor in handoff.details["tickets"]:
        last = first + descriptor["bytes"] // store.token_bytes
        if (count := min(last, end) - start) > 0:
            contents = store.empty(count)
            await claim(descriptor, contents, (start - first) * store.token_bytes, writes=False)
            await store.scatter(blocks, tokens, start, contents)
            start += count
        first = last
    if start < end:
        raise ValueError("the transfer descriptors do not cover the prompt")
