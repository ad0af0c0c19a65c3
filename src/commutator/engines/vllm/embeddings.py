"""Gives vLLM a prompt whose media were encoded elsewhere."""

import hashlib
from typing import Any

import torch

from commutator.engines.torch.media import read_embeddings
from commutator.protocol.messages import TokenRequest


async def embedded_prompt(
    request: TokenRequest, width: int, dtype: torch.dtype, block_size: int
) -> tuple[dict[str, Any], dict[int, bytes]]:
    """Returns the fields to add to the prompt, and the digest by which KV events will name each block with media."""
    rows = torch.zeros(request.prompt_length, width, dtype=dtype)
    is_token = [True] * request.prompt_length
    for position, run in await read_embeddings(request, width, dtype):
        rows[position : position + len(run)] = run
        is_token[position : position + len(run)] = [False] * len(run)
    digests = {
        block: hashlib.sha256(
            rows[block * block_size : (block + 1) * block_size].view(torch.uint8).numpy().data
        ).digest()
        for span in request.media
        for block in range(span.offset // block_size, (span.offset + span.length - 1) // block_size + 1)
    }
    return {"prompt_embeds": rows, "prompt_is_token_ids": is_token}, digests
