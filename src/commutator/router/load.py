"""The work that a router has sent to each target."""

from bisect import bisect_left
from dataclasses import dataclass, field

from commutator.router.index import Target


@dataclass(eq=False, slots=True)
class Ticket:
    """One request, from its arrival at the router to its end."""

    prompt_tokens: int
    hashes: list[int]
    # Set once a target is chosen.
    load: "Load | None" = field(default=None, init=False)
    new_tokens: int = field(default=0, init=False)


@dataclass(eq=False, slots=True)
class Load:
    target: Target
    max_requests: int | None
    requests: int = 0
    # Prompt tokens sent here and not yet computed.
    queued_tokens: int = 0
    prefilling: set[Ticket] = field(default_factory=set)
    # The number of the last choice that fell on this target.
    last_choice: int = 0

    @property
    def full(self) -> bool:
        return self.max_requests is not None and self.requests >= self.max_requests

    def expected_overlap(self, hashes: list[int], cached_blocks: int) -> int:
        """A prefix that is being computed here counts as cached, though no event has said so yet."""
        overlap = cached_blocks
        for ticket in self.prefilling:
            other = ticket.hashes
            shortest = min(len(hashes), len(other))
            if overlap < shortest and hashes[overlap] == other[overlap]:
                overlap = _common_prefix(hashes, other, overlap, shortest)
        return overlap


def _common_prefix(first: list[int], second: list[int], low: int, high: int) -> int:
    # Chained hashes never agree again once they differ, so the first difference can be found by bisection.
    return bisect_left(range(high), True, low, key=lambda index: first[index] != second[index])
