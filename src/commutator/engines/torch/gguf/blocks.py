"""Unpacks the blocks of GGUF's tensor types, without widening the values."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from commutator.engines.torch.weights import INT8, MXFP4, Format, Quantization, Quantized, Rows, from_mxfp4
from commutator.model.gguf.file import BLOCKS

Bytes = NDArray[np.uint8]
Halves = NDArray[np.float16]
# The fields are codes, scales and minimums. Each has a row for each block.
_Fields = tuple[Bytes, Halves, Halves | None]

FORMATS: dict[str, Format] = {
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "Q8_0": INT8,
    "Q4_0": Quantization(4, 8),
    "Q4_1": Quantization(4, 0, has_minimums=True),
    "Q5_0": Quantization(5, 16),
    "Q5_1": Quantization(5, 0, has_minimums=True),
    "Q4_K": Quantization(4, 0, has_minimums=True),
    "Q5_K": Quantization(5, 0, has_minimums=True),
    "Q6_K": Quantization(6, 32, group=16),
    "MXFP4": MXFP4,
}


def unpack(kind: str, rows: Bytes) -> Rows:
    """`rows` is contiguous, and has the bytes of one row of the tensor in each of its own."""
    form = FORMATS[kind]
    if not isinstance(form, Quantization):
        return torch.from_numpy(rows).view(form)

    def by_row(field: Bytes | Halves) -> Tensor:
        return torch.from_numpy(np.ascontiguousarray(field).reshape(len(rows), -1))

    blocks = rows.reshape(-1, BLOCKS[kind].bytes)
    if kind == "MXFP4":
        return from_mxfp4(by_row(_spread(blocks[:, 1:], bits=4, run=16)), by_row(blocks[:, :1]))
    codes, scales, minimums = _UNPACKERS[kind](blocks)
    return Quantized(form, by_row(codes), by_row(scales), None if minimums is None else by_row(minimums))


def _spread(packed: Bytes, bits: int, run: int) -> Bytes:
    """Gives each field a byte. The lowest fields of `run` bytes come first, then the next fields of the same bytes."""
    # Shifting eight bytes at a time is several times faster, and the mask drops what crosses between them.
    words = _contiguous(packed).view(np.uint64).ravel()
    mask = np.uint64(((1 << bits) - 1) * 0x0101010101010101)
    runs = [(words >> np.uint64(shift) & mask).view(f"V{run}") for shift in range(0, 8, bits)]
    return np.stack(runs, axis=1).view(np.uint8).reshape(len(packed), -1)


def _contiguous(columns: Bytes) -> Bytes:
    """NumPy is slow over short rows, so each is copied as one opaque value."""
    return columns.view(f"V{columns.shape[1]}").copy().view(np.uint8)


def _half(blocks: Bytes, offset: int) -> Halves:
    return blocks[:, offset : offset + 2].view(np.float16).copy()


def _times(factor: Halves, whole: NDArray[np.uint8] | NDArray[np.int8]) -> Halves:
    """Rounding the product to float16 changes it by at most a part in 2,048, which is far below one step of a code."""
    return (torch.from_numpy(factor).float() * torch.from_numpy(whole)).half().numpy()


def _five_bits(packed: Bytes) -> Bytes:
    """Four bytes hold the top bits of 32 codes, and 16 bytes hold the rest."""
    top = np.unpackbits(_contiguous(packed[:, :4]).ravel(), bitorder="little").reshape(-1, 32)
    return _with_top(_spread(packed[:, 4:], bits=4, run=16), top)


def _with_top(codes: Bytes, top: Bytes) -> Bytes:
    codes |= top * np.uint8(16)
    return codes


def _k_scales(blocks: Bytes) -> tuple[Halves, Halves]:
    """Twelve bytes hold eight scales and eight minimums of six bits, which two float16 values multiply."""
    scales, minimums, shared = blocks[:, 4:8], blocks[:, 8:12], blocks[:, 12:16]
    # The last four of each keep their top two bits above the first four.
    scales = np.hstack([scales & 63, shared & 15 | scales >> 6 << 4])
    minimums = np.hstack([minimums & 63, shared >> 4 | minimums >> 6 << 4])
    return _times(_half(blocks, 0), scales), _times(_half(blocks, 2), minimums)


def _q5_k(blocks: Bytes) -> _Fields:
    codes = _with_top(_spread(blocks[:, 48:], bits=4, run=32), _spread(blocks[:, 16:48], bits=1, run=32))
    return codes, *_k_scales(blocks)


def _q6_k(blocks: Bytes) -> _Fields:
    codes = _with_top(_spread(blocks[:, :128], bits=4, run=64), _spread(blocks[:, 128:192], bits=2, run=32))
    return codes, _times(_half(blocks, 208), blocks[:, 192:208].view(np.int8)), None


# Q4_1 and Q5_1 add their second number, and the K-quants subtract theirs.
_UNPACKERS: dict[str, Callable[[Bytes], _Fields]] = {
    "Q8_0": lambda blocks: (_contiguous(blocks[:, 2:]) ^ np.uint8(INT8.zero), _half(blocks, 0), None),
    "Q4_0": lambda blocks: (_spread(blocks[:, 2:], bits=4, run=16), _half(blocks, 0), None),
    "Q4_1": lambda blocks: (_spread(blocks[:, 4:], bits=4, run=16), _half(blocks, 0), -_half(blocks, 2)),
    "Q5_0": lambda blocks: (_five_bits(blocks[:, 2:]), _half(blocks, 0), None),
    "Q5_1": lambda blocks: (_five_bits(blocks[:, 4:]), _half(blocks, 0), -_half(blocks, 2)),
    "Q4_K": lambda blocks: (_spread(blocks[:, 16:], bits=4, run=32), *_k_scales(blocks)),
    "Q5_K": _q5_k,
    "Q6_K": _q6_k,
}
