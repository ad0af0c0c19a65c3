"""The log: plain lines for people, or JSON for collectors."""

import json
import logging
import os
import re
import select
import sys
from contextlib import suppress
from datetime import UTC, datetime
from typing import NamedTuple, TextIO

from commutator.protocol.errors import SetupError
from commutator.telemetry import tracing

LEVEL_VARIABLE = "COMMUTATOR_LOG"
FORMAT_VARIABLE = "COMMUTATOR_LOG_FORMAT"
_LEVELS = ("debug", "info", "warning", "error")
_STALL_S = 1.0
_EMPTY_FIELD = re.compile(r" \w+=None(?= |$)", re.MULTILINE)
# A write of whole lines up to this size does not block a pipe that has room, and is not mixed with another process's.
_PIECE = re.compile(rf"(?s:.{{0,{select.PIPE_BUF - 1}}})\n|.*\n")


class Table(NamedTuple):
    """A record with one of these as `table` becomes a line for each row, which is much cheaper than a record each."""

    fields: tuple[str, ...]
    rows: list[tuple[object, ...]]


class _Plain(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        level = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        line = f"{self.formatTime(record, '%H:%M:%S')} {level}{record.message}"
        if (table := getattr(record, "table", None)) is None:
            return line
        template = line + "".join(f" {name}=%s" for name in table.fields)
        return _EMPTY_FIELD.sub("", "\n".join(map(template.__mod__, table.rows)))


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "pid": record.process,
            "message": record.getMessage(),
        }
        if table := getattr(record, "table", None):
            return "\n".join([json.dumps(entry | dict(zip(table.fields, row, strict=True))) for row in table.rows])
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

    def emit(self, record: logging.LogRecord) -> None:
        try:
            for piece in _PIECE.findall(self.format(record) + "\n"):
                # A stream that is no file has no descriptor, and never blocks.
                with suppress(OSError, ValueError):
                    self._stalled = not select.select((), (self.stream,), (), 0 if self._stalled else _STALL_S)[1]
                if not self._stalled:
                    self.stream.write(piece)
                    self.stream.flush()
        except Exception:
            self.handleError(record)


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
