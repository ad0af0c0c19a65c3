"""Where a step's tokens are, packed into one array so that one copy takes it to the device."""

from array import array
from dataclasses import dataclass

import torch
from torch import Tensor

from commutator.engines.torch.fused.attention import Tiles
from commutator.engines.torch.model import Piece

# Triton compiles a kernel anew for each alignment of its arguments, so every part starts on 16 bytes.
_ALIGNMENT = 4
_PARTS = 9


def _aligned(length: int) -> int:
    return -(-length // _ALIGNMENT) * _ALIGNMENT


@dataclass(frozen=True)
class Batch:
    """Views of a packed array. A graph's stay valid when the array is overwritten with another of the same shape."""

    token_ids: Tensor
    positions: Tensor
    slots: Tensor
    tile_sets: list[Tiles]
    blocks: Tensor

    @staticmethod
    def view(packed: Tensor, shape: tuple[int, int, int], tile_tokens: int) -> "Batch":
        """`shape` counts the tokens, the decode tiles and the prefill tiles."""
        parts, start = [], 0
        for length in (count for count in shape for _ in range(3)):
            parts.append(packed[start : start + length])
            start += _aligned(length)
        tile_sets = [Tiles(parts[3], parts[4], parts[5], 1), Tiles(parts[6], parts[7], parts[8], tile_tokens)]
        return Batch(parts[0], parts[1], parts[2], [tiles for tiles in tile_sets if len(tiles.rows)], packed[start:])


def pack(
    pieces: list[Piece], block_size: int, tile_tokens: int, padded: int = 0
) -> tuple[Tensor, tuple[int, int, int]]:
    """The array and its shape. A batch that only decodes can be `padded` to more rows, which touch nothing."""
    parts = [array("i") for _ in range(_PARTS)]
    token_ids, positions, slots = parts[:3]
    blocks = array("i")
    for piece in pieces:
        start, end, own = piece.span.start, piece.span.end, piece.span.blocks
        rows, counts, tables = parts[3:6] if end - start == 1 else parts[6:]
        for offset in range(0, end - start, tile_tokens):
            rows.append(len(positions) + offset)
            counts.append(min(tile_tokens, end - start - offset))
            tables.append(len(blocks))
        token_ids.fromlist(list(piece.token_ids))
        positions.extend(range(start, end))
        slots.fromlist(
            [own[position // block_size] * block_size + position % block_size for position in range(start, end)]
        )
        blocks.fromlist(own[: -(-end // block_size)])
    for row in range(len(positions), padded):
        for part, value in zip(parts, (0, 0, -1, row, 0, 0), strict=False):
            part.append(value)
    packed = array("i")
    for part in parts:
        packed += part
        packed.fromlist([0] * (_aligned(len(part)) - len(part)))
    # Never empty, so that the blocks have an address.
    packed += blocks or array("i", [0])
    return torch.frombuffer(packed, dtype=torch.int32), (len(positions), len(parts[3]), len(parts[6]))


def packed_length(rows: int, blocks_each: int) -> int:
    """The most that a batch which only decodes can take."""
    return _PARTS * _aligned(rows) + rows * blocks_each + 1
