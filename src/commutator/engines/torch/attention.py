"""Attention over a paged KV cache, in plain PyTorch.

A step's tokens are packed into one row. Each layer writes their keys and values to the cache, then every sequence
attends to its own slots.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

IMPLEMENTATION = "commutator"
# Bounds the memory of the copy that a group of decoding sequences attends to.
_MAX_GATHERED_TOKENS = 1 << 15
# Padding this short costs less than another group would.
_FREE_PADDING_TOKENS = 64


@dataclass(frozen=True)
class CacheShape:
    layers: int
    kv_heads: int
    head_size: int

    def bytes_per_token(self, dtype: torch.dtype) -> int:
        return 2 * self.layers * self.kv_heads * self.head_size * dtype.itemsize


class KvCache:
    def __init__(self, shape: CacheShape, blocks: int, block_size: int, dtype: torch.dtype, device: torch.device):
        self.block_size = block_size
        self.device = device
        # Not zeroed, so that host memory is committed only as it is used. No slot is read before it is written.
        self.slots = torch.empty(
            (shape.layers, 2, blocks * block_size, shape.kv_heads, shape.head_size), dtype=dtype, device=device
        )


@dataclass(frozen=True)
class Span:
    """Positions `start` to `end` of the sequence that `blocks` hold."""

    start: int
    end: int
    blocks: list[int]


class _Group:
    """Sequences with the same number of new tokens, which attend in one call."""

    def __init__(self, members: list[tuple[int, Span]], cache: KvCache) -> None:
        size = cache.block_size
        spans = [span for _, span in members]
        length = max(span.end for span in spans)
        width = -(-length // size)
        steps = torch.arange(spans[0].end - spans[0].start)
        tables = torch.tensor([span.blocks[:width] + [0] * (width - len(span.blocks)) for span in spans])
        positions = torch.tensor([span.start for span in spans])[:, None] + steps
        # Padding repeats a sequence's last slot. An unwritten slot could hold NaN, which no mask hides.
        seen = torch.minimum(torch.arange(length), positions[:, -1:])
        slots = tables.gather(1, seen // size) * size + seen % size
        self.rows = (torch.tensor([row for row, _ in members])[:, None] + steps).flatten().to(cache.device)
        self.new_slots = slots.gather(1, positions).flatten().to(cache.device)
        self._slots = slots.flatten().to(cache.device)
        self._positions = positions.to(cache.device)
        self._length = length
        self._masks: dict[int | None, Tensor] = {}

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, scale: float | None, window: int | None) -> Tensor:
        """Takes and returns (tokens, heads, head size)."""
        sequences, count = self._positions.shape
        _, kv_heads, head_size = keys.shape
        keys, values = (
            cached.index_select(0, self._slots).view(sequences, -1, kv_heads, head_size).transpose(1, 2)
            for cached in (keys, values)
        )
        mask = self._mask(window, queries.dtype)
        if count == 1:
            # The heads that share a KV head act as its queries, so keys and values need no copy for each head.
            grouped = queries.view(sequences, kv_heads, -1, head_size)
            return scaled_dot_product_attention(grouped, keys, values, mask, scale=scale).reshape(queries.shape)
        keys, values = (cached.repeat_interleave(queries.shape[1] // kv_heads, dim=1) for cached in (keys, values))
        by_head = queries.view(sequences, count, -1, head_size).transpose(1, 2)
        attended = scaled_dot_product_attention(by_head, keys, values, mask, scale=scale)
        return attended.transpose(1, 2).reshape(queries.shape)

    def _mask(self, window: int | None, dtype: torch.dtype) -> Tensor:
        if window not in self._masks:
            key_positions = torch.arange(self._length, device=self._positions.device)
            query_positions = self._positions[:, None, :, None]
            hidden = key_positions > query_positions
            if window is not None:
                hidden |= key_positions <= query_positions - window
            self._masks[window] = torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)
        return self._masks[window]


class PagedBatch:
    """Where one step's tokens live in the cache. Built once, and used by every layer."""

    def __init__(self, spans: list[Span], cache: KvCache) -> None:
        self._cache = cache
        prefills, decodes = [], []
        row = 0
        for span in spans:
            if span.end - span.start == 1:
                decodes.append((row, span))
            else:
                prefills.append([(row, span)])
            row += span.end - span.start
        self._groups = [_Group(members, cache) for members in prefills + _by_similar_length(decodes)]
        self._new_slots = torch.empty(row, dtype=torch.long, device=cache.device)
        for group in self._groups:
            self._new_slots[group.rows] = group.new_slots

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None
    ) -> Tensor:
        keys, values = self._cache.slots[layer]
        keys.index_copy_(0, self._new_slots, key)
        values.index_copy_(0, self._new_slots, value)
        output = query.new_empty(query.shape)
        for group in self._groups:
            attended = group.attend(query.index_select(0, group.rows), keys, values, scale, window)
            output.index_copy_(0, group.rows, attended)
        return output


def _by_similar_length(decodes: list[tuple[int, Span]]) -> list[list[tuple[int, Span]]]:
    groups: list[list[tuple[int, Span]]] = []
    longest = 0
    for row, span in sorted(decodes, key=lambda member: -member[1].end):
        too_short = longest - span.end > max(_FREE_PADDING_TOKENS, longest // 3)
        if not groups or too_short or (len(groups[-1]) + 1) * longest > _MAX_GATHERED_TOKENS:
            groups.append([])
            longest = span.end
        groups[-1].append((row, span))
    return groups


def _paged_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    paged_batch: PagedBatch,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """transformers passes (1, heads, tokens, head size) and expects (1, tokens, heads, head size)."""
    query, key, value = (states[0].transpose(0, 1) for states in (query, key, value))
    return paged_batch.attend(module.layer_idx, query, key, value, scaling, sliding_window)[None], None


AttentionInterface.register(IMPLEMENTATION, _paged_attention)
