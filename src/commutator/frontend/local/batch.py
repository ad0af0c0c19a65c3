"""`in=batch:FILE`: answers every line of a JSON Lines file."""

import asyncio
import logging
import sys
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from commutator.frontend.local.batch_lines import EXAMPLE, answer_line, failed_line, parse_line
from commutator.pipeline.catalog import Catalog
from commutator.protocol.errors import Fault, RequestError, SetupError
from commutator.protocol.text import encoding_of

log = logging.getLogger(__name__)

OUTPUT_NAME = "output.jsonl"
_CONCURRENT_LINES = 1024
# Results wait in memory for the lines before them.
_MAX_LINES_AHEAD = 8192
_RETRY_FOR_S = 120.0
_RETRY_PAUSE_S = 0.5
_MAX_ATTEMPTS = 3


class BatchJob:
    """A job is made before any model loads, so that a mistake in the paths costs no wait."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._written = 0
        self._errors_written = 0
        self._output = path.parent / OUTPUT_NAME
        if not path.is_file():
            raise SetupError(f"There is no file {path}. Pass a JSON Lines file, each line like {EXAMPLE}.")
        try:
            self._total = sum(1 for _ in self._lines())
        except OSError as error:
            raise SetupError(f"Cannot read {path}: {error.strerror}.") from error
        except UnicodeError as error:
            raise SetupError(f"{path} is damaged UTF-16 or UTF-32: {error}. Save it as UTF-8.") from error
        if self._total == 0:
            raise SetupError(f"{path} is empty. Give it one JSON object a line, like {EXAMPLE}.")
        if self._output.exists():
            raise SetupError(f"{self._output} exists, and would be overwritten. Move it or delete it first.")

    def _lines(self) -> Iterator[tuple[int, str]]:
        with self._path.open("rb") as file:
            encoding = encoding_of(file.read(4))
        # Bad bytes are kept, so that they fail their own line only.
        with self._path.open(encoding=encoding, errors="surrogateescape") as file:
            # Files that were joined with `cat` have byte-order marks in the middle.
            lines = (line.strip().lstrip("\ufeff") for line in file)
            yield from ((number, line) for number, line in enumerate(lines, 1) if line)

    async def run(self, catalog: Catalog, model: str) -> int:
        """Returns the exit status: 1 if any line failed."""
        # This is imported here, so that a server does not pay for it.
        from rich.console import Console
        from rich.progress import MofNCompleteColumn, Progress

        progress = Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=Console(file=sys.stderr))
        bar = progress.add_task("Answering", total=self._total)
        places = asyncio.Semaphore(_CONCURRENT_LINES)
        unwritten: deque[asyncio.Task[bytes | None]] = deque()

        async def answer(number: int, line: str) -> bytes | None:
            entry: dict[str, Any] = {}
            try:
                entry = parse_line(line)
                result: dict[str, Any] | None = await _answer(catalog, model, entry)
            except RequestError as error:
                progress.console.out(f"{self._path}, line {number}: {error}", highlight=False)
                result = failed_line(entry, error)
                self._errors_written += result is not None
            finally:
                places.release()
            progress.advance(bar)
            return msgspec.json.encode({"line": number, **result}) if result else None

        def write_finished() -> None:
            while unwritten and unwritten[0].done():
                if not (task := unwritten.popleft()).cancelled() and (result := task.result()):
                    output.write(result + b"\n")
                    self._written += 1
            output.flush()

        try:
            with self._output.open("xb") as output, progress:
                try:
                    for number, line in self._lines():
                        await places.acquire()
                        if len(unwritten) >= _MAX_LINES_AHEAD:
                            await asyncio.wait([unwritten[0]])
                        write_finished()
                        unwritten.append(asyncio.create_task(answer(number, line)))
                    while unwritten:
                        await asyncio.wait([unwritten[0]])
                        write_finished()
                finally:
                    # After an interruption, answers that were waiting for an earlier line are kept too.
                    for task in unwritten:
                        task.cancel()
                    await asyncio.gather(*unwritten, return_exceptions=True)
                    write_finished()
                    if not self._written:
                        self._output.unlink()
                    answered = self._written - self._errors_written
                    log.info("%d of %d lines are answered in %s.", answered, self._total, self._output)
        except OSError as error:
            raise SetupError(f"Cannot write {self._output}: {error.strerror}.") from error
        return 0 if answered == self._total else 1


async def _answer(catalog: Catalog, model: str, entry: dict[str, Any]) -> dict[str, Any]:
    """A line waits as long as the workers are busy. If they are lost, it is tried again once there is another."""
    failures = 0
    while True:
        try:
            return await answer_line(catalog, model, entry)
        except RequestError as error:
            failures += error.fault is not Fault.OVERLOADED
            if not error.fault.retryable or failures == _MAX_ATTEMPTS:
                raise
            try:
                async with asyncio.timeout(_RETRY_FOR_S):
                    await asyncio.sleep(_RETRY_PAUSE_S)
                    await catalog.wait_until(lambda: model in catalog.models)
            except TimeoutError:
                raise error from None
