"""Packs the places of a step's tokens into one array, so that one copy takes them to the device."""

from array import array
from dataclasses import dataclass

import torch
from torch import Tensor

from commutator.engines.torch.batch import Span
from commutator.engines.torch.cache import KvCache
from commutator.engines.torch.kernels.triton.attention import Tiles

# Triton compiles a kernel anew for each alignment of its arguments, so every part starts on 16 bytes.
_ALIGNMENT = 4
_PARTS = 8
# A batch counts its tokens, its decode tiles and its prefill tiles.
Counts = tuple[int, int, int]


def _aligned(length: int) -> int:
    return -(-length // _ALIGNMENT) * _ALIGNMENT


@dataclass(frozen=True)
class DeviceBatch:
    """Holds views of a packed array. They stay valid when it is overwritten with another of the same counts."""

    cache: KvCache
    positions: Tensor
    slots: Tensor
    tile_sets: list[Tiles]
    blocks: Tensor

    @staticmethod
    def view(packed: Tensor, counts: Counts, cache: KvCache, tile_tokens: int) -> "DeviceBatch":
        parts, start = [], 0
        for length in [counts[0]] * 2 + [counts[1]] * 3 + [counts[2]] * 3:
            parts.append(packed[start : start + length])
            start += _aligned(length)
        tile_sets = [Tiles(parts[2], parts[3], parts[4], 1), Tiles(parts[5], parts[6], parts[7], tile_tokens)]
        return DeviceBatch(cache, parts[0], parts[1], [tiles for tiles in tile_sets if len(tiles.rows)], packed[start:])


def pack(spans: list[Span], block_size: int, tile_tokens: int, padded: int = 0) -> tuple[Tensor, Counts]:
    """A batch that only decodes can be `padded` to more rows, which touch nothing."""
    parts = [array("i") for _ in range(_PARTS)]
    positions, slots = parts[:2]
    blocks = array("i")
    for span in spans:
        length = span.end - span.start
        rows, counts, tables = parts[2:5] if length == 1 else parts[5:]
        for offset in range(0, length, tile_tokens):
            rows.append(len(positions) + offset)
            counts.append(min(tile_tokens, length - offset))
            tables.append(len(blocks))
        positions.extend(range(span.start, span.end))
        slots.fromlist(span.slots(block_size))
        blocks.fromlist(span.blocks[: -(-span.end // block_size)])
    for row in range(len(positions), padded):
        for part, value in zip(parts, (0, -1, row, 0, 0), strict=False):
            part.append(value)
    packed = array("i")
    for part in parts:
        packed += part
        packed.fromlist([0] * (_aligned(len(part)) - len(part)))
    # The blocks are never empty, so that they have an address.
    packed += blocks or array("i", [0])
    return torch.frombuffer(packed, dtype=torch.int32), (len(positions), len(parts[2]), len(parts[5]))


def packed_length(rows: int, blocks_each: int) -> int:
    """Returns the most that a batch which only decodes can take."""
    return _PARTS * _aligned(rows) + rows * blocks_each + 1
