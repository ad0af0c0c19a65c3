"""The one shape that joins everything: a request goes in, outputs come out, closing the stream cancels it."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

from commutator.protocol.messages import Task, TextRequest, TokenOutput, TokenRequest

RequestT = TypeVar("RequestT")
OutputT = TypeVar("OutputT")


class KvSink(Protocol):
    """Where an engine reports its KV cache, in the hashes of `commutator.protocol.hashing`.

    Until its first report, an engine is taken to hold what it was sent most recently.
    """

    def update(self, stored: list[int], removed: list[int], rank: int = 0) -> None:
        """Call it after every step, changes or none: it also shows that the engine is not stuck."""

    def clear(self, rank: int = 0) -> None: ...


@dataclass(frozen=True)
class EngineLimits:
    """What the engine really runs with, once loaded. None leaves a value to the flags and the model's files."""

    context_length: int | None = None
    block_size: int | None = None
    # How many requests each rank works on at once.
    max_requests: int | None = None
    ranks: int = 1
    # The size of each rank's KV cache.
    cache_tokens: int | None = None


class Engine(ABC, Generic[RequestT, OutputT]):
    limits = EngineLimits()
    tasks: tuple[Task, ...] = ("chat", "completions")
    # True for a server that someone else runs: when it dies, `start` is called again to wait for it.
    comes_back = False
    takes_embeddings = False
    # Set if it can give or take a handoff. It does so only with engines whose layout is the same.
    kv_layout: str | None = None
    # It cannot answer without a handoff.
    needs_prefill = False

    def used_blocks(self) -> tuple[int, int] | None:
        """The KV blocks that requests hold now, and all there are, if the engine can tell."""
        return None

    async def start(self) -> None:
        """Returns when the engine can take requests, and `limits` holds."""

    async def stderr_tail(self) -> str:
        """What a dead engine's own log says. It may take a moment, so it is asked after the requests have moved."""
        return ""

    async def close(self) -> None:
        """Called once, at the very end."""

    @abstractmethod
    def generate(self, request: RequestT) -> AsyncGenerator[OutputT, None]:
        """Raises RequestError to fail this request alone."""

    async def run(self, kv: KvSink) -> None:
        """The engine's own work, until cancelled. An exception means that the engine is dead."""
        await asyncio.Event().wait()


class TokenEngine(Engine[TokenRequest, TokenOutput]):
    """Sees token ids only. A stream that ends with no finish reason has stopped."""


class TextEngine(Engine[TextRequest, dict[str, Any]]):
    """Does its own templating and tokenizing."""
