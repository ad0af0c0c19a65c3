"""What the pipeline gives an input: the pieces of an answer, whichever engine made them."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any, TypeAlias

from msgspec import Struct

from commutator.protocol.openai import ChatRequest, CompletionRequest


class TokenChance(Struct):
    """In the shape of OpenAI's chat logprobs."""

    token: str
    logprob: float
    bytes: list[int] | None = None


class TokenLogprobs(TokenChance):
    top_logprobs: list[TokenChance] = []


class Delta(Struct, gc=False):
    """The next piece of one choice. Each choice's last delta, and no other, has a finish reason."""

    index: int
    text: str
    finish_reason: str | None = None
    logprobs: list[TokenLogprobs] | None = None
    # Other fields of a chat delta, such as `tool_calls`.
    extra: dict[str, Any] | None = None


# Each list holds all the deltas that are ready, so that what has piled up can go out in one write.
Deltas: TypeAlias = AsyncGenerator[list[Delta], None]


@dataclass(slots=True)
class Usage:
    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached_tokens: int = 0


@dataclass(slots=True)
class Generation:
    """Nothing is sent to a worker until `deltas` is read. Closing it cancels the work; `usage` is final at its end."""

    deltas: Deltas
    usage: Usage
    choices: int


class Pipeline(ABC):
    """Serves one model card."""

    can_chat = True

    @abstractmethod
    async def chat(self, request: ChatRequest, request_id: str) -> Generation: ...

    @abstractmethod
    async def complete(self, request: CompletionRequest, request_id: str) -> Generation: ...


async def merge(streams: list[Deltas]) -> Deltas:
    """Deltas of several choices, as they come. An error in one ends them all."""
    queue: asyncio.Queue[list[Delta] | Exception | None] = asyncio.Queue(len(streams))

    async def pump(stream: Deltas) -> None:
        try:
            async with aclosing(stream):
                async for ready in stream:
                    await queue.put(ready)
        except Exception as error:
            await queue.put(error)
        else:
            await queue.put(None)

    pumps = [asyncio.create_task(pump(stream)) for stream in streams]
    try:
        for _ in pumps:
            while (item := await queue.get()) is not None:
                if isinstance(item, Exception):
                    raise item
                yield item
    finally:
        for task in pumps:
            task.cancel()
        await asyncio.wait(pumps)
