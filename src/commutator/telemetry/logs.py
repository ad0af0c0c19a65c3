"""The log: plain lines for people, or JSON for collectors."""

import json
import logging
import os
import select
import sys
from contextlib import suppress
from datetime import UTC, datetime
from typing import TextIO

from commutator.protocol.errors import SetupError
from commutator.telemetry import tracing

LEVEL_VARIABLE = "COMMUTATOR_LOG"
FORMAT_VARIABLE = "COMMUTATOR_LOG_FORMAT"
_LEVELS = ("debug", "info", "warning", "error")
_STALL_S = 1.0


class _Plain(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        level = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        fields = [f" {name}={value}" for name, value in getattr(record, "fields", {}).items() if value is not None]
        return f"{self.formatTime(record, '%H:%M:%S')} {level}{record.message}{''.join(fields)}"


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "pid": record.process,
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if request_id := tracing.request_id.get():
            entry["request_id"] = request_id
        if parent := tracing.traceparent():
            entry["trace_id"] = parent.split("-")[1]
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        return json.dumps(entry)


class _DroppingHandler(logging.StreamHandler[TextIO]):
    """Drops lines while nobody reads the log, since a full pipe would otherwise stop every stream."""

    _stalled = False
    _unwritten = ""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            line = self.format(record) + "\n"
            # A write of this size does not block a pipe that has room, and is not mixed with another process's.
            if len(self._unwritten) + len(line) > select.PIPE_BUF:
                self._write()
            self._unwritten += line
            if not getattr(record, "more_follow", False):
                self._write()
        except Exception:
            self.handleError(record)

    def _write(self) -> None:
        text, self._unwritten = self._unwritten, ""
        # A stream that is no file has no descriptor, and never blocks.
        with suppress(OSError, ValueError):
            self._stalled = not select.select((), (self.stream,), (), 0 if self._stalled else _STALL_S)[1]
        if not self._stalled:
            self.stream.write(text)
            self.stream.flush()


def set_up_logging(*names: str) -> None:
    """Sets up the named loggers. The choices are in the environment, so that child processes inherit them."""
    level = os.environ.get(LEVEL_VARIABLE, "").lower() or "info"
    form = os.environ.get(FORMAT_VARIABLE, "").lower() or "text"
    for variable, value, known in ((LEVEL_VARIABLE, level, _LEVELS), (FORMAT_VARIABLE, form, ("text", "json"))):
        if value not in known:
            raise SetupError(f"{variable} is {value!r}. Set it to one of {', '.join(known)}.")
    handler = _DroppingHandler(sys.stderr)
    handler.setFormatter(_Json() if form == "json" else _Plain())
    for name in names:
        logger = logging.getLogger(name)
        logger.handlers = [handler]
        logger.propagate = False
        logger.setLevel(level.upper())
