"""Copies a batch's results from its journal into the output and the file of failed lines, in the input's order."""

import os
from collections import deque
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO

from commutator.frontend.local.batch_journal import Journal, Record, Span

# The results that waited behind a slow line are written a few at a time, so that the event loop keeps turning.
_LINES_AT_ONCE = 64


def failed_path(output: Path) -> Path:
    return output.with_name(f"{output.stem}.failed{output.suffix}")


class OrderedOutput:
    """Writes both files anew in each run, so whatever a crash left in them does not matter."""

    def __init__(self, path: Path, journal: Journal, kept: dict[int, Span]) -> None:
        self._path = path
        self._journal = journal
        # These results are in the journal, and not yet in the files.
        self._unwritten = kept
        self._expected: deque[int] = deque()
        self.answered = len(kept)
        self.failed = 0
        failed_path(path).unlink(missing_ok=True)
        self._files = ExitStack()
        self._output = self._files.enter_context(path.open("wb"))
        self._failures: BinaryIO | None = None

    def expect(self, line: int) -> bool:
        """Notes the input's next line, and returns whether it still needs an answer."""
        needed = line not in self._unwritten
        self._expected.append(line)
        self._write_ready()
        return needed

    def add(self, record: Record) -> None:
        self._unwritten[record.line] = self._journal.append(record)
        self.answered += not record.failed
        self.failed += bool(record.failed)
        self._write_ready()

    def close(self) -> None:
        """After an interruption, this also writes the results that were waiting for an earlier line."""
        with self._files:
            for line in sorted(self._unwritten):
                self._write(line)
            self._output.flush()
            os.fsync(self._output.fileno())
            if not self._output.tell():
                self._path.unlink(missing_ok=True)

    def _write_ready(self) -> None:
        for _ in range(_LINES_AT_ONCE):
            if not self._expected or self._expected[0] not in self._unwritten:
                break
            self._write(self._expected.popleft())
        self._output.flush()

    def _write(self, line: int) -> None:
        record = self._journal.read(self._unwritten.pop(line))
        if record.result:
            self._output.write(bytes(record.result) + b"\n")
        if record.failed:
            self._failures = self._failures or self._files.enter_context(failed_path(self._path).open("wb"))
            self._failures.write(record.failed + b"\n")
            self._failures.flush()
