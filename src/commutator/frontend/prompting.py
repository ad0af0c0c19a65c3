"""What the inputs other than HTTP share: they hold plain text, and want an answer to it."""

import codecs
import secrets
from typing import Any

from commutator.pipeline.catalog import Catalog
from commutator.pipeline.generation import Generation
from commutator.protocol.openai import ChatRequest, CompletionRequest

_BYTE_ORDER_MARKS = (
    # UTF-32's little-endian mark starts with UTF-16's.
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
)


def encoding_of(start: bytes) -> str:
    """Windows tools often save text as UTF-16, or put a byte-order mark before UTF-8."""
    return next((name for marks, name in _BYTE_ORDER_MARKS if start.startswith(marks)), "utf-8-sig")


async def ask(
    catalog: Catalog, model: str, messages: list[dict[str, Any]], options: dict[str, Any] | None = None
) -> Generation:
    """A model with no chat template continues the last message."""
    _, pipeline = catalog.find(model)
    body = {**(options or {}), "model": model, "stream": True, "stream_options": {"include_usage": True}}
    request_id = secrets.token_hex(12)
    if pipeline.can_chat:
        return await pipeline.chat(ChatRequest.parse({**body, "messages": messages}), request_id)
    return await pipeline.complete(CompletionRequest.parse({**body, "prompt": messages[-1]["content"]}), request_id)
