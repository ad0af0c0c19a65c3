"""Lays weights out in memory at their stored width, in the order that the products read them.

A panel holds two vectors' worth of a matrix's outputs, input by input. So a product reads memory straight through and
never adds across lanes, and a row's result does not depend on the rest of its batch.
"""

import mmap
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from commutator.engines.torch.kernels.cpu.code import F16, F32, I8, I16, I32, Value
from commutator.engines.torch.kernels.cpu.compiler import Task
from commutator.engines.torch.weights import Format, Quantization, Quantized, Rows, Stored

# Quantized weights come in blocks of this many inputs: the codes, then the scales, then any minimums.
BLOCK = 32
_HUGE_PAGE = 2 << 20
_ARENA_BYTES = 256 << 20


def huge_pages(size: int) -> Tensor:
    """Maps bytes that take memory only once touched. Large pages spare a stream of reads most of its page walks."""
    mapped = mmap.mmap(-1, size + _HUGE_PAGE, mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):
        mapped.madvise(mmap.MADV_HUGEPAGE)
    memory = torch.frombuffer(mapped, dtype=torch.uint8)
    return memory[-memory.data_ptr() % _HUGE_PAGE :][:size]


class Arena:
    """Lays matrices end to end, so that small ones share large pages."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def take(self, size: int) -> Tensor:
        if size > len(self._free):
            self._free = huge_pages(max(size, _ARENA_BYTES))
        taken, self._free = self._free[:size], self._free[size + -size % 64 :]
        return taken


@dataclass(frozen=True)
class Panels:
    format: Format
    outputs: int
    # The memory has the shape (experts, panels, bytes), and the bias (experts, outputs up to a whole panel).
    memory: Tensor
    bias: Tensor


def load_panels(stored: Stored, bias: Tensor | None, lanes: int, arena: Arena) -> Panels:
    experts, outputs, inputs = stored.shape
    width, count = 2 * lanes, -(-outputs // (2 * lanes))
    size = Stored((width, inputs), stored.format, stored.read).bytes
    memory = arena.take(experts * count * size).view(experts, count, size)
    for expert, own in enumerate(memory):
        for start, rows in stored.between(expert * outputs, (expert + 1) * outputs).pieces(width):
            packed = _packed(rows, lanes)
            own[start // width : start // width + len(packed)] = packed
    bias = torch.zeros(experts, outputs) if bias is None else bias
    return Panels(stored.format, outputs, memory, pad(bias, (0, count * width - outputs)).contiguous())


def _packed(rows: Rows, lanes: int) -> Tensor:
    def by_panel(values: Tensor) -> Tensor:
        """The result is indexed by panel, which of its two vectors, lane and column."""
        missing = -len(values) % (2 * lanes)
        return (pad(values, (0, 0, 0, missing)) if missing else values).reshape(-1, 2, lanes, values.shape[1])

    def as_bytes(values: Tensor, kept: int) -> Tensor:
        return values.contiguous().flatten(kept).view(torch.uint8)

    if isinstance(rows, Tensor):
        # Two bfloat16 share a 32-bit lane, and a shift or a mask widens each.
        return as_bytes(by_panel(rows).permute((0, 3, 2, 1) if rows.dtype == torch.bfloat16 else (0, 3, 1, 2)), 1)
    # Codes are indexed by panel, block, vector, pair of inputs, lane, and input in the pair.
    codes = by_panel(rows.codes).unflatten(3, (-1, BLOCK // 2, 2)).permute(0, 3, 1, 4, 2, 5)
    parts = [codes ^ 128] if rows.format.bits == 8 else _planes(rows, codes.contiguous().short())
    for factors in (rows.scales, rows.minimums):
        if factors is not None:
            parts.append(by_panel(factors).unflatten(3, (codes.shape[1], -1)).permute(0, 3, 4, 1, 2))
    return torch.cat([as_bytes(part, 2) for part in parts], 2).flatten(1)


def _planes(rows: Quantized, codes: Tensor) -> list[Tensor]:
    """Each 16-bit word holds a field for several pairs of inputs."""
    planes = []
    for lowest, width in rows.format.planes:
        fields = (codes >> lowest & (1 << width) - 1).unflatten(3, (-1, 16 // width)).unbind(4)
        planes.append(sum((field << width * number for number, field in enumerate(fields[1:], 1)), fields[0]))
    return planes


def step_bytes(form: Format, lanes: int) -> int:
    """Returns the bytes that a panel takes for one input, or for one block if it is quantized."""
    if isinstance(form, Quantization):
        return 2 * lanes * (BLOCK * form.bits // 8 + 2 * (1 + form.has_minimums) * BLOCK // form.group)
    return 2 * lanes * form.itemsize


def read_floats(task: Task, form: torch.dtype, address: Value) -> list[Value]:
    """Reads a panel's weights for one input, as two vectors of float32."""
    if form == torch.bfloat16:
        words = task.load(address, I32, task.lanes)
        return [(words << 16).view(F32), (words & -0x10000).view(F32)]
    element = F32 if form == torch.float32 else F16
    return [task.load(address + half * task.lanes * form.itemsize, element, task.lanes).to(F32) for half in (0, 1)]


def read_codes(task: Task, form: Quantization, block: Value, half: int, pair: int) -> Value:
    """Reads the signed 16-bit codes of one of a panel's vectors, for a pair of inputs. Each lane holds the pair."""
    count = 2 * task.lanes
    if form.bits == 8:
        return task.load(block + (half * BLOCK // 2 + pair) * count, I8, count).to(I16)
    fields = []
    for lowest, width in form.planes:
        word, place = divmod(pair * width, 16)
        words = task.load(block + (2 * lowest + half * width + word) * 2 * count, I16, count)
        fields.append((words >> place & (1 << width) - 1) << lowest)
    return (fields[0] if len(fields) == 1 else fields[0] | fields[1]) - form.zero


def read_factors(task: Task, form: Quantization, block: Value, half: int, group: int) -> Value:
    """Reads the scales of one of a block's groups. The minimums count as further groups."""
    start = 2 * task.lanes * BLOCK * form.bits // 8
    return task.load(block + start + (2 * group + half) * 2 * task.lanes, F16, task.lanes).to(F32)
