"""Writes one log line for each request."""

import asyncio
import logging
import time

from commutator.protocol.context import RequestContext
from commutator.telemetry.logs import Table

log = logging.getLogger("commutator.requests")

# Writing each line by itself would add a quarter to the cost of a short request.
_FLUSH_S = 0.05
_FIELDS = (
    "request_id", "client_request_id", "trace_id", "status", "outcome", "error_code", "route", "model", "tenant",
    "adapter", "worker", "queue_ms", "ttft_ms", "duration_ms", "prompt_tokens", "cached_tokens", "output_tokens",
    "migrations", "finish_reason",
)  # fmt: skip


class RequestLog:
    def __init__(self) -> None:
        self._rows: list[tuple[object, ...]] = []

    def add(self, context: RequestContext, route: str, status: int, outcome: str, error_code: str | None) -> None:
        """An error's message is left out, since it may quote the prompt."""
        if not self._rows:
            if not log.isEnabledFor(logging.INFO):
                return
            asyncio.get_running_loop().call_later(_FLUSH_S, self.flush)
        first_s, started_s = context.first_output_s, context.started_s
        self._rows.append(
            (
                context.id,
                context.client_id or None,
                context.traceparent[3:35] or None,
                status,
                outcome,
                error_code,
                route,
                context.model,
                context.tenant or None,
                context.adapter or None,
                context.worker or None,
                round(context.queue_s * 10_000) / 10,
                round((first_s - started_s) * 10_000) / 10 if first_s else None,
                round((time.monotonic() - started_s) * 10_000) / 10,
                context.prompt_tokens,
                context.cached_tokens,
                context.output_tokens,
                context.migrations,
                context.finish_reason or None,
            )
        )

    def flush(self) -> None:
        if rows := self._rows:
            self._rows = []
            log.info("A request ended.", extra={"table": Table(_FIELDS, rows)})
