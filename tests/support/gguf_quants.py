"""Quantizes to GGUF's types. The `gguf` package reads K-quants and cannot write them, so those are rounded here."""

import gguf
import numpy as np

Type = gguf.GGMLQuantizationType


def quantize(values, kind):
    """Gives float32 and float16 as they are, and every other type as bytes."""
    if kind not in ("Q4_K", "Q5_K", "Q6_K"):
        return gguf.quants.quantize(values, Type[kind])
    blocks = values.reshape(-1, 256)
    fields = _q6_k(blocks) if kind == "Q6_K" else _with_minimums(blocks, bits=int(kind[1]))
    return np.hstack([field.view(np.uint8) for field in fields]).reshape(*values.shape[:-1], -1)


def _nearest(values, steps, least, most):
    return np.clip(np.rint(values / np.where(steps == 0, 1, steps)), least, most)


def _on_a_grid(values, most):
    """A float16 for each block, and the whole numbers that it multiplies."""
    step = (values.max(1, keepdims=True) / most).astype(np.float16)
    return step, _nearest(values, step.astype(np.float32), 0, most).astype(np.uint8)


def _pack(codes, bits, run):
    fields = (codes & (1 << bits) - 1).reshape(len(codes), -1, 8 // bits, run)
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    return np.bitwise_or.reduce(fields << shifts, axis=2).reshape(len(codes), -1)


def _with_minimums(blocks, bits):
    groups, most = blocks.reshape(-1, 8, 32), (1 << bits) - 1
    low_step, lows = _on_a_grid(np.maximum(-groups.min(2), 0), 63)
    raised = groups + (low_step.astype(np.float32) * lows)[..., None]
    step, scales = _on_a_grid(np.maximum(raised.max(2), 0) / most, 63)
    codes = _nearest(raised, (step.astype(np.float32) * scales)[..., None], 0, most).astype(np.uint8).reshape(-1, 256)
    first_four = [numbers[:, :4] | numbers[:, 4:] >> 4 << 6 for numbers in (scales, lows)]
    last_four = scales[:, 4:] & 15 | lows[:, 4:] << 4
    top = [_pack(codes >> 4, 1, 32)] if bits == 5 else []
    return step, low_step, *first_four, last_four, *top, _pack(codes, 4, 32)


def _q6_k(blocks):
    groups = blocks.reshape(-1, 16, 16)
    step, scales = _on_a_grid(np.abs(groups).max(2) / 31, 127)
    codes = _nearest(groups, (step.astype(np.float32) * scales)[..., None], -32, 31) + 32
    codes = codes.astype(np.uint8).reshape(-1, 256)
    return _pack(codes, 4, 64), _pack(codes >> 4, 2, 32), scales, step
