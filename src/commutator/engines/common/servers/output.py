"""Passes an engine's log through, and remembers its last errors."""

import os
import re
import sys
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_ERROR = re.compile(r"(Error|Exception):|\berror\b[^=]*:|panicked|GGML_ASSERT|out of memory|^[\d.]+ E ")
_REMEMBERED_LINES = 200
_SHOWN_LINES = 5
_MAX_LINE_BYTES = 1 << 20
_SHOWN_CHARACTERS = 4096
_DRAIN_S = 1.0


class EngineOutput:
    """Give `descriptor` to the engine's processes, then close it."""

    def __init__(self, secrets: Iterable[str] = ()) -> None:
        self._secrets = [secret.encode() for secret in secrets if secret]
        readable, self.descriptor = os.pipe()
        self._lines: deque[str] = deque(maxlen=_REMEMBERED_LINES)
        self._reader = threading.Thread(target=self._copy, args=(readable, os.dup(2)), name="engine log", daemon=True)
        self._reader.start()

    @contextmanager
    def inherited(self) -> Iterator[None]:
        """Processes that are started within the block write here."""
        originals = {number: os.dup(number) for number in (1, 2)}
        try:
            for number in originals:
                os.dup2(self.descriptor, number)
            yield
        finally:
            sys.stdout.flush()
            for number, original in originals.items():
                os.dup2(original, number)
                os.close(original)
            os.close(self.descriptor)

    def last_error(self) -> str:
        """Blocks for a moment, so that a process that is ending can finish its log."""
        self._reader.join(_DRAIN_S)
        lines = list(self._lines)
        errors = list(dict.fromkeys(filter(_ERROR.search, lines)))
        if not lines:
            return "It printed nothing."
        shown = "".join(f"\n    {line}" for line in (errors or lines)[-_SHOWN_LINES:])
        return f"Its last {'errors' if errors else 'lines'}:{shown}"

    def _copy(self, readable: int, writable: int) -> None:
        with open(readable, "rb") as source, open(writable, "wb", buffering=0) as destination:
            while line := source.readline(_MAX_LINE_BYTES):
                # SGLang logs all of its arguments.
                for secret in self._secrets:
                    line = line.replace(secret, b"[hidden]")
                if text := _COLOUR.sub("", line.decode(errors="replace")).strip():
                    self._lines.append(text[:_SHOWN_CHARACTERS])
                # The engine would block if a closed log stopped this loop.
                with suppress(OSError):
                    destination.write(line)
