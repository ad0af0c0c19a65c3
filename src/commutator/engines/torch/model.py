"""One forward pass over a packed batch."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from commutator.engines.torch.attention import KvCache, PagedBatch, Span


@dataclass(frozen=True)
class Piece:
    """One sequence's part in a step."""

    span: Span
    token_ids: Sequence[int]
    wants_logits: bool
    # (position in the sequence, rows): these replace the embeddings of the ids there. They may reach past the span.
    embeddings: Sequence[tuple[int, Tensor]] = ()


def place_embeddings(inputs: Tensor, pieces: list[Piece]) -> None:
    row = 0
    for piece in pieces:
        span = piece.span
        for offset, embeddings in piece.embeddings:
            first, last = max(offset, span.start), min(offset + len(embeddings), span.end)
            if first < last:
                shift = row - span.start
                inputs[first + shift : last + shift] = embeddings[first - offset : last - offset]
        row += span.end - span.start


class PagedModel:
    def __init__(self, model: Any, cache: KvCache) -> None:
        self._model = model
        self.cache = cache
        self.width: int = model.get_input_embeddings().embedding_dim

    @torch.inference_mode()
    def forward(self, pieces: list[Piece]) -> Tensor:
        """The logits after the last token of each piece that wants them."""
        device = self.cache.device
        token_ids = torch.tensor([token for piece in pieces for token in piece.token_ids], device=device)
        positions = torch.cat([torch.arange(piece.span.start, piece.span.end) for piece in pieces])
        inputs = self._model.get_input_embeddings()(token_ids)
        place_embeddings(inputs, pieces)
        ends = accumulate(len(piece.token_ids) for piece in pieces)
        last_rows = [end - 1 for end, piece in zip(ends, pieces, strict=True) if piece.wants_logits]
        output = self._model(
            inputs_embeds=inputs[None],
            position_ids=positions[None].to(device),
            use_cache=False,
            logits_to_keep=torch.tensor(last_rows, dtype=torch.long, device=device),
            paged_batch=PagedBatch([piece.span for piece in pieces], self.cache),
        )
        logits: Tensor = output.logits[0]
        return logits
