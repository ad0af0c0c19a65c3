"""Starts worker processes, restarts those that die, and leaves none behind."""

import asyncio
import json
import logging
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict

import msgspec

from commutator.launch.child import READY
from commutator.launch.worker_process import WorkerConfig
from commutator.protocol.errors import SetupError, first_error_only

log = logging.getLogger(__name__)

_POLL_S = 0.05
_FIRST_BACKOFF_S = 0.25
_MAX_BACKOFF_S = 30.0
# A worker that has lived this long is not in a crash loop.
_STABLE_S = 60.0
# After the drain, for a worker to hand its last streams over and exit.
_EXIT_S = 3.0
_MAX_REPORT_BYTES = 64 << 10


class _Child:
    def __init__(self, config: WorkerConfig, environment: dict[str, str]) -> None:
        self._report = tempfile.TemporaryFile()  # noqa: SIM115
        their_end, self._lifeline = os.pipe()
        descriptors = (their_end, self._report.fileno())
        arguments = [*map(str, descriptors), json.dumps(asdict(config), default=msgspec.to_builtins)]
        try:
            self.process = subprocess.Popen(
                # -P keeps the working directory's files from shadowing libraries.
                [sys.executable, "-P", "-m", "commutator.launch.child", *arguments],
                env=os.environ | environment,
                pass_fds=descriptors,
                stdin=subprocess.DEVNULL,
                # Standard output is for answers.
                stdout=2,
                # A group of its own: Ctrl-C reaches only us, and whatever its engine starts can be ended with it.
                process_group=0,
            )
        finally:
            os.close(their_end)

    @property
    def alive(self) -> bool:
        return self.process.poll() is None

    @property
    def ready(self) -> bool:
        return os.pread(self._report.fileno(), len(READY), 0) == READY

    def cause_of_death(self) -> str:
        if report := os.pread(self._report.fileno(), _MAX_REPORT_BYTES, 0).removeprefix(READY):
            return report.decode(errors="replace").rstrip()
        status = self.process.returncode
        if status == -signal.SIGKILL:
            return "The worker was killed by SIGKILL. If nobody sent that, the machine ran out of memory."
        if status < 0:
            return f"The worker was killed by signal {-status} ({signal.strsignal(-status)})."
        return f"The worker exited with status {status}."

    async def stop(self, drain_s: float) -> None:
        try:
            self.process.terminate()
            await _until(lambda: not self.alive, drain_s + _EXIT_S)
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, signal.SIGKILL)
            os.close(self._lifeline)
            self._report.close()
        await _until(lambda: not self.alive, _EXIT_S)


async def _until(condition: Callable[[], bool], timeout_s: float | None = None) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(timeout_s):
            while not condition():
                await asyncio.sleep(_POLL_S)


class Supervisor:
    def __init__(
        self,
        workers: list[tuple[WorkerConfig, dict[str, str]]],
        on_ready: Callable[[], object],
        drain_left_s: Callable[[], float],
    ) -> None:
        self._drain_left_s = drain_left_s
        self._workers = workers
        self._on_ready = on_ready
        self._starting = set(range(len(workers)))

    async def run(self) -> None:
        """Until cancelled. A worker that fails its first start ends them all, with its cause as a SetupError."""
        with first_error_only():
            async with asyncio.TaskGroup() as tasks:
                for index in range(len(self._workers)):
                    tasks.create_task(self._keep(index))

    async def _keep(self, index: int) -> None:
        backoff_s = _FIRST_BACKOFF_S
        while True:
            started_s = time.monotonic()
            cause = await self._run_once(index)
            if index in self._starting:
                raise SetupError(cause)
            if time.monotonic() - started_s > _STABLE_S:
                backoff_s = _FIRST_BACKOFF_S
            log.warning("Worker %d ended, and restarts in %g s. %s", index, backoff_s, cause)
            await asyncio.sleep(backoff_s)
            backoff_s = min(2 * backoff_s, _MAX_BACKOFF_S)

    async def _run_once(self, index: int) -> str:
        try:
            child = _Child(*self._workers[index])
        except OSError as error:
            return f"Cannot start a worker process: {error}"
        try:
            await _until(lambda: child.ready or not child.alive)
            if child.ready:
                log.info("Worker %d is up, with pid %d.", index, child.process.pid)
                if self._starting == {index}:
                    self._on_ready()
                self._starting.discard(index)
            await _until(lambda: not child.alive)
            return child.cause_of_death()
        finally:
            await child.stop(self._drain_left_s())
