"""Starts a frontend and its workers from a Python program."""

import asyncio
import subprocess
import time
import weakref
from contextlib import suppress
from os import PathLike
from typing import Self

from commutator.launch.processes.children import Child
from commutator.protocol.errors import SetupError

_POLL_S = 0.02
# This covers the default drain timeout, and time for the workers to exit.
_STOP_S = 30.0


class Deployment:
    """Runs `commutator serve` with these arguments in processes of its own, on a free port.

    Use it with `with` or `async with`, on any thread. Its processes also end if this one is killed.
    """

    def __init__(self, *arguments: str | int | PathLike[str], start_timeout_s: float | None = None) -> None:
        self._arguments = [str(argument) for argument in arguments]
        self._start_timeout_s = start_timeout_s
        self._child: Child | None = None
        self._facts: dict[str, str] = {}

    @property
    def url(self) -> str:
        """An OpenAI client takes this as its base URL. It ends in /v1."""
        return self._fact("url")

    @property
    def model(self) -> str:
        """Clients ask for the model by this name."""
        return self._fact("model")

    @property
    def alive(self) -> bool:
        return self._child is not None and self._child.alive

    def __enter__(self) -> Self:
        """Returns when a request can succeed. Raises SetupError, with the cause, if that never comes."""
        self._spawn()
        try:
            while not self._is_ready():
                time.sleep(_POLL_S)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        child, self._child, served, self._facts = self._child, None, bool(self._facts), {}
        if child:
            try:
                child.process.terminate()
                # Before it serves there is nothing to drain, and a download would not be broken off.
                with suppress(subprocess.TimeoutExpired):
                    child.process.wait(_STOP_S if served else 1.0)
            finally:
                self._kill()

    async def __aenter__(self) -> Self:
        self._spawn()
        try:
            while not self._is_ready():
                await asyncio.sleep(_POLL_S)
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.to_thread(self.__exit__)

    def _spawn(self) -> None:
        if self._child:
            raise SetupError("This deployment is running already.")
        self._started_s = time.monotonic()
        self._child = Child("commutator.cli.embedded", self._arguments)
        self._kill = weakref.finalize(self, _kill, self._child)
        # A fork of this process would otherwise end the deployment when it exits. Our own exit ends it anyway.
        self._kill.atexit = False

    def _is_ready(self) -> bool:
        assert self._child is not None
        if not self._child.alive:
            raise SetupError(self._child.cause_of_death("The deployment"))
        self._facts = self._child.announcement or {}
        limit_s = self._start_timeout_s
        if not self._facts and limit_s is not None and time.monotonic() - self._started_s > limit_s:
            raise SetupError(f"The deployment was not ready within {limit_s:g} s. Raise `start_timeout_s`.")
        return bool(self._facts)

    def _fact(self, name: str) -> str:
        if not self._facts:
            raise SetupError("This deployment is not running. Use it in a `with` block.")
        return self._facts[name]


def _kill(child: Child) -> None:
    child.kill()
    child.process.wait()
