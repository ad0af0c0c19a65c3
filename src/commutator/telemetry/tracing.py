"""OpenTelemetry spans, which are off unless an OTLP endpoint is set."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

from commutator.protocol.errors import RequestError, missing_extra

# This only labels log records, those of engines and libraries included.
request_id: ContextVar[str | None] = ContextVar("request_id", default=None)

_NOTHING = nullcontext()
_tracer: Any = None
_propagator: Any = None


def set_up() -> None:
    """Everything is configured by OpenTelemetry's own variables."""
    global _tracer, _propagator

    def setting(name: str) -> str:
        return os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or os.environ.get(f"OTEL_EXPORTER_OTLP_{name}", "")

    if not setting("ENDPOINT") or os.environ.get("OTEL_SDK_DISABLED", "").lower() == "true":
        return
    try:
        from opentelemetry.sdk.resources import Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        exporters: Any
        if setting("PROTOCOL") == "grpc":
            import opentelemetry.exporter.otlp.proto.grpc.trace_exporter as exporters
        else:
            import opentelemetry.exporter.otlp.proto.http.trace_exporter as exporters
    except ModuleNotFoundError as error:
        raise missing_extra("Sending traces to OTEL_EXPORTER_OTLP_ENDPOINT", "otel") from error
    provider = TracerProvider(
        resource=Resource.create({"service.name": os.environ.get("OTEL_SERVICE_NAME", "commutator")})
    )
    provider.add_span_processor(BatchSpanProcessor(exporters.OTLPSpanExporter()))
    _tracer, _propagator = provider.get_tracer("commutator"), TraceContextTextMapPropagator()


def is_on() -> bool:
    return _tracer is not None


def traceparent() -> str:
    """Returns W3C's header for the span that this task is in, or an empty string."""
    if _tracer is None:
        return ""
    carrier: dict[str, str] = {}
    _propagator.inject(carrier)
    return carrier.get("traceparent", "")


def span(name: str, parent: str, state: str = "") -> AbstractContextManager[Any]:
    """Opens a span for serving one request, or None when tracing is off. `parent` and `state` are W3C's headers."""
    return _NOTHING if _tracer is None else _span(name, {"traceparent": parent, "tracestate": state})


@contextmanager
def _span(name: str, carrier: dict[str, str]) -> Iterator[Any]:
    from opentelemetry.trace import SpanKind

    with _tracer.start_as_current_span(
        name, _propagator.extract(carrier), SpanKind.SERVER, record_exception=False, set_status_on_exception=False
    ) as current:
        try:
            yield current
        except Exception as error:
            mark_failed(current, error)
            raise


def mark_failed(current: Any, error: Exception) -> None:
    from opentelemetry.trace import StatusCode

    # The error's message is left out, since it may quote the prompt.
    current.set_attribute("error.type", error.fault.value if isinstance(error, RequestError) else "internal")
    current.set_status(StatusCode.ERROR)
