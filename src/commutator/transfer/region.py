"""Finds the bytes of a tensor, an array or a buffer, whatever their type."""

import ctypes
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self


class Region:
    """A region keeps its source alive. A tensor on a GPU is staged in host memory when `view` is first used."""

    def __init__(self, source: Any, *, writable: bool) -> None:
        self._source = source
        self.gpu: int | None = None
        if hasattr(source, "data_ptr"):
            _require(source.is_contiguous(), "contiguous. Call `.contiguous()` first")
            _require(source.device.type in ("cpu", "cuda"), "on the CPU or a CUDA device")
            self.gpu = source.device.index if source.device.type == "cuda" else None
            self.address, self.size = source.data_ptr(), source.nbytes
            self.dtype, self.shape = str(source.dtype).removeprefix("torch."), list(source.shape)
        elif interface := getattr(source, "__array_interface__", None):
            # The buffer protocol would not do, since it has no code for bfloat16.
            _require(interface.get("strides") is None, "contiguous. Call `numpy.ascontiguousarray` first")
            _require(not source.dtype.hasobject, "plain numbers, not Python objects")
            (self.address, read_only), self.size = interface["data"], source.nbytes
            _require(not (writable and read_only), "writable")
            self.dtype, self.shape = str(source.dtype), list(source.shape)
        else:
            view = self._source = memoryview(source).cast("B")
            _require(not (writable and view.readonly), "writable")
            self.size, self.dtype, self.shape = len(view), "uint8", [len(view)]
            if view.readonly or not view:
                # The address of a read-only buffer cannot be had otherwise.
                self._source = source if isinstance(source, bytes) else bytes(source)
                self.address = ctypes.cast(self._source, ctypes.c_void_p).value or 0
            else:
                self.address = address_of(view)
        self._staged: Any = None

    def part(self, offset: int, size: int) -> Self:
        self.address += offset
        self.size = size
        return self

    @cached_property
    def view(self) -> memoryview:
        address = self.address
        if self.gpu is not None:
            self._staged = self._source.detach().cpu()
            address += self._staged.data_ptr() - self._source.data_ptr()
        return memoryview((ctypes.c_char * self.size).from_address(address) if self.size else bytearray()).cast("B")

    def commit(self) -> None:
        """Copies what was written to `view` back to a tensor on a GPU."""
        if self._staged is not None:
            self._source.detach().copy_(self._staged)


@dataclass(frozen=True)
class Deferred:
    """Deferred bytes are gathered only when a peer asks for them, and only those that it asks for."""

    size: int
    # This takes an offset and a size on the transfer's thread, and returns anything that can be a Region.
    gather: Callable[[int, int], Any]
    dtype = "uint8"

    @property
    def shape(self) -> list[int]:
        return [self.size]

    def part(self, offset: int, size: int) -> Region:
        return Region(self.gather(offset, size), writable=False)


def address_of(view: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(view))


def _require(condition: bool, quality: str) -> None:
    if not condition:
        raise ValueError(f"Memory to transfer must be {quality}.")
