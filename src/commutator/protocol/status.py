"""What a worker says of itself when it is asked."""

from msgspec import Struct

STATUS = "status"


class WorkerStatus(Struct):
    engine: str
    requests: int
    outcomes: dict[str, int]
    cached_blocks: int
    # None where the engine does not say.
    used_blocks: int | None
    total_blocks: int | None
    # It has computed whole blocks, and has reported none.
    lacks_kv_events: bool
