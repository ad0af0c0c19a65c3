"""The bytes of a tensor, an array or a buffer, whatever their type."""

import ctypes
from typing import Any


class Region:
    """Keeps its source alive. A tensor on a GPU is staged in host memory."""

    def __init__(self, source: Any, *, writable: bool) -> None:
        self._source = self._host = source
        if hasattr(source, "data_ptr"):
            _require(source.is_contiguous(), "contiguous. Call `.contiguous()` first")
            if source.device.type != "cpu":
                self._host = source.detach().cpu()
            self.view = _view_at(self._host.data_ptr(), source.nbytes)
            self.dtype, self.shape = str(source.dtype).removeprefix("torch."), list(source.shape)
        elif interface := getattr(source, "__array_interface__", None):
            # Not the buffer protocol, which has no code for bfloat16.
            _require(interface.get("strides") is None, "contiguous. Call `numpy.ascontiguousarray` first")
            _require(not source.dtype.hasobject, "plain numbers, not Python objects")
            address, read_only = interface["data"]
            _require(not (writable and read_only), "writable")
            self.view = _view_at(address, source.nbytes)
            self.dtype, self.shape = str(source.dtype), list(source.shape)
        else:
            self.view = memoryview(source).cast("B")
            _require(not (writable and self.view.readonly), "writable")
            self.dtype, self.shape = "uint8", [len(self.view)]
            if self.view.readonly:
                # The address of a read-only buffer cannot be had otherwise.
                self._host = source if isinstance(source, bytes) else bytes(source)
                self.view = _view_at(ctypes.cast(self._host, ctypes.c_void_p).value or 0, len(self._host))

    def commit(self) -> None:
        """Call after writing to `view`."""
        if hasattr(self._source, "data_ptr") and self._host is not self._source:
            self._source.detach().copy_(self._host)


def address_of(view: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(view))


def _view_at(address: int, size: int) -> memoryview:
    return memoryview((ctypes.c_char * size).from_address(address) if size else bytearray()).cast("B")


def _require(condition: bool, quality: str) -> None:
    if not condition:
        raise ValueError(f"Memory to transfer must be {quality}.")
