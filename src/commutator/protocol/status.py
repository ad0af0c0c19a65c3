"""Defines the answer that a worker gives to `commutator status`."""

from msgspec import Struct

STATUS = "status"


class WorkerStatus(Struct):
    engine: str
    requests: int
    outcomes: dict[str, int]
    cached_blocks: int
    # These two are None for an engine that does not report them.
    used_blocks: int | None
    total_blocks: int | None
    # The engine is of a kind that sends KV events and has computed whole blocks, but no event has come.
    lacks_kv_events: bool
