"""Computes the products that cuBLAS cannot: with quantized weights, and with experts that only the device knows."""

import triton
import triton.language as tl
from torch import Tensor

from commutator.engines.torch.kernels.matrix import Matrix
from commutator.engines.torch.kernels.reference import ExpertChoice
from commutator.engines.torch.weights import Quantization

_OUTPUTS = 64
_DEPTH = 64


@triton.jit
def _field(
    plane: tl.tensor, row: tl.tensor, column: tl.tensor, inside: tl.tensor, DEPTH: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    packed = tl.load(plane + row * (DEPTH * WIDTH // 8) + column // (8 // WIDTH), inside, 0).to(tl.int32)
    return packed >> column % (8 // WIDTH) * WIDTH & (1 << WIDTH) - 1


@triton.jit(do_not_specialize=["row_count"])
def _multiply(
    inputs: tl.tensor,
    outputs: tl.tensor,
    low_plane: tl.tensor,
    high_plane: tl.tensor,
    scales: tl.tensor,
    minimums: tl.tensor,
    bias: tl.tensor,
    order: tl.tensor,
    starts: tl.tensor,
    row_count: tl.tensor,
    OUTPUT_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    BITS: tl.constexpr,
    ZERO: tl.constexpr,
    GROUP: tl.constexpr,
    MINIMUMS: tl.constexpr,
    BIAS: tl.constexpr,
    CHOICES_PER_INPUT: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    # A program takes some outputs, for one expert's choices or, without experts, for one tile of rows.
    output = tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS)[None, :]
    expert, start = tl.program_id(1) * 0, tl.program_id(1) * ROWS
    end = tl.minimum(start + ROWS, row_count)
    if CHOICES_PER_INPUT:
        expert = tl.program_id(1)
        start, end = tl.load(starts + expert).to(tl.int32), tl.load(starts + expert + 1).to(tl.int32)
    weight_row = expert.to(tl.int64) * WIDTH + output
    for first in range(start, end, ROWS):
        place = first + tl.arange(0, ROWS)[:, None]
        target = place.to(tl.int64)
        source = target
        if CHOICES_PER_INPUT:
            target = tl.load(order + place, place < end, 0)
            source = target // CHOICES_PER_INPUT
        total = tl.zeros((ROWS, OUTPUTS), tl.float32)
        for offset in range(0, DEPTH, STEP):
            across, down = offset + tl.arange(0, STEP)[None, :], offset + tl.arange(0, STEP)[:, None]
            values = tl.load(inputs + source * DEPTH + across, (place < end) & (across < DEPTH), 0.0)
            inside = (down < DEPTH) & (output < WIDTH)
            if BITS:
                codes = _field(low_plane, weight_row, down, inside, DEPTH, 8 if BITS == 8 else 4)
                if BITS % 4:
                    codes |= _field(high_plane, weight_row, down, inside, DEPTH, BITS - 4) << 4
                group = weight_row * (DEPTH // GROUP) + down // GROUP
                weights = (codes - ZERO).to(tl.float32) * tl.load(scales + group, inside, 0.0).to(tl.float32)
                if MINIMUMS:
                    weights -= tl.load(minimums + group, inside, 0.0).to(tl.float32)
            else:
                weights = tl.load(low_plane + weight_row * DEPTH + down, inside, 0.0)
            total = tl.dot(values, weights.to(values.dtype), total, input_precision="ieee")
        if BIAS:
            total += tl.load(bias + expert * OUTPUT_STRIDE + output, output < WIDTH, 0.0)
        written = (place < end) & (output < WIDTH)
        tl.store(outputs + target * OUTPUT_STRIDE + output, total.to(outputs.dtype.element_ty), written)


def multiply(
    inputs: Tensor, matrix: Matrix, bias: Tensor | None, routing: ExpertChoice | None, outputs: Tensor
) -> None:
    """`outputs` and `bias` may be the same columns of wider tensors."""
    form, planes, factors = matrix.format, matrix.planes, matrix.factors or matrix.planes
    codes = (
        (form.bits, form.zero, form.group, form.has_minimums) if isinstance(form, Quantization) else (0, 0, 1, False)
    )
    rows = 16 if len(outputs) <= 16 * matrix.experts else 64
    _multiply[(triton.cdiv(matrix.outputs, _OUTPUTS), matrix.experts if routing else triton.cdiv(len(outputs), rows))](
        *(inputs, outputs, planes[0], planes[-1], factors[0], factors[-1], inputs if bias is None else bias),
        *((routing.order, routing.starts) if routing else (inputs, inputs)),
        *(len(outputs), outputs.stride(0), matrix.outputs, matrix.inputs, *codes, bias is not None),
        *(len(outputs) // len(inputs) if routing else 0, rows, _OUTPUTS, _DEPTH),
    )
