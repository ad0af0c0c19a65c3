"""What the inputs other than HTTP share: they hold plain text, and want an answer to it."""

import secrets
from typing import Any

from commutator.pipeline.catalog import Catalog
from commutator.pipeline.generation import Generation
from commutator.protocol.openai import ChatRequest, CompletionRequest


async def ask(
    catalog: Catalog, model: str, messages: list[dict[str, Any]], options: dict[str, Any] | None = None
) -> Generation:
    """A model with no chat template continues the last message."""
    _, pipeline = catalog.find(model, "chat")
    body = {**(options or {}), "model": model, "stream": True, "stream_options": {"include_usage": True}}
    request_id = secrets.token_hex(12)
    if pipeline.can_chat:
        return await pipeline.chat(ChatRequest.parse({**body, "messages": messages}), request_id)
    return await pipeline.complete(CompletionRequest.parse({**body, "prompt": messages[-1]["content"]}), request_id)
