"""Reads the header of a GGUF file: its metadata, and where each tensor lies."""

import math
import os
import re
import struct
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from commutator.protocol.errors import SetupError


class QuantBlock(NamedTuple):
    """A tensor is a run of blocks, each of which holds `values` neighbours in a row."""

    values: int
    bytes: int


# Only these tensor types can be read here.
BLOCKS = {
    "F32": QuantBlock(1, 4),
    "F16": QuantBlock(1, 2),
    "BF16": QuantBlock(1, 2),
    "Q8_0": QuantBlock(32, 34),
    "Q4_0": QuantBlock(32, 18),
    "Q4_1": QuantBlock(32, 20),
    "Q5_0": QuantBlock(32, 22),
    "Q5_1": QuantBlock(32, 24),
    "Q4_K": QuantBlock(256, 144),
    "Q5_K": QuantBlock(256, 176),
    "Q6_K": QuantBlock(256, 210),
    "MXFP4": QuantBlock(32, 17),
}
_TYPE_NAMES = {
    0: "F32", 1: "F16", 2: "Q4_0", 3: "Q4_1", 6: "Q5_0", 7: "Q5_1", 8: "Q8_0", 9: "Q8_1", 10: "Q2_K", 11: "Q3_K",
    12: "Q4_K", 13: "Q5_K", 14: "Q6_K", 15: "Q8_K", 16: "IQ2_XXS", 17: "IQ2_XS", 18: "IQ3_XXS", 19: "IQ1_S",
    20: "IQ4_NL", 21: "IQ3_S", 22: "IQ2_S", 23: "IQ4_XS", 24: "I8", 25: "I16", 26: "I32", 27: "I64", 28: "F64",
    29: "IQ1_M", 30: "BF16", 34: "TQ1_0", 35: "TQ2_0", 39: "MXFP4", 40: "NVFP4",
}  # fmt: skip
# These are the types of metadata values, as `struct` spells them.
_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_DEFAULT_ALIGNMENT = 32
_FIRST_PART = re.compile(r"-00001(-of-\d{5}\.gguf)$", re.IGNORECASE)


@dataclass(frozen=True)
class TensorInfo:
    path: Path
    # The offset counts from the start of the file.
    offset: int
    # The shape is in PyTorch's order, so a matrix is [out, in].
    shape: tuple[int, ...]
    type: str

    @property
    def bytes(self) -> int:
        block = BLOCKS[self.type]
        return math.prod(self.shape) // block.values * block.bytes

    def between(self, first: int, last: int) -> "TensorInfo":
        """Takes a slice of the first dimension."""
        offset = self.offset + first * (self.bytes // self.shape[0])
        return replace(self, offset=offset, shape=(last - first, *self.shape[1:]))

    def at(self, index: int) -> "TensorInfo":
        return replace(self.between(index, index + 1), shape=self.shape[1:])

    def read(self) -> bytearray:
        content = bytearray(self.bytes)
        try:
            with self.path.open("rb") as file:
                file.seek(self.offset)
                count = file.readinto(content)
        except OSError as error:
            raise _unreadable(self.path, error) from error
        if count < len(content):
            raise _damaged(self.path, "it ends within a tensor")
        return content


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]
    # A model in several files has the tensors of all of them here.
    tensors: dict[str, TensorInfo]

    @property
    def architecture(self) -> str:
        return str(self.metadata.get("general.architecture"))

    def check_whole(self) -> None:
        """Raises now what a download that was cut off would otherwise raise late in loading."""
        sizes = {path: path.stat().st_size for path in {tensor.path for tensor in self.tensors.values()}}
        for name, tensor in self.tensors.items():
            if tensor.offset + (tensor.bytes if tensor.type in BLOCKS else 1) > sizes[tensor.path]:
                raise _damaged(tensor.path, f"it ends after {sizes[tensor.path]:,} bytes, before the end of {name}")


def read_header(path: Path) -> Header:
    """For a model in several parts, `path` is the first."""
    header = _read_part(path)
    count = header.metadata.get("split.count")
    if not isinstance(count, int) or count < 2:
        return header
    if header.metadata.get("split.no") or not _FIRST_PART.search(path.name):
        raise SetupError(
            f"{path} is one of {count} parts. Pass the first, whose name must end in -00001-of-{count:05}.gguf."
        )
    for number in range(2, count + 1):
        part = path.with_name(_FIRST_PART.sub(rf"-{number:05}\1", path.name))
        if not part.exists():
            raise SetupError(f"{part} is missing. Download all {count} parts of the model into one folder.")
        header.tensors.update(_read_part(part).tensors)
    return header


def _read_part(path: Path) -> Header:
    try:
        with path.open("rb") as file:
            return _Parser(file).header(path)
    except OSError as error:
        raise _unreadable(path, error) from error
    except (ValueError, RecursionError) as error:
        raise _damaged(path, str(error)) from error


class _Parser:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._left = os.fstat(file.fileno()).st_size

    def header(self, path: Path) -> Header:
        if self._take(4) != b"GGUF":
            raise ValueError("it does not start with GGUF")
        if self._number("I") not in (2, 3):
            raise SetupError(f"{path} is not a little-endian GGUF of version 2 or 3. Download or convert one that is.")
        tensor_count, key_count = self._numbers("Q", 2)
        metadata = {self._string(): self._values(self._number("I"), 1)[0] for _ in range(key_count)}
        tensors = {self._string(): self._tensor(path) for _ in range(tensor_count)}
        alignment = metadata.get("general.alignment", _DEFAULT_ALIGNMENT)
        if not isinstance(alignment, int) or alignment < 1:
            raise ValueError(f"its alignment is {alignment!r}")
        start = self._file.tell() + -self._file.tell() % alignment
        return Header(metadata, {name: replace(info, offset=start + info.offset) for name, info in tensors.items()})

    def _tensor(self, path: Path) -> TensorInfo:
        shape = self._numbers("Q", self._number("I"))[::-1] or (1,)
        number = self._number("I")
        kind = _TYPE_NAMES.get(number, f"number {number}")
        if kind in BLOCKS and shape[-1] % BLOCKS[kind].values:
            raise ValueError(f"a row of {shape[-1]} values cannot be {kind}")
        return TensorInfo(path, self._number("Q"), shape, kind)

    def _values(self, kind: int, count: int) -> list[Any]:
        if kind == _STRING:
            return [self._string() for _ in range(count)]
        if kind == _ARRAY:
            return [self._values(self._number("I"), self._number("Q")) for _ in range(count)]
        if kind not in _SCALARS:
            raise ValueError(f"a value has the unknown type {kind}")
        return list(self._numbers(_SCALARS[kind], count))

    def _string(self) -> str:
        # Some vocabularies hold tokens that are not UTF-8.
        return self._take(int.from_bytes(self._take(8), "little")).decode(errors="replace")

    def _number(self, code: str) -> int:
        return int(self._numbers(code, 1)[0])

    def _numbers(self, code: str, count: int) -> tuple[Any, ...]:
        content = self._take(count * struct.calcsize(f"<{code}"))
        return struct.unpack(f"<{count}{code}", content)

    def _take(self, count: int) -> bytes:
        # A damaged length must not be allocated.
        self._left -= count
        if self._left < 0:
            raise ValueError("it ends within its header")
        return self._file.read(count)


def _damaged(path: Path, cause: str) -> SetupError:
    return SetupError(f"{path} is not a whole GGUF file: {cause}. Download it again.")


def _unreadable(path: Path, error: OSError) -> SetupError:
    return SetupError(f"Cannot read {path}: {error.strerror}.")
