"""The work that has been sent to each target."""

from bisect import bisect_left
from dataclasses import dataclass, field

from msgspec import Struct

from commutator.protocol.messages import Reserved
from commutator.router.index import Target


class Ticket(Struct, eq=False):
    """One request, from its arrival at the router to its end."""

    prompt_tokens: int
    hashes: list[int]
    # Set once a target is chosen.
    load: "Load | None" = None
    new_tokens: int = 0
    # On the target that had most of it cached, for those who ask why it went where it did.
    fewest_new_tokens: int = 0
    # It has to wait there for a place in the batch.
    waits: bool = False
    # Set with the first output: its time, and the context that the target held then.
    decoding: tuple[float, int] | None = None
    # A prefill worker computes its new tokens.
    remote: bool = False

    @property
    def queued_tokens(self) -> int:
        return 0 if self.remote else self.new_tokens


@dataclass(eq=False, slots=True)
class Load:
    target: Target
    max_requests: int | None
    # By this router, and by all others as the worker last reported.
    own: Reserved = field(default_factory=Reserved)
    others: Reserved = field(default_factory=Reserved)
    prefilling: set[Ticket] = field(default_factory=set)
    # When it started on the prompts that are queued now.
    queue_started_s: float = 0.0
    # Set when it refuses a request for overload.
    resting_until_s: float = float("-inf")
    # The number of the last choice that fell on this target.
    last_choice: int = 0

    @property
    def requests(self) -> int:
        return self.own.requests + self.others.requests

    @property
    def waiting(self) -> int:
        return self.own.waiting + self.others.waiting

    @property
    def queued_tokens(self) -> int:
        return self.own.queued_tokens + self.others.queued_tokens

    @property
    def context_tokens(self) -> int:
        return self.own.context_tokens + self.others.context_tokens

    @property
    def full(self) -> bool:
        """Of our own requests. A router that waited for another's to end would always hear of the free place last."""
        return self.max_requests is not None and self.own.requests >= self.max_requests

    def prefill_elsewhere(self, ticket: Ticket, remote: bool) -> None:
        self.own.queued_tokens -= ticket.queued_tokens
        ticket.remote = remote
        self.own.queued_tokens += ticket.queued_tokens

    def expected_overlap(self, hashes: list[int], cached_blocks: int) -> int:
        """A prefix that is being computed here counts as cached, though no event has said so yet."""
        overlap = cached_blocks
        for ticket in self.prefilling:
            other = ticket.hashes
            if len(hashes) > overlap < len(other) and hashes[overlap] == other[overlap] and not ticket.remote:
                overlap = _common_prefix(hashes, other, overlap, min(len(hashes), len(other)))
        return overlap


def _common_prefix(first: list[int], second: list[int], low: int, high: int) -> int:
    # Chained hashes never agree again once they differ, so the first difference can be found by bisection.
    return bisect_left(range(high), True, low, key=lambda index: first[index] != second[index])
