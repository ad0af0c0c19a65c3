"""The options of `in=http`. Apart from the server, so that a worker does not import that."""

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
