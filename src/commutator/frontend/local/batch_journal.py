"""Keeps each result of a batch from the moment that it is complete, so that another run can go on after a crash.

A journal is JSON Lines: a `Header`, and then a `Record` for each result in the order of their completion.
"""

import fcntl
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

import msgspec
from msgspec import Raw, Struct

from commutator.protocol.errors import SetupError

log = logging.getLogger(__name__)

JOURNAL_VERSION = 1


class Header(Struct, omit_defaults=True):
    version: int
    model: str = ""
    # Once the output answers every line, this is the digest of the input, and the records are dropped.
    finished: str = ""


class Record(Struct, omit_defaults=True):
    line: int
    # This is the digest of the input's line, which shows whether the result still belongs to it.
    digest: str
    # This is the output's line. It is empty for a failure that the output has no place for.
    result: Raw = Raw()
    # This is the input's line, if it failed.
    failed: bytes = b""


class Span(NamedTuple):
    offset: int
    size: int


_RECORDS = msgspec.json.Decoder(Record)


class Journal:
    def __init__(self, path: Path, file: BinaryIO) -> None:
        self.path = path
        self._file = file
        self._end = 0

    def header(self) -> Header | None:
        """Returns None if no run got as far as writing a whole header."""
        self._file.seek(0)
        first = self._file.readline()
        if not first.endswith(b"\n"):
            return None
        fix = "To start over, delete it and the output."
        try:
            header = msgspec.json.decode(first, type=Header)
        except (msgspec.DecodeError, UnicodeError):
            raise SetupError(f"{self.path} is damaged, or is not a batch's journal. {fix}") from None
        if header.version != JOURNAL_VERSION:
            raise SetupError(
                f"{self.path} has version {header.version}, and this commutator reads version {JOURNAL_VERSION}. "
                f"Resume with the commutator that wrote it. {fix}"
            )
        return header

    def records(self) -> Iterator[tuple[Record, Span]]:
        """Skips what a crash has torn or damaged. Later records are written over a torn end."""
        self._file.seek(0)
        self._end = len(self._file.readline())
        for text in self._file:
            if text.endswith(b"\n"):
                with suppress(msgspec.DecodeError, UnicodeError):
                    yield _RECORDS.decode(text), Span(self._end, len(text))
                self._end += len(text)

    def reset(self, header: Header) -> None:
        """Drops every record. A crash in between leaves either the old journal or one that yields no old record."""
        if not header.finished:
            self._file.truncate(0)
        self._end = 0
        self._write(header)
        self.sync()
        self._file.truncate(self._end)

    def append(self, record: Record) -> Span:
        return self._write(record)

    def read(self, span: Span) -> Record:
        return _RECORDS.decode(os.pread(self._file.fileno(), span.size, span.offset))

    def sync(self) -> None:
        """Makes the records so far survive a power cut. They survive the death of this process without it."""
        os.fsync(self._file.fileno())

    def _write(self, value: Header | Record) -> Span:
        text = msgspec.json.encode(value) + b"\n"
        span = Span(self._end, len(text))
        self._file.seek(span.offset)
        self._file.write(text)
        self._file.flush()
        self._end += span.size
        return span


@contextmanager
def journal_of(output: Path) -> Iterator[Journal]:
    """Opens and locks an output's journal. The kernel releases the lock when the process dies."""
    # Two names for one output must lead to one lock.
    real = Path(os.path.realpath(output)) if output.is_symlink() else output
    path = real.with_name(real.name + ".journal")
    busy = SetupError(f"Another run is writing {output}. Wait for it to end, or pass another --output.")
    with os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT, 0o666), "r+b") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise busy from None
        except OSError as error:
            log.warning("Cannot lock %s: %s. Start no second run with this output.", path, error.strerror)
        if not os.fstat(file.fileno()).st_nlink:
            # Another run has removed its empty journal since this one opened it.
            raise busy
        try:
            yield Journal(path, file)
        finally:
            if not os.fstat(file.fileno()).st_size:
                path.unlink(missing_ok=True)
