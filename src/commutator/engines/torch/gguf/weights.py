"""Reads a GGUF as the transformers checkpoint that it was converted from."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from commutator.engines.torch.gguf.blocks import FORMATS, Bytes, unpack
from commutator.engines.torch.gguf.names import header_refusal, renamed
from commutator.engines.torch.weights import Checkpoint, Rows, Stored, widen
from commutator.model.gguf.config import model_config
from commutator.model.gguf.file import TensorInfo, read_header
from commutator.protocol.errors import CannotRun

# For these, llama.cpp rotates neighbours in a head where transformers rotates its two halves.
_PERMUTED = ("llama", "granite", "smollm3")
_QUERIES_AND_KEYS = ("q_proj.weight", "q_proj.bias", "k_proj.weight", "k_proj.bias")
# Gemma multiplies by one plus a norm's weight, and the converter stores that sum.
_NORMS_PLUS_ONE = ("gemma2", "gemma3")


def open_gguf(path: Path) -> Checkpoint:
    """Every matrix is [out, in], also GPT-2's. For a model in several parts, `path` is the first."""
    header = read_header(path)
    header.check_whole()
    if reason := header_refusal(header):
        raise CannotRun(path.name, reason, gguf=True)
    config = model_config(header)
    checkpoint = {}
    for name, tensor in renamed(header, config):
        if header.architecture in _PERMUTED and name.endswith(_QUERIES_AND_KEYS):
            checkpoint[name] = _unpermuted(tensor, config["head_dim"])
        elif header.architecture in _NORMS_PLUS_ONE and name.endswith("norm.weight"):
            checkpoint[name] = _minus_one(_stored(tensor))
        else:
            checkpoint[name] = _stored(tensor)
    return checkpoint


def _stored(tensor: TensorInfo) -> Stored:
    def read(start: int, end: int) -> Rows:
        return unpack(tensor.type, _read_rows(matrix, start, end))

    stored = Stored(tensor.shape, FORMATS[tensor.type], read)
    matrix = replace(tensor, shape=(stored.rows, stored.columns))
    return stored


def _read_rows(matrix: TensorInfo, start: int, end: int) -> Bytes:
    """The file is not mapped, because pages of a mapping would count as resident beside the copy that is made."""
    return np.frombuffer(matrix.between(start, end).read(), np.uint8).reshape(end - start, -1)


def _unpermuted(tensor: TensorInfo, head_dim: int) -> Stored:
    """In the file, the outputs of a head's first half alternate with those of its second half."""

    def by_halves(start: int, end: int) -> Bytes:
        first, last = start - start % head_dim, end + -end % head_dim
        heads = _read_rows(tensor, first, last).reshape((last - first) // head_dim, head_dim // 2, 2, -1)
        return heads.swapaxes(1, 2).reshape(last - first, -1)[start - first : end - first]

    def read(start: int, end: int) -> Rows:
        is_bias = len(tensor.shape) == 1
        return unpack(tensor.type, by_halves(0, tensor.shape[0]).reshape(1, -1) if is_bias else by_halves(start, end))

    return Stored(tensor.shape, FORMATS[tensor.type], read)


def _minus_one(norm: Stored) -> Stored:
    return Stored(norm.shape, torch.float32, lambda start, end: widen(norm.read(start, end)) - 1)
