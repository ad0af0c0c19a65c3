"""Copies straight out of another process's memory. The kernel allows that only to a user who could debug it."""

import ctypes
import os
import socket
import struct
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from commutator.transfer.region import address_of

_SLICE_BYTES = 8 << 20
# One core cannot use all of the memory's bandwidth.
_THREADS = min(4, os.cpu_count() or 1)
_CREDENTIALS = struct.Struct("iII")
_Range = ctypes.c_size_t * 2


def read_from_peer(link: socket.socket, address: int, view: memoryview, on_progress: Callable[[], object]) -> bool:
    """Returns False if it is not allowed. Only the receiver copies, so nobody writes to another's memory."""
    pid, user, _ = _CREDENTIALS.unpack(link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))
    if not pid or user != os.geteuid():
        return False
    copy = partial(_copy_slice, pid, address, view)
    starts = range(0, len(view), _SLICE_BYTES)
    if len(starts) <= 1:
        return all(map(copy, starts))
    threads = ThreadPoolExecutor(_THREADS, "transfer-copy")
    try:
        for copied in threads.map(copy, starts):
            if not copied:
                return False
            on_progress()
    finally:
        threads.shutdown(cancel_futures=True)
    return True


def _copy_slice(pid: int, address: int, view: memoryview, start: int) -> bool:
    part, one = view[start : start + _SLICE_BYTES], ctypes.c_ulong(1)
    here, there = _Range(address_of(part), len(part)), _Range(address + start, len(part))
    return bool(_LIBC.process_vm_readv(pid, here, one, there, one, ctypes.c_ulong(0)) == len(part))


_LIBC = ctypes.CDLL(None)
