"""Starts an engine's server under the guard, and stops it."""

import asyncio
import os
import shutil
import signal
import socket
import subprocess
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from commutator.engines.common.arguments import Arguments
from commutator.engines.common.servers.output import EngineOutput
from commutator.protocol.errors import SetupError
from commutator.runtime.network import SECRET_VARIABLE
from commutator.runtime.stores.location import join_address

LOOPBACK = "127.0.0.1"
_EXIT_S = 2.5


def find_program(name: str, advice: str, *other_folders: Path) -> str:
    """Looks on PATH, and also beside our Python in case its environment was not activated."""
    folders = [os.environ.get("PATH", os.defpath), Path(sys.executable).parent, *other_folders]
    if found := shutil.which(name, path=os.pathsep.join(map(str, folders))):
        return found
    raise SetupError(f"`{name}` is not on PATH. {advice}")


def free_port() -> int:
    with socket.create_server((LOOPBACK, 0)) as listener:
        return int(listener.getsockname()[1])


def choose_address(arguments: Arguments, port_flag: str = "port") -> tuple[int, str]:
    """Returns the port that a server will listen on, and the HOST:PORT at which to reach it."""
    port = arguments.number(port_flag) or free_port()
    host = arguments.value("host") or LOOPBACK
    host = {"0.0.0.0": LOOPBACK, "::": "::1"}.get(host, host)
    return port, join_address(host, port)


class ServerProcess:
    def __init__(
        self, name: str, command: list[str], environment: Mapping[str, str] | None = None, secrets: Iterable[str] = ()
    ) -> None:
        self.name = name
        self._output = EngineOutput(secrets)
        inherited = {key: value for key, value in os.environ.items() if key != SECRET_VARIABLE}
        try:
            self._guard = subprocess.Popen(
                [sys.executable, "-P", "-m", "commutator.engines.common.servers.guard", *command],
                env={**inherited, **(environment or {})},
                stdin=subprocess.PIPE,
                stdout=self._output.descriptor,
                stderr=self._output.descriptor,
                # The guard must outlive Ctrl-C and whatever kills the worker's group, so that it can tidy up.
                start_new_session=True,
            )
        finally:
            os.close(self._output.descriptor)

    @property
    def alive(self) -> bool:
        return self._guard.poll() is None

    async def stderr_tail(self) -> str:
        # A server stops answering a moment before it exits.
        await self._wait()
        status = self._guard.returncode
        ending = ""
        if status is not None:
            killed = 128 < status < 128 + signal.NSIG
            ending = f"It was ended by signal {status - 128}. " if killed else f"It exited with status {status}. "
        return ending + await asyncio.to_thread(self._output.last_error)

    async def stop(self) -> None:
        assert self._guard.stdin is not None
        self._guard.stdin.close()
        await self._wait()

    async def _wait(self) -> None:
        with suppress(subprocess.TimeoutExpired):
            await asyncio.to_thread(self._guard.wait, _EXIT_S)
