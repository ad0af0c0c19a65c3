"""Triton kernels for the steps between matrix products. Each reads and writes its tensors once."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_COLUMNS = 1024


@triton.jit
def _add_and_norm(
    hidden: tl.tensor,
    change: tl.tensor,
    weight: tl.tensor,
    output: tl.tensor,
    width: tl.tensor,
    scale: tl.tensor,
    epsilon: tl.tensor,
    ADDS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    columns = tl.arange(0, WIDTH)
    inside = columns < width
    places = tl.program_id(0).to(tl.int64) * width + columns
    row = tl.load(hidden + places, inside, 0.0)
    if ADDS:
        row = (row.to(tl.float32) + tl.load(change + places, inside, 0.0).to(tl.float32) * scale).to(row.dtype)
        tl.store(hidden + places, row, inside)
    exact = row.to(tl.float32)
    normed = exact * tl.rsqrt(tl.sum(exact * exact, 0) / width + epsilon)
    tl.store(output + places, (normed * tl.load(weight + columns, inside, 0.0).to(tl.float32)).to(row.dtype), inside)


def add_and_norm(hidden: Tensor, change: Tensor | None, scale: float, weight: Tensor, epsilon: float) -> Tensor:
    """Adds `change` times `scale` to `hidden` in place, and returns its RMS norm."""
    rows, width = hidden.shape
    output, padded = torch.empty_like(hidden), triton.next_power_of_2(width)
    added = hidden if change is None else change
    _add_and_norm[(rows,)](
        hidden,
        added,
        weight,
        output,
        width,
        scale,
        epsilon,
        change is not None,
        padded,
        num_warps=8 if padded > 2048 else 4,
    )
    return output


@triton.jit
def _gated(both: tl.tensor, output: tl.tensor, width: tl.tensor, COLUMNS: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = columns < width
    gate = tl.load(both + 2 * row * width + columns, inside, 0.0).to(tl.float32)
    value = tl.load(both + (2 * row + 1) * width + columns, inside, 0.0)
    tl.store(output + row * width + columns, (gate * tl.sigmoid(gate) * value.to(tl.float32)).to(value.dtype), inside)


def gated(both: Tensor) -> Tensor:
    """SiLU of each row's first half, times its second."""
    rows, width = both.shape[0], both.shape[1] // 2
    output = both.new_empty(rows, width)
    _gated[(rows, triton.cdiv(width, _COLUMNS))](both, output, width, _COLUMNS)
    return output


@triton.jit
def _rotate_and_store(
    projected: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    angles: tl.tensor,
    norms: tl.tensor,
    epsilon: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    NORMS: tl.constexpr,
    ROWS: tl.constexpr,
    HALF: tl.constexpr,
) -> None:
    # One program for a token. Its rows are the query heads, then the key heads, then the value heads.
    token = tl.program_id(0).to(tl.int64)
    head, column = tl.arange(0, ROWS)[:, None], tl.arange(0, HALF)[None, :]
    in_head = column < SIZE // 2
    inside = (head < HEADS + 2 * KV_HEADS) & in_head
    is_query, is_value = head < HEADS, head >= HEADS + KV_HEADS
    own = projected + (token * (HEADS + 2 * KV_HEADS) + head) * SIZE + column
    raw_low, raw_high = tl.load(own, inside, 0.0), tl.load(own + SIZE // 2, inside, 0.0)
    low, high = raw_low.to(tl.float32), raw_high.to(tl.float32)
    if NORMS:
        factor = tl.rsqrt(tl.sum(low * low + high * high, 1)[:, None] / SIZE + epsilon)
        weight = norms + tl.where(is_query, 0, SIZE) + column
        low *= factor * tl.load(weight, inside, 0.0).to(tl.float32)
        high *= factor * tl.load(weight + SIZE // 2, inside, 0.0).to(tl.float32)
    turn = angles + tl.load(positions + token).to(tl.int64) * SIZE + column
    cosine, sine = tl.load(turn, in_head, 0.0), tl.load(turn + SIZE // 2, in_head, 0.0)
    new_low, new_high = (low * cosine - high * sine).to(raw_low.dtype), (high * cosine + low * sine).to(raw_low.dtype)
    tl.store(own, new_low, inside & is_query)
    tl.store(own + SIZE // 2, new_high, inside & is_query)

    # The rows that pad a graph's batch have the slot -1.
    slot = tl.load(slots + token).to(tl.int64)
    stores_key = inside & (head >= HEADS) & (head < HEADS + KV_HEADS) & (slot >= 0)
    stores_value = inside & is_value & (slot >= 0)
    place = (slot * KV_HEADS + head - HEADS) * SIZE + column
    tl.store(keys + place, new_low, stores_key)
    tl.store(keys + place + SIZE // 2, new_high, stores_key)
    tl.store(values + place - KV_HEADS * SIZE, raw_low, stores_value)
    tl.store(values + place - KV_HEADS * SIZE + SIZE // 2, raw_high, stores_value)


def rotate_and_store(
    projected: Tensor,
    cache: Tensor,
    positions: Tensor,
    slots: Tensor,
    angles: Tensor,
    norms: Tensor | None,
    epsilon: float,
) -> Tensor:
    """Writes a step's keys and values to one layer's cache, and returns its queries as (tokens, heads, head size).

    A row of `angles` holds a position's cosines and then its sines. `norms` holds the weights for queries and for keys.
    """
    _, _, kv_heads, size = cache.shape
    by_head = projected.view(len(projected), -1, size)
    heads = by_head.shape[1] - 2 * kv_heads
    padded = triton.next_power_of_2(by_head.shape[1]), triton.next_power_of_2(size // 2)
    tensors = projected, cache[0], cache[1], positions, slots, angles, angles if norms is None else norms
    _rotate_and_store[(len(projected),)](
        *tensors, epsilon, heads, kv_heads, size, norms is not None, *padded, num_warps=8
    )
    return by_head[:, :heads]


@triton.jit
def _add_noise(scores: tl.tensor, seeds: tl.tensor, width: tl.tensor, COLUMNS: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    seed = tl.load(seeds + row)
    inside = (columns < width) & (seed >= 0)
    # The draws near 0, which floats resolve best, become the large noise that lets a rare token win.
    near = tl.minimum(tl.maximum(tl.rand(seed, columns), 1e-10), 0.9999999)
    waited = tl.where(near < 1e-3, near + 0.5 * near * near, -tl.log(1.0 - near))
    places = scores + row * width + columns
    tl.store(places, tl.load(places, inside, 0.0) - tl.log(waited), inside)


def add_noise(scores: Tensor, seeds: Tensor) -> None:
    """Gumbel noise, which depends only on a row's seed. A row with a negative one gets none."""
    rows, width = scores.shape
    _add_noise[(rows, triton.cdiv(width, _COLUMNS))](scores, seeds, width, _COLUMNS)
