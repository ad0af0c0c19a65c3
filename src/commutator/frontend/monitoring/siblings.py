"""With `--frontend-workers`, each process counts for itself, and asks the others when it needs the whole."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec

from commutator.pipeline.observer import Decision, Totals

_ANSWER_S = 2.0


class Snapshot(msgspec.Struct):
    process: int
    totals: dict[str, Totals]
    decisions: list[Decision]
    splits: dict[str, int]
    # By model, the workers of every role that it is connected to.
    workers: dict[str, int]
    # By model and role. Only process 0 plans.
    desired: dict[tuple[str, str], int]


@dataclass(frozen=True)
class Siblings:
    process: int = 0
    count: int = 1
    # For their sockets. Only this user may open it.
    folder: str = ""

    async def answer(self, own: Callable[[], Snapshot]) -> None:
        """Until cancelled."""

        def send(_: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            writer.write(msgspec.msgpack.encode(own()))
            writer.close()

        server = await asyncio.start_unix_server(send, self._path(self.process)) if self.count > 1 else None
        try:
            await asyncio.Event().wait()
        finally:
            if server:
                server.close()

    async def ask(self) -> list[Snapshot]:
        """Those of the others that are up."""
        answers = await asyncio.gather(*(self._ask(other) for other in range(self.count) if other != self.process))
        return [answer for answer in answers if answer]

    async def _ask(self, other: int) -> Snapshot | None:
        with suppress(OSError, msgspec.DecodeError):
            async with asyncio.timeout(_ANSWER_S):
                reader, writer = await asyncio.open_unix_connection(self._path(other))
                try:
                    return msgspec.msgpack.decode(await reader.read(), type=Snapshot)
                finally:
                    writer.close()
        return None

    def _path(self, process: int) -> Path:
        return Path(self.folder, str(process))
