"""Computes attention in Triton by reading the paged cache in place.

A tile is a run of one sequence's new tokens. A program takes a tile and one KV head, with all the query heads that
share it as its rows, so each key is read once. Decoding has tiles of one token, too few to fill a card at a small
batch. So there the keys are split among programs too, and a second kernel joins the parts.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from commutator.engines.torch.cache import KvCache
from commutator.engines.torch.layers import Attention

_PREFILL_ROWS = 128
# A matrix instruction takes no fewer rows than this.
_DECODE_ROWS = 16
_KEYS = 64
# This makes a few programs for each of an H100's 132 multiprocessors.
_PROGRAMS = 512
_MOST_SPLITS = 16
_NO_WINDOW = 1 << 30


class Tiles(NamedTuple):
    """Holds each tile's first row in the step, its number of tokens, and where its sequence's blocks start."""

    rows: Tensor
    counts: Tensor
    tables: Tensor
    tokens_each: int


def prefill_tile_tokens(group: int) -> int:
    """`group` query heads share a KV head."""
    return max(2, _PREFILL_ROWS // int(triton.next_power_of_2(group)))


@triton.jit
def _attend(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    output: tl.tensor,
    parts: tl.tensor,
    weights: tl.tensor,
    tile_rows: tl.tensor,
    tile_counts: tl.tensor,
    tile_tables: tl.tensor,
    blocks: tl.tensor,
    positions: tl.tensor,
    sinks: tl.tensor,
    scale: tl.tensor,
    window: tl.tensor,
    SOFTCAP: tl.constexpr,
    SINKS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    SPLITS: tl.constexpr,
    ROWS: tl.constexpr,
    GROUP_ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    tile, kv_head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    first_row, count, table = tl.load(tile_rows + tile), tl.load(tile_counts + tile), tl.load(tile_tables + tile)
    first_position = tl.load(positions + first_row)
    token, member = tl.arange(0, ROWS) // GROUP_ROWS, tl.arange(0, ROWS) % GROUP_ROWS
    head, position, column = kv_head * GROUP + member, first_position + token, tl.arange(0, COLUMNS)
    real = (token < count) & (member < GROUP)
    inside = real[:, None] & (column < SIZE)[None, :]
    row = (first_row + token).to(tl.int64)
    query = tl.load(queries + ((row * KV_HEADS * GROUP + head) * SIZE)[:, None] + column[None, :], inside, 0.0)

    # A tile that pads a graph's batch has position 0 and no tokens, and so no keys.
    start, end = tl.maximum(first_position - window + 1, 0), first_position + count
    share = tl.cdiv(tl.cdiv(end - start, SPLITS), KEYS) * KEYS
    start += split * share
    end = tl.minimum(end, start + share)

    # This is finite, so that a row which has seen no key yet gives weights of 0 and not NaN.
    best = tl.full((ROWS,), -1e30, tl.float32)
    total = tl.zeros((ROWS,), tl.float32)
    if SINKS:
        # A sink counts as a first key that has no value.
        counted = real & (split == 0)
        best, total = tl.where(counted, tl.load(sinks + head, counted, 0.0), best), tl.where(counted, 1.0, total)
    summed = tl.zeros((ROWS, COLUMNS), tl.float32)
    for offset in range(start, end, KEYS):
        seen = offset + tl.arange(0, KEYS)
        slot = tl.load(blocks + table + seen // BLOCK, seen < end, 0).to(tl.int64) * BLOCK + seen % BLOCK
        places = ((slot * KV_HEADS + kv_head) * SIZE)[:, None] + column[None, :]
        # An unwritten slot could hold NaN, so it is not read.
        written = (seen < end)[:, None] & (column < SIZE)[None, :]
        scores = tl.dot(query, tl.trans(tl.load(keys + places, written, 0.0)), input_precision="ieee") * scale
        if SOFTCAP > 0:
            scores = (2 * tl.sigmoid(scores * (2 / SOFTCAP)) - 1) * SOFTCAP
        behind = position[:, None] - seen[None, :]
        scores = tl.where((behind >= 0) & (behind < window) & (seen < end)[None, :], scores, float("-inf"))
        new_best = tl.maximum(best, tl.max(scores, 1))
        shares, fading = tl.exp(scores - new_best[:, None]), tl.exp(best - new_best)
        value = tl.load(values + places, written, 0.0)
        summed = tl.dot(shares.to(value.dtype), value, summed * fading[:, None], input_precision="ieee")
        total, best = total * fading + tl.sum(shares, 1), new_best

    total = tl.maximum(total, 1e-30)
    attended = summed / total[:, None]
    if SPLITS == 1:
        place = (row * KV_HEADS * GROUP + head) * SIZE
        tl.store(output + place[:, None] + column[None, :], attended.to(query.dtype), inside)
    else:
        part = (tile * KV_HEADS * GROUP + head) * SPLITS + split
        tl.store(parts + part[:, None] * SIZE + column[None, :], attended, inside)
        tl.store(weights + part, best + tl.log(total), real)


@triton.jit
def _join(
    parts: tl.tensor,
    weights: tl.tensor,
    output: tl.tensor,
    tile_rows: tl.tensor,
    tile_counts: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    SPLITS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    tile, head, column = tl.program_id(0), tl.program_id(1), tl.arange(0, COLUMNS)
    part = (tile * HEADS + head) * SPLITS + tl.arange(0, SPLITS)
    inside = (column < SIZE) & (tl.load(tile_counts + tile) > 0)
    logarithms = tl.load(weights + part, (part >= 0) & (tl.load(tile_counts + tile) > 0), 0.0)
    shares = tl.exp(logarithms - tl.max(logarithms, 0))
    attended = tl.load(parts + part[:, None] * SIZE + column[None, :], inside[None, :], 0.0)
    joined = tl.sum(attended * shares[:, None], 0) / tl.sum(shares, 0)
    place = (tl.load(tile_rows + tile).to(tl.int64) * HEADS + head) * SIZE
    tl.store(output + place + column, joined.to(output.dtype.element_ty), inside)


def attend(
    queries: Tensor, attention: Attention, cache: KvCache, tile_sets: list[Tiles], blocks: Tensor, positions: Tensor
) -> Tensor:
    """The cache holds this step's keys and values already. Returns (tokens, heads * head size)."""
    tokens, heads, size = queries.shape
    kv_heads, keys, values = attention.kv_heads, cache.keys[attention.layer], cache.values[attention.layer]
    group_rows, columns = triton.next_power_of_2(heads // kv_heads), max(16, triton.next_power_of_2(size))
    output = queries.new_empty(tokens, heads * size)
    for tiles in tile_sets:
        count, decodes = len(tiles.rows), tiles.tokens_each == 1
        # The number of splits depends on the batch's size alone, so a graph can hold it.
        splits = min(_MOST_SPLITS, triton.next_power_of_2(triton.cdiv(_PROGRAMS, count * kv_heads))) if decodes else 1
        parts = queries.new_empty((count, heads, splits, size) if splits > 1 else 1, dtype=torch.float32)
        weights = queries.new_empty((count, heads, splits), dtype=torch.float32)
        # Rows of keys and values are staged in shared memory, which wide or 32-bit ones would overflow.
        narrow = columns * queries.element_size() <= 256
        _attend[(count, kv_heads, splits)](
            *(queries, keys, values, output, parts, weights, tiles.rows, tiles.counts, tiles.tables, blocks),
            *(positions, weights if attention.sinks is None else attention.sinks, attention.scale),
            *(attention.window or _NO_WINDOW, attention.softcap or 0.0, attention.sinks is not None),
            *(kv_heads, heads // kv_heads, size, cache.block_size, splits),
            *(max(_DECODE_ROWS, tiles.tokens_each * group_rows), group_rows, columns, _KEYS if narrow else _KEYS // 4),
            num_warps=4 if decodes else 8,
            num_stages=3 if narrow else 1,
        )
        if splits > 1:
            _join[(count, heads)](parts, weights, output, tiles.rows, tiles.counts, heads, size, splits, columns)
    return output
