"""Describes weights as a file holds them. They are read a few rows at a time, so a model is never in memory twice."""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

# This bounds the temporary copies that are made while weights are read.
_VALUES_AT_ONCE = 1 << 20


@dataclass(frozen=True)
class Quantization:
    """A value is `scale * (code - zero) - minimum`. Each `group` of columns in a row shares a scale and a minimum."""

    bits: int
    zero: int
    group: int = 32
    has_minimums: bool = False

    @property
    def planes(self) -> list[tuple[int, int]]:
        """Codes are packed in fields whose widths divide a byte. These are each field's lowest bit and its width."""
        return [(0, self.bits)] if self.bits in (4, 8) else [(0, 4), (4, self.bits - 4)]


INT8 = Quantization(8, 128)
# Twice the value of each 4-bit float is a whole number from -12 to 12.
MXFP4 = Quantization(5, 12)
_MXFP4_CODES = torch.tensor([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12]).add(MXFP4.zero).to(torch.uint8)


@dataclass(frozen=True)
class Quantized:
    """Holds some rows of a matrix. `codes` has a byte for each value, and the others a float16 for each group."""

    format: Quantization
    codes: Tensor
    scales: Tensor
    minimums: Tensor | None = None

    def widen(self) -> Tensor:
        groups: Tensor = self.codes.unflatten(1, (-1, self.format.group)).float()
        values = (groups - self.format.zero) * self.scales.float()[..., None]
        return (values if self.minimums is None else values - self.minimums.float()[..., None]).flatten(1)

    def __getitem__(self, rows: slice | Tensor) -> "Quantized":
        minimums = None if self.minimums is None else self.minimums[rows]
        return Quantized(self.format, self.codes[rows], self.scales[rows], minimums)


Format = torch.dtype | Quantization
Rows = Tensor | Quantized


def widen(rows: Rows) -> Tensor:
    return rows.widen() if isinstance(rows, Quantized) else rows.float()


def from_mxfp4(floats: Tensor, exponents: Tensor) -> Quantized:
    """`floats` has a byte for each 4-bit float, and `exponents` one for each 32 of them, biased by 127."""
    codes = _MXFP4_CODES.index_select(0, floats.flatten().int()).view(floats.shape)
    return Quantized(MXFP4, codes, torch.exp2(exponents.float() - 128).half())


def _to_int8(rows: Rows) -> Quantized:
    """Rounds as GGUF's Q8_0 does."""
    groups = widen(rows).unflatten(1, (-1, INT8.group))
    scales = groups.abs().amax(2) / 127
    codes = (groups / scales[..., None]).nan_to_num_(0.0).round_().add_(INT8.zero).to(torch.uint8)
    return Quantized(INT8, codes.flatten(1), scales.half())


@dataclass(frozen=True)
class Stored:
    """A stored tensor is taken as a matrix whose columns are its last dimension. A vector is one row."""

    shape: tuple[int, ...]
    format: Format
    # This reads the rows from its first argument up to its second.
    read: Callable[[int, int], Rows]

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def columns(self) -> int:
        return self.shape[-1]

    @property
    def bytes(self) -> int:
        """Returns what the tensor takes in memory, not in the file."""
        form, values = self.format, math.prod(self.shape)
        if isinstance(form, Quantization):
            return values * form.bits // 8 + 2 * (1 + form.has_minimums) * values // form.group
        return values * form.itemsize

    def whole(self) -> Tensor:
        return widen(self.read(0, self.rows)).view(self.shape)

    def pieces(self, multiple: int = 1) -> Iterator[tuple[int, Rows]]:
        """Gives runs of rows, each with the number of its first row, which is a multiple of `multiple`."""
        step = max(1, _VALUES_AT_ONCE // (self.columns * multiple)) * multiple
        for start in range(0, self.rows, step):
            yield start, self.read(start, min(start + step, self.rows))

    def between(self, first: int, last: int) -> "Stored":
        return Stored((last - first, self.columns), self.format, lambda a, b: self.read(first + a, first + b))

    def as_format(self, wanted: Format) -> "Stored":
        """`wanted` is a dtype or INT8."""
        if wanted == self.format:
            return self

        def read(start: int, end: int) -> Rows:
            rows = self.read(start, end)
            return _to_int8(rows) if isinstance(wanted, Quantization) else widen(rows).to(wanted)

        return replace(self, format=wanted, read=read)


def stacked(matrices: list[Stored]) -> Stored:
    """Puts tensors one below the other. They must have the same format and the same columns."""
    starts = [0, *accumulate(matrix.rows for matrix in matrices)]

    def read(start: int, end: int) -> Rows:
        runs, number = [], bisect_right(starts, start) - 1
        while starts[number] < end:
            matrix, first = matrices[number], starts[number]
            runs.append(matrix.read(max(start - first, 0), min(end - first, matrix.rows)))
            number += 1
        return runs[0] if len(runs) == 1 else _concatenated(runs)

    return Stored((starts[-1], matrices[0].columns), matrices[0].format, read)


def _concatenated(runs: list[Any]) -> Rows:
    if not isinstance(runs[0], Quantized):
        return torch.cat(runs)
    form = runs[0].format
    minimums = torch.cat([run.minimums for run in runs]) if form.has_minimums else None
    return Quantized(form, torch.cat([run.codes for run in runs]), torch.cat([run.scales for run in runs]), minimums)


# The keys are the names that the tensors have in a transformers checkpoint.
Checkpoint = dict[str, Stored]
