"""Who is alive and what they serve: instance records in a store."""

import logging
from collections.abc import AsyncGenerator
from contextlib import aclosing
from pathlib import Path
from typing import Any

import msgspec

from commutator.protocol.errors import SetupError
from commutator.runtime.address import Endpoint, is_private
from commutator.runtime.file_store import FileStore, default_directory
from commutator.runtime.store import MemoryStore, Store

log = logging.getLogger(__name__)

RECORD_VERSION = 1
MEMORY = "memory"
_ROOT = "instances/"


class Instance(msgspec.Struct, frozen=True):
    """One server of an endpoint. A restarted process is a new instance."""

    version: int
    id: int
    endpoint: Endpoint
    host: str
    port: int
    # What it serves, for the layers above to read.
    details: dict[str, Any] = {}

    @property
    def key(self) -> str:
        return f"{_prefix(self.endpoint)}{self.id:x}"


class _Versioned(msgspec.Struct):
    version: int


def open_store(location: str | None) -> Store:
    if location is None:
        return FileStore(default_directory())
    if location == MEMORY:
        return MemoryStore()
    if location.startswith("file:") and (directory := location.removeprefix("file:")):
        return FileStore(Path(directory).expanduser().absolute())
    raise SetupError(f"--discovery {location!r} is not known. Use `memory` or `file:DIR`.")


async def watch_instances(store: Store, scope: Endpoint | str | None) -> AsyncGenerator[dict[int, Instance], None]:
    """The live instances by id, after each change, of an endpoint, a namespace, or (None) every public namespace."""
    read: dict[bytes, Instance | None] = {}
    async with aclosing(store.watch(_prefix(scope))) as listings:
        async for listing in listings:
            read = {record: read[record] if record in read else _read(key, record) for key, record in listing.items()}
            yield {
                instance.id: instance
                for instance in read.values()
                if instance and (scope or not is_private(instance.endpoint.namespace))
            }


def _prefix(scope: Endpoint | str | None) -> str:
    if isinstance(scope, Endpoint):
        return f"{_ROOT}{scope.namespace}/{scope.component}/{scope.name}/"
    return f"{_ROOT}{scope}/" if scope else _ROOT


def _read(key: str, record: bytes) -> Instance | None:
    try:
        version = msgspec.json.decode(record, type=_Versioned).version
        if version <= RECORD_VERSION:
            return msgspec.json.decode(record, type=Instance)
        log.warning("Ignoring %s: its record has version %d. Upgrade commutator here to use it.", key, version)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        log.warning("Ignoring %s: its record is damaged: %s", key, error)
    return None
