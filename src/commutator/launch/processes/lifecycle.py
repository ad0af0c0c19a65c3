"""Sets up what each of our processes needs: logging, limits, the event loop and signals."""

import asyncio
import ctypes
import gc
import logging
import os
import resource
import signal
import sys
import threading
import time
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any, NoReturn, TypeAlias

import uvloop

from commutator.telemetry import tracing
from commutator.telemetry.logs import set_up_logging

log = logging.getLogger(__name__)

# A process runs several parts together. A part that ends by itself returns the exit status.
Part: TypeAlias = Coroutine[Any, Any, int | None]

_COLLECT_AFTER_OBJECTS = 10_000
_MAX_OPEN_FILES = 1 << 16
_MENTION_WAIT_S = 1.0
_EXIT_S = 2.0
# These are the numbers of two options of glibc's `mallopt`.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def set_up_process() -> None:
    set_up_logging("commutator")
    tracing.set_up()
    # Each stream is a connection, and the usual soft limit is 1,024.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _MAX_OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _MAX_OPEN_FILES)
    if 0 <= soft < wanted:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def map_large_buffers() -> None:
    """A mapped buffer grows without a copy. Left alone, glibc comes to keep those of up to 32 MiB on its heap."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 2 << 20)
        # Setting one also fixes the other, at a value so low that the heap would shrink after every long prompt.
        mallopt(_M_TRIM_THRESHOLD, 16 << 20)


class Signals:
    """SIGINT or SIGTERM stops the process in good order, and a further SIGINT at once."""

    def __init__(self) -> None:
        self.received: int | None = None
        self._received_s: float | None = None
        self._redirect: Callable[[], object] | None = None

    def run(self, main: Part) -> int | None:
        """Returns the exit status that `main` returns, or None if a signal stopped it."""
        # What is loaded by now stays, so the collector need not look at it again.
        gc.freeze()
        # A request's objects free themselves. The default would walk them all, again and again, while they live.
        gc.set_threshold(_COLLECT_AFTER_OBJECTS)
        return uvloop.run(self._run(main))

    def left_of(self, timeout_s: float) -> float:
        """Returns what remains of a timeout that began with the signal, so that parts which stop in turn share it."""
        return timeout_s if self._received_s is None else max(0.0, self._received_s + timeout_s - time.monotonic())

    @contextmanager
    def on_interrupt(self, callback: Callable[[], object]) -> Iterator[None]:
        """Within the block, Ctrl-C calls `callback` and does not stop the process."""
        self._redirect = callback
        try:
            yield
        finally:
            self._redirect = None

    async def _run(self, main: Part) -> int | None:
        loop = asyncio.get_running_loop()
        task = asyncio.create_task(main)
        for number in (signal.SIGINT, signal.SIGTERM):
            # The loop's own signal handlers would wait while an engine blocks it.
            signal.signal(number, lambda number, _: self._handle(number, loop, task))
        await asyncio.wait([task])
        # The loop's shutdown would wait for every thread of the executor, a stuck engine's included.
        loop.set_default_executor(ThreadPoolExecutor())
        return None if task.cancelled() else task.result()

    def _handle(self, number: int, loop: asyncio.AbstractEventLoop, task: asyncio.Task[Any]) -> None:
        if number == signal.SIGINT and self._redirect:
            loop.call_soon_threadsafe(self._redirect)
        elif self.received is None and not task.done():
            self.received = number
            self._received_s = time.monotonic()
            loop.call_soon_threadsafe(task.cancel)
            if number == signal.SIGINT:
                message = "Letting the requests in flight finish. Ctrl-C again stops at once."
                loop.call_soon_threadsafe(lambda: loop.call_later(_MENTION_WAIT_S, log.info, message))
        elif number == signal.SIGINT:
            # Nothing needs tidying: leases and workers both end with this process.
            os._exit(128 + number)


def leave(status: int) -> NoReturn:
    """Exits, and does not wait long for threads that an engine has left behind."""
    deadline = threading.Timer(_EXIT_S, os._exit, [status])
    deadline.daemon = True
    deadline.start()
    sys.exit(status)


async def run_together(*parts: Part) -> int | None:
    """Runs until one part ends, then stops the others one by one from the last: each may need those before it."""
    tasks = [asyncio.create_task(part) for part in parts]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task in done).result()
    finally:
        for task in reversed(tasks):
            task.cancel()
            await asyncio.wait([task])
