"""Holds the options of `in=http` apart from the server, so that a worker need not import uvicorn."""

from dataclasses import dataclass, field

from commutator.planner.policy import Goals


@dataclass(frozen=True)
class HttpInput:
    host: str
    port: int
    api_key: str | None = field(default=None, repr=False)
    tls_certificate: str | None = None
    tls_key: str | None = None
    processes: int = 1
    dynamo_metrics: bool = False
    goals: Goals = field(default_factory=Goals)
