"""Keeps weights on a torch device, row by row and at their stored width."""

from collections.abc import Iterator

import torch
from torch import Tensor

from commutator.engines.torch.weights import Quantization, Quantized, Stored

# This bounds the copy that quantized rows are widened into.
WIDENED_VALUES = 1 << 24


class Matrix:
    def __init__(self, stored: Stored, device: torch.device) -> None:
        self.format = form = stored.format
        self.experts, self.outputs, self.inputs = stored.shape

        def empty(columns: int, dtype: torch.dtype) -> Tensor:
            return torch.empty(stored.rows, columns, dtype=dtype, device=device)

        # These are plain values, or planes of codes with a row's first column in its first byte's lowest bits.
        self.planes: list[Tensor]
        # These are the scales, and the minimums if the format has them.
        self.factors: list[Tensor] = []
        if isinstance(form, Quantization):
            self.planes = [empty(self.inputs * width // 8, torch.uint8) for _, width in form.planes]
            self.factors = [empty(self.inputs // form.group, torch.float16) for _ in range(1 + form.has_minimums)]
        else:
            self.planes = [empty(self.inputs, form)]
        for start, rows in stored.pieces():
            sources = _packed(rows) if isinstance(rows, Quantized) else [rows]
            for target, source in zip(self.planes + self.factors, sources, strict=True):
                target[start : start + len(source)] = source

    def rows(self, which: slice | Tensor, dtype: torch.dtype) -> Tensor:
        form = self.format
        if not isinstance(form, Quantization):
            return self.planes[0][which].to(dtype)
        fields = [
            (plane[which][..., None] >> _shifts(width, plane.device) & (1 << width) - 1).flatten(1) << lowest
            for plane, (lowest, width) in zip(self.planes, form.planes, strict=True)
        ]
        codes = fields[0] if len(fields) == 1 else fields[0] | fields[1]
        return Quantized(form, codes, *(factor[which] for factor in self.factors)).widen().to(dtype)

    def runs(self, expert: int, dtype: torch.dtype) -> Iterator[Tensor]:
        """Gives an expert's rows as `dtype`. They come a few at a time, unless they are stored as that."""
        first, last = expert * self.outputs, (expert + 1) * self.outputs
        step = self.outputs if self.format == dtype else max(1, WIDENED_VALUES // self.inputs)
        for start in range(first, last, step):
            yield self.rows(slice(start, min(start + step, last)), dtype)


def _shifts(width: int, device: torch.device) -> Tensor:
    return torch.arange(0, 8, width, dtype=torch.uint8, device=device)


def _packed(rows: Quantized) -> list[Tensor]:
    tensors = []
    for lowest, width in rows.format.planes:
        fields = (rows.codes >> lowest & (1 << width) - 1).unflatten(1, (-1, 8 // width))
        tensors.append((fields << _shifts(width, fields.device)).sum(2, dtype=torch.uint8))
    return [*tensors, rows.scales] + ([] if rows.minimums is None else [rows.minimums])
