"""Moves bytes between the GPUs of one host, by CUDA IPC.

A handle opens a whole allocation, and torch packs many tensors into one. So the bytes go through a buffer of their own.
"""

import ctypes
import os
import socket
from functools import cache
from typing import Any

from commutator.transfer.region import Region
from commutator.transfer.transports.sockets import receive_exactly

SWITCH = "COMMUTATOR_CUDA_IPC"
_LAZY_PEER_ACCESS = 1


class _Handle(ctypes.Structure):
    _fields_ = (("opaque", ctypes.c_ubyte * 64),)


def usable(link: socket.socket, region: Region) -> bool:
    return link.family == socket.AF_UNIX and region.gpu is not None and region.size > 0 and os.getenv(SWITCH) == "1"


def send(link: socket.socket, region: Region) -> bool:
    """Returns False if the peer cannot open the buffer, as when it does not see this GPU."""
    _enter_context(region)
    buffer, handle = ctypes.c_uint64(), _Handle()
    _call("cuMemAlloc_v2", ctypes.pointer(buffer), ctypes.c_size_t(region.size))
    try:
        _copy(buffer.value, region.address, region.size)
        _call("cuIpcGetMemHandle", ctypes.pointer(handle), buffer)
        link.sendall(bytes(handle))
        receive_exactly(link, memoryview(answer := bytearray(1)))
    finally:
        _call("cuMemFree_v2", buffer)
    return answer == b"y"


def receive(link: socket.socket, region: Region) -> bool:
    _enter_context(region)
    buffer, handle = ctypes.c_uint64(), _Handle()
    receive_exactly(link, memoryview(handle).cast("B"))
    try:
        _call("cuIpcOpenMemHandle_v2", ctypes.pointer(buffer), handle, _LAZY_PEER_ACCESS)
    except ConnectionError:
        link.sendall(b"n")
        return False
    try:
        _copy(region.address, buffer.value, region.size)
    finally:
        _call("cuIpcCloseMemHandle", buffer)
    link.sendall(b"y")
    return True


def _copy(destination: int, source: int, size: int) -> None:
    # The tensor may be in use on any stream, and a copy between devices does not wait for its own end.
    _call("cuCtxSynchronize")
    _call("cuMemcpyDtoD_v2", ctypes.c_uint64(destination), ctypes.c_uint64(source), ctypes.c_size_t(size))
    _call("cuCtxSynchronize")


def _enter_context(region: Region) -> None:
    _call("cuCtxSetCurrent", _primary_context(region.gpu))


@cache
def _primary_context(gpu: int) -> ctypes.c_void_p:
    """The primary context is the one that torch uses."""
    device, context = ctypes.c_int(), ctypes.c_void_p()
    _call("cuDeviceGet", ctypes.pointer(device), gpu)
    _call("cuDevicePrimaryCtxRetain", ctypes.pointer(context), device)
    return context


@cache
def _driver() -> Any:
    return ctypes.CDLL("libcuda.so.1")


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(_driver(), name)(*arguments):
        raise ConnectionError(f"CUDA's {name} gave error {status}")
