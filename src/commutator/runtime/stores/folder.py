"""Keeps discovery in a local directory.

Each lease is a folder that its process holds a lock on. The kernel drops the lock when the process dies, so there is
no heartbeat to miss: a busy worker stays listed, and a killed one is gone at the next look.
"""

import asyncio
import fcntl
import logging
import os
import re
import secrets
import stat
import tempfile
import weakref
from collections.abc import AsyncGenerator, Iterator
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote, unquote

from commutator.protocol.errors import SetupError
from commutator.runtime.stores.base import Store

log = logging.getLogger(__name__)

POLL_S = 0.25
_EMPTY_POLL_S = 0.02
REPAIR_S = 1.0
_LEASE, _RECORD, _BLOB, _DRAFT = "lease-", "record-", "blob-", "draft"
_LEASE_NAME = re.compile(_LEASE + "[0-9a-f]{16}")


def default_directory() -> Path:
    """Every terminal of one user gets the same folder. It is closed to other users, who could plant workers in it."""
    directory = Path(tempfile.gettempdir()) / f"commutator-{os.getuid()}"
    directory.mkdir(mode=0o700, exist_ok=True)
    status = directory.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid() or status.st_mode & 0o022:
        raise SetupError(f"Other users can write to {directory}. Remove it, or pass --discovery file:DIR.")
    return directory


class FileStore(Store):
    def __init__(self, directory: Path) -> None:
        super().__init__()
        self._directory = directory
        self._files: dict[str, bytes] = {}
        self._lease: _Lease | None = None
        self._repairer: asyncio.Task[None] | None = None
        try:
            directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=directory).close()
        except OSError as error:
            raise SetupError(
                f"Cannot use {directory} for discovery: {error.strerror}. "
                "Pass --discovery file:DIR with a folder that you can write to."
            ) from error

    async def put(self, key: str, value: bytes) -> None:
        self._write(_RECORD + quote(key, safe=""), value)

    async def delete(self, key: str) -> None:
        self._remove(_RECORD + quote(key, safe=""))

    def _remove(self, name: str) -> None:
        if self._files.pop(name, None) is not None and self._lease:
            (self._lease.folder / name).unlink(missing_ok=True)

    def _list(self, prefix: str) -> dict[str, bytes]:
        wanted = _RECORD + quote(prefix, safe="")
        listing = {}
        for folder in self._live_leases():
            for file in _entries(folder, wanted):
                with suppress(FileNotFoundError):
                    listing[unquote(file.name.removeprefix(_RECORD))] = file.read_bytes()
        return listing

    async def put_blob(self, digest: str, content: bytes) -> None:
        self._write(_BLOB + quote(digest, safe=""), content)

    def release_blob(self, digest: str) -> None:
        self._remove(_BLOB + quote(digest, safe=""))

    async def get_blob(self, digest: str) -> bytes | None:
        for folder in self._live_leases():
            with suppress(FileNotFoundError):
                return await asyncio.to_thread((folder / (_BLOB + quote(digest, safe=""))).read_bytes)
        return None

    async def close(self) -> None:
        if self._repairer:
            self._repairer.cancel()
        if self._lease:
            self._lease.release()

    async def watch(self, prefix: str) -> AsyncGenerator[dict[str, bytes], None]:
        previous = None
        failing = False
        while True:
            try:
                listing = self._list(prefix)
            except OSError as error:
                # Running out of descriptors, say, must not look like every worker leaving.
                if not failing:
                    log.warning("Cannot read %s, so the last known workers stay in use: %s", self._directory, error)
                failing = True
            else:
                failing = False
                if listing != previous:
                    previous = listing
                    yield listing
            # With nothing listed, someone is waiting for a start, and a look costs little.
            await asyncio.sleep(POLL_S if previous else _EMPTY_POLL_S)

    def _write(self, name: str, content: bytes) -> None:
        if self._lease is None:
            self._lease = _Lease(self._directory)
            self._repairer = asyncio.create_task(self._repair_forever())
        self._repair()
        self._files[name] = content
        self._lease.write(name, content)

    def _repair(self) -> None:
        """Puts back what was removed from under us, as cleaners of the temporary folder do."""
        assert self._lease is not None
        if not self._lease.folder.exists():
            lost, self._lease = self._lease, _Lease(self._directory)
            lost.release()
        for name, content in self._files.items():
            if not (self._lease.folder / name).exists():
                self._lease.write(name, content)

    async def _repair_forever(self) -> None:
        while True:
            await asyncio.sleep(REPAIR_S)
            with suppress(OSError):
                self._repair()

    def _live_leases(self) -> Iterator[Path]:
        for folder in _entries(self._directory, _LEASE):
            if not _LEASE_NAME.fullmatch(folder.name):
                continue
            try:
                descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
            except (FileNotFoundError, NotADirectoryError, PermissionError):
                continue
            try:
                fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                yield folder
            else:
                _remove_lease(folder)
            finally:
                os.close(descriptor)


def _entries(folder: Path, prefix: str | tuple[str, ...]) -> list[Path]:
    try:
        return [entry for entry in folder.iterdir() if entry.name.startswith(prefix)]
    except FileNotFoundError:
        return []


def _remove_lease(folder: Path) -> None:
    """Removes only files that we named, since the user chose the directory and may keep other things in it."""
    with suppress(OSError):
        for file in _entries(folder, (_RECORD, _BLOB, _DRAFT)):
            file.unlink(missing_ok=True)
        folder.rmdir()


class _Lease:
    def __init__(self, directory: Path) -> None:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        name = secrets.token_hex(8)
        # The folder is locked before it gets its real name, or a watcher could take it for a dead one.
        draft = directory / f"new-{name}"
        draft.mkdir()
        descriptor = os.open(draft, os.O_RDONLY | os.O_DIRECTORY)
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        self.folder = draft.rename(directory / (_LEASE + name))
        self._unlock = weakref.finalize(self, os.close, descriptor)
        # A forked child shares the lock, and would keep a dead worker listed.
        os.register_at_fork(after_in_child=self._unlock)

    def write(self, name: str, content: bytes) -> None:
        draft = self.folder / _DRAFT
        draft.write_bytes(content)
        draft.rename(self.folder / name)

    def release(self) -> None:
        _remove_lease(self.folder)
        self._unlock()
