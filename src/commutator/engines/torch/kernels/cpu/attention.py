"""Computes attention by reading the paged cache in place.

In a block, each head has its keys column by column and then its values token by token, so both products run along
vectors. Keys are taken in segments that start at fixed positions, and the segments' results are merged in order. So a
token's result is the same to the last bit, whether it comes in a prompt, alone, or with its keys shared among threads.
"""

import math
from array import array
from dataclasses import dataclass
from typing import NamedTuple

import torch

from commutator.engines.torch.batch import Span
from commutator.engines.torch.kernels.cpu.code import F16, F32, I32, I64, Operand, Type, Value, Variable
from commutator.engines.torch.kernels.cpu.compiler import Real, Task
from commutator.engines.torch.kernels.cpu.functions import exp, tanh

_SEGMENT = 256
# The rows of a tile are its tokens times the query heads that share a KV head. Each key is read once for them all.
_TILE_ROWS = 48
# At most this many tokens' results for single segments wait to be merged.
_PARTIAL_TOKENS = 1024
# This is finite, so that a row which has seen no key yet gives weights of 0 and not NaN.
_LOWEST = -1e30
_LARGEST_HALF = 65504.0


@dataclass(frozen=True)
class Shape:
    heads: int
    kv_heads: int
    size: int
    block_size: int
    cache_dtype: torch.dtype

    @property
    def group(self) -> int:
        return self.heads // self.kv_heads

    @property
    def element(self) -> Type:
        return F32 if self.cache_dtype == torch.float32 else F16

    @property
    def half_bytes(self) -> int:
        """One head's keys take this many bytes in a block, and so do its values."""
        return self.block_size * self.size * self.cache_dtype.itemsize

    @property
    def state_bytes(self) -> int:
        """A row's state is its weighted sum of values, then its greatest score, then the sum of its weights."""
        return 4 * self.size + 64


class _Tile(NamedTuple):
    """A tile is a run of one sequence's new tokens, with the segments that they attend to."""

    row: Value
    tokens: Value
    position: Value
    # The sequence's blocks start at this place in the tables.
    table: Value
    first_segment: Value
    end_segment: Value
    # The tile's states start this many tokens into the partial ones. It is -1 if the tile is finished at once.
    partial: Value


class CpuBatch:
    """Holds a step's tiles. The kernels find them through `header`, whose address stays the same."""

    SLOTS, TABLES, TILES, TILE_COUNT, JOINS, JOIN_COUNT = range(6)

    def __init__(self, shape: Shape, threads: int) -> None:
        self.shape = shape
        self.header = torch.zeros(6, dtype=torch.int64)
        self.partials = torch.empty(_PARTIAL_TOKENS * shape.heads * shape.state_bytes, dtype=torch.uint8)
        self._fields = self.header.numpy()
        self._threads = threads

    def describe(self, spans: list[Span]) -> None:
        slots, tables, tiles, joins = self._arrays = [array("i") for _ in range(4)]
        most, row, partial = max(1, _TILE_ROWS // self.shape.group), 0, 0
        few = sum(-(-(span.end - span.start) // most) for span in spans) * self.shape.kv_heads < 4 * self._threads
        for span in spans:
            # The last tiles have the most keys, and should not be the ones that the other threads wait for.
            for position in reversed(range(span.start, span.end, most)):
                tokens = min(most, span.end - position)
                own, segments = (
                    [row + position - span.start, tokens, position, len(tables)],
                    (position + tokens - 1) // _SEGMENT + 1,
                )
                if few and segments > 1 and partial + segments * tokens <= _PARTIAL_TOKENS:
                    joins.extend([*own, 0, segments, partial])
                    for segment in range(segments):
                        tiles.extend([*own, segment, segment + 1, partial + segment * tokens])
                    partial += segments * tokens
                else:
                    tiles.extend([*own, 0, segments, -1])
            slots.fromlist(span.slots(self.shape.block_size))
            tables.fromlist(span.blocks[: -(-span.end // self.shape.block_size)])
            row += span.end - span.start
        slots_at, tables_at, tiles_at, joins_at = (one.buffer_info()[0] for one in self._arrays)
        fields = len(_Tile._fields)
        self._fields[:] = slots_at, tables_at, tiles_at, len(tiles) // fields, joins_at, len(joins) // fields


def _field(task: Task, header: Value, number: int) -> Value:
    return task.load(header + 8 * number, I64)


def _read_tile(task: Task, tiles: Value, number: Value) -> _Tile:
    count = len(_Tile._fields)
    return _Tile(*(task.load_int(tiles, number * count + field) for field in range(count)))


def rotate_and_store(
    task: Task,
    shape: Shape,
    pairs: int,
    *,
    projected: Value,
    stride: Value,
    angles: Value,
    header: Value,
    cache: Value,
    block_bytes: Value,
) -> None:
    """Turns queries and keys in place, and writes keys and values to the cache. `cache` is the layer's first block."""
    item = shape.cache_dtype.itemsize

    def narrowed(values: Value) -> Value:
        return values if shape.element == F32 else values.max(-_LARGEST_HALF).min(_LARGEST_HALF).to(F16)

    # A prompt's neighbouring tokens write to the same cache lines, so they go to one thread.
    with task.each_row(task.tokens, (task.tokens > 64).select(16, 2)) as row:
        own, turn = projected + row * stride, angles + row * 8 * pairs
        with task.loop(own, own + (shape.heads + shape.kv_heads) * 4 * shape.size, 4 * shape.size) as head:
            for column, lanes in task.in_runs(pairs, task.lanes):
                low, high, cosine, sine = (
                    task.load(start + (column + skip) * 4, F32, lanes) for start in (head, turn) for skip in (0, pairs)
                )
                task.store(head + column * 4, low * cosine - high * sine)
                task.store(head + (column + pairs) * 4, high * cosine + low * sine)
        slot = task.load_int(_field(task, header, CpuBatch.SLOTS), row)
        block, token = cache + slot // shape.block_size * block_bytes, slot % shape.block_size
        with task.loop(0, shape.kv_heads) as kv_head:
            keys, key = block + kv_head * 2 * shape.half_bytes, own + (shape.heads + kv_head) * 4 * shape.size
            for column, lanes in task.in_runs(shape.size, task.lanes):
                some = narrowed(task.load(key + column * 4, F32, lanes))
                for lane in range(lanes):
                    task.store(keys + ((column + lane) * shape.block_size + token) * item, some[lane])
                value = narrowed(task.load(key + (shape.kv_heads * shape.size + column) * 4, F32, lanes))
                task.store(keys + shape.half_bytes + (token * shape.size + column) * item, value)


class _Head:
    """Reads one KV head's part of a sequence's blocks."""

    def __init__(self, task: Task, shape: Shape, first: Value, block_bytes: Value, table: Value, end: Value) -> None:
        self._task, self._shape, self._item = task, shape, shape.cache_dtype.itemsize
        self._first, self._block_bytes, self._table, self._end = first, block_bytes, table, end

    def _block(self, position: Value) -> Value:
        """Past the sequence's end this gives the last block, whose scores are then masked."""
        number = position.min(self._end - 1) // self._shape.block_size
        return self._first + self._task.load_int(self._table, number) * self._block_bytes

    def keys(self, position: Value) -> Value:
        return self._block(position) + position % self._shape.block_size * self._item

    def values(self, position: Value) -> Value:
        shape = self._shape
        return self._block(position) + shape.half_bytes + position % shape.block_size * shape.size * self._item

    def score(self, queries: list[Value], start: Value, end: Value, scores: list[Value]) -> None:
        """`scores` are indexed by position. Whole strips of two vectors are written."""
        task, shape, strip = self._task, self._shape, 2 * self._task.lanes
        piece, column_bytes = math.gcd(shape.block_size, task.lanes), shape.block_size * self._item
        unrolled = math.gcd(shape.size, 4 if piece == task.lanes else 1)
        with task.loop(start, end, strip) as position:
            pieces = [self.keys(position + offset) for offset in range(0, strip, piece)]
            ahead = [self.keys(position + strip), self.values(position)]
            sums = [[Variable(task.zeros(task.lanes)) for _ in range(2)] for _ in queries]
            with task.loop(0, shape.size, unrolled) as first:
                for line in range(0, unrolled * strip * self._item, 64):
                    for address in ahead:
                        task.prefetch(address + first * strip * self._item + line)
                for column in (first + step for step in range(unrolled)):
                    keys = [task.load(address + column * column_bytes, shape.element, piece) for address in pieces]
                    while len(keys) > 2:
                        keys = [a.pick(range(2 * a.lanes), b) for a, b in zip(keys[::2], keys[1::2], strict=True)]
                    _accumulate(sums, [task.load(query + column * 4) for query in queries], keys)
            for own, two in zip(scores, sums, strict=True):
                for half, total in enumerate(two):
                    task.store(own + (position + half * task.lanes) * 4, total.value)

    def weigh_values(self, weights: list[Value], start: Value, end: Value, states: list[Value]) -> None:
        """Reads only slots that are written, since even a weight of 0 would not hide a NaN."""
        task, shape, row_bytes = self._task, self._shape, self._shape.size * self._item
        # With few rows, more columns at once keep the multipliers busy.
        vectors = max(2, min(8, 2 ** int(math.log2((task.target.registers - 4) // len(weights)))))
        for column, width in task.in_runs(shape.size, vectors * task.lanes):
            parts = [(first, min(task.lanes, width - first)) for first in range(0, width, task.lanes)]
            sums = [[Variable(task.zeros(lanes)) for _, lanes in parts] for _ in weights]
            with task.loop(start - start % shape.block_size, end, shape.block_size) as block_start:
                values, ahead = self.values(block_start), self.keys(block_start + _SEGMENT)
                first_token, end_token = (start - block_start).max(0), (end - block_start).min(shape.block_size)
                with task.loop(first_token, end_token) as token:
                    offset = token * row_bytes + column * self._item
                    for line in range(0, width * self._item, 64):
                        task.prefetch(ahead + offset + line)
                    row = [task.load(values + offset + at * self._item, shape.element, lanes) for at, lanes in parts]
                    _accumulate(sums, [task.load(own + (block_start + token) * 4) for own in weights], row)
            for state, totals in zip(states, sums, strict=True):
                for (first, _), total in zip(parts, totals, strict=True):
                    task.store(state + (column + first) * 4, total.value)


def _accumulate(sums: list[list[Variable]], factors: list[Value], vectors: list[Value]) -> None:
    widened = [one.to(F32) for one in vectors]
    for factor, totals in zip(factors, sums, strict=True):
        for one, total in zip(widened, totals, strict=True):
            total.value = one.times_plus(factor, total.value)


def attend(
    task: Task,
    shape: Shape,
    softcap: float | None,
    *,
    projected: Value,
    stride: Value,
    header: Value,
    cache: Value,
    block_bytes: Value,
    scale: Real,
    window: Value,
    sinks: Value,
    partials: Value,
    outputs: Value,
    output_stride: Value,
) -> None:
    """A task is a tile and a KV head."""
    most_rows, strip = max(_TILE_ROWS, shape.group), 2 * task.lanes
    score_bytes = 4 * _SEGMENT + 64
    # The scratch holds each row's scores, its state for the segment, and its state so far.
    fresh = task.scratch + most_rows * score_bytes
    with task.one_of(_field(task, header, CpuBatch.TILE_COUNT) * shape.kv_heads) as number:
        tile, kv_head = (
            _read_tile(task, _field(task, header, CpuBatch.TILES), number // shape.kv_heads),
            number % shape.kv_heads,
        )
        rows, end = tile.tokens * shape.group, tile.position + tile.tokens
        table = _field(task, header, CpuBatch.TABLES) + tile.table * 4
        head = _Head(task, shape, cache + kv_head * 2 * shape.half_bytes, block_bytes, table, end)
        own_partials = partials + (tile.partial * shape.heads + kv_head * rows) * shape.state_bytes
        states = (tile.partial < 0).select(fresh + most_rows * shape.state_bytes, own_partials)
        _clear(task, shape, states, rows)
        oldest = (tile.position + 1 - window).max(0)
        with task.loop(tile.first_segment.max(oldest // _SEGMENT), tile.end_segment) as segment:
            first = segment * _SEGMENT
            start, stop = first.max(oldest), end.min(first + _SEGMENT)

            def scores_of(row: Value) -> Value:
                return task.scratch + row * score_bytes - first * 4

            def stop_of(row: Value) -> Value:
                return stop.min(tile.position + row // shape.group + 1)

            for block in task.in_row_blocks(rows):
                queries = [_row_address(shape, tile, kv_head, row, projected, stride) for row in block]
                head.score(queries, start - start % strip, stop_of(block[-1]), [scores_of(row) for row in block])
            with task.loop(0, rows) as row:
                visible = tile.position + row // shape.group + 1 - window, stop_of(row)
                summary = _weigh(task, scores_of(row), start - start % strip, stop, visible, scale, softcap)
                for offset, value in enumerate(summary):
                    task.store(fresh + row * shape.state_bytes + 4 * (shape.size + offset), value)
            for block in task.in_row_blocks(rows):
                targets = [fresh + row * shape.state_bytes for row in block]
                head.weigh_values([scores_of(row) for row in block], start, stop_of(block[-1]), targets)
            _merge(task, shape, states, fresh, rows)
        with task.when(tile.partial < 0):
            _finish(task, shape, tile, kv_head, states, sinks, outputs, output_stride)


def join(
    task: Task, shape: Shape, *, header: Value, sinks: Value, partials: Value, outputs: Value, output_stride: Value
) -> None:
    """Finishes the tiles whose segments were shared among threads."""
    with task.one_of(_field(task, header, CpuBatch.JOIN_COUNT) * shape.kv_heads) as number:
        tile, kv_head = (
            _read_tile(task, _field(task, header, CpuBatch.JOINS), number // shape.kv_heads),
            number % shape.kv_heads,
        )
        rows = tile.tokens * shape.group
        _clear(task, shape, task.scratch, rows)
        with task.loop(0, tile.end_segment) as segment:
            first_state = (tile.partial + segment * tile.tokens) * shape.heads + kv_head * rows
            _merge(task, shape, task.scratch, partials + first_state * shape.state_bytes, rows)
        _finish(task, shape, tile, kv_head, task.scratch, sinks, outputs, output_stride)


def _row_address(shape: Shape, tile: _Tile, kv_head: Value, row: Value, start: Value, stride: Value) -> Value:
    head = kv_head * shape.group + row % shape.group
    return start + (tile.row + row // shape.group) * stride + head * 4 * shape.size


def _weigh(
    task: Task,
    scores: Value,
    start: Value,
    end: Value,
    visible: tuple[Value, Value],
    scale: Value,
    softcap: float | None,
) -> tuple[Value, Value]:
    """Turns a row's scores into weights. Gives the greatest score and the sum of the weights."""
    strip = 2 * task.lanes
    best, total = Variable(task.zeros(strip) + _LOWEST), Variable(task.zeros(strip))
    with task.loop(start, end, strip) as position:
        values = task.load(scores + position * 4, F32, strip) * scale
        if softcap:
            values = tanh(values / softcap) * softcap
        positions = task.counting(strip) + position.to(I32)
        values = ((positions >= visible[0].to(I32)) & (positions < visible[1].to(I32))).select(values, -math.inf)
        task.store(scores + position * 4, values)
        best.value = values.max(best.value)
    greatest = best.value.reduce(Value.max)
    with task.loop(start, end, strip) as position:
        weights = exp(task.load(scores + position * 4, F32, strip) - greatest)
        task.store(scores + position * 4, weights)
        total.value += weights
    return greatest, total.value.sum()


def _summary(task: Task, shape: Shape, state: Value) -> list[Value]:
    return [task.load(state + 4 * (shape.size + offset)) for offset in (0, 1)]


def _clear(task: Task, shape: Shape, states: Value, rows: Operand) -> None:
    with task.loop(states, states + rows * shape.state_bytes, shape.state_bytes) as state:
        task.store(state, task.zeros(shape.size + 2))
        task.store(state + 4 * shape.size, task.value(_LOWEST))


def _merge(task: Task, shape: Shape, states: Value, others: Value, rows: Value) -> None:
    with task.loop(0, rows * shape.state_bytes, shape.state_bytes) as offset:
        state, other = states + offset, others + offset
        (best, total), (other_best, other_total) = _summary(task, shape, state), _summary(task, shape, other)
        greatest = best.max(other_best)
        own_share, other_share = exp(best - greatest), exp(other_best - greatest)
        for column, lanes in task.in_runs(shape.size, 4 * task.lanes):
            kept = task.load(state + column * 4, F32, lanes) * own_share
            task.store(state + column * 4, task.load(other + column * 4, F32, lanes).times_plus(other_share, kept))
        task.store(state + 4 * shape.size, greatest)
        task.store(state + 4 * shape.size + 4, other_total.times_plus(other_share, total * own_share))


def _finish(
    task: Task, shape: Shape, tile: _Tile, kv_head: Value, states: Value, sinks: Value, outputs: Value, stride: Value
) -> None:
    with task.loop(0, tile.tokens * shape.group) as row:
        state = states + row * shape.state_bytes
        best, total = map(Variable, _summary(task, shape, state))
        with task.when(sinks.differs(0)):
            total.value += exp(task.load(sinks + (kv_head * shape.group + row % shape.group) * 4) - best.value)
        target, factor = _row_address(shape, tile, kv_head, row, outputs, stride), 1 / total.value
        for column, lanes in task.in_runs(shape.size, 4 * task.lanes):
            task.store(target + column * 4, task.load(state + column * 4, F32, lanes) * factor)
