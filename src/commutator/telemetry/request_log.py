"""Writes one log line for each request."""

import asyncio
import contextvars
import logging
import time

from commutator.protocol.context import RequestContext

log = logging.getLogger("commutator.requests")

# Writing each line by itself would add a quarter to the cost of a short request.
_FLUSH_S = 0.05


class RequestLog:
    def __init__(self) -> None:
        self._ended: list[tuple[RequestContext, float, str, int, str, str | None]] = []

    def add(self, context: RequestContext, route: str, status: int, outcome: str, error_code: str | None) -> None:
        """An error's message is left out, since it may quote the prompt."""
        if log.isEnabledFor(logging.INFO):
            if not self._ended:
                # An empty context keeps this request's id and trace off the lines of the others.
                asyncio.get_running_loop().call_later(_FLUSH_S, self.flush, context=contextvars.Context())
            self._ended.append((context, time.monotonic(), route, status, outcome, error_code))

    def flush(self) -> None:
        ended, self._ended = self._ended, []
        for context, ended_s, route, status, outcome, error_code in ended:
            first_s, started_s = context.first_output_s, context.started_s
            fields = {
                "request_id": context.id,
                "client_request_id": context.client_id or None,
                "trace_id": context.traceparent[3:35] or None,
                "status": status,
                "outcome": outcome,
                "error_code": error_code,
                "route": route,
                "model": context.model,
                "tenant": context.tenant or None,
                "adapter": context.adapter or None,
                "worker": context.worker or None,
                "queue_ms": round(context.queue_s * 1000, 1),
                "ttft_ms": round((first_s - started_s) * 1000, 1) if first_s else None,
                "duration_ms": round((ended_s - started_s) * 1000, 1),
                "prompt_tokens": context.prompt_tokens,
                "cached_tokens": context.cached_tokens,
                "output_tokens": context.output_tokens,
                "migrations": context.migrations,
                "finish_reason": context.finish_reason or None,
            }
            log.info("A request ended.", extra={"fields": fields, "more_follow": context is not ended[-1][0]})
