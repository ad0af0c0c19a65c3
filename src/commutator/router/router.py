"""Chooses a target for each request, and books the load at that moment."""

from collections import OrderedDict
from enum import StrEnum
from random import Random

from commutator.router.cost import kv_cost
from commutator.router.index import PrefixIndex, Target
from commutator.router.load import Load, Ticket


class RouterMode(StrEnum):
    KV = "kv"
    ROUND_ROBIN = "round-robin"
    RANDOM = "random"
    LEAST_LOADED = "least-loaded"


class Router:
    """Routes over targets that serve the same card in the same role.

    A choice may be put off: call `assign` after each `submit`, `finish` and `add_target`.
    """

    def __init__(self, mode: RouterMode, block_size: int, seed: int | None = None) -> None:
        self.mode = mode
        self.index = PrefixIndex()
        self.loads: dict[Target, Load] = {}
        self._block_size = block_size
        self._random = Random(seed)
        self._held: OrderedDict[Ticket, None] = OrderedDict()
        self._choices = 0

    def add_target(self, target: Target, max_requests: int | None = None) -> None:
        self.loads[target] = Load(target, max_requests)

    def remove_target(self, target: Target) -> None:
        del self.loads[target]
        self.index.forget(target)

    def submit(self, ticket: Ticket, *, first: bool = False) -> None:
        self._held[ticket] = None
        self._held.move_to_end(ticket, last=not first)

    def assign(self) -> list[Ticket]:
        """The held tickets that get a target now, oldest first."""
        assigned = []
        while self._held:
            ticket = next(iter(self._held))
            choice = self._choose(ticket)
            if choice is None:
                break
            del self._held[ticket]
            self._book(ticket, *choice)
            assigned.append(ticket)
        return assigned

    def prefilled(self, ticket: Ticket) -> None:
        """The request's first output has arrived."""
        load = ticket.load
        if load and ticket in load.prefilling:
            load.prefilling.remove(ticket)
            load.queued_tokens -= ticket.new_tokens

    def finish(self, ticket: Ticket) -> None:
        """The request has ended, in whatever way, held or not."""
        self._held.pop(ticket, None)
        self.prefilled(ticket)
        if ticket.load:
            ticket.load.requests -= 1
            ticket.load = None

    def _choose(self, ticket: Ticket) -> tuple[Load, int] | None:
        """A target and the tokens that it will have to compute. Ties go to the one chosen longest ago."""
        loads = list(self.loads.values())
        if self.mode in (RouterMode.KV, RouterMode.LEAST_LOADED):
            # Waiting here, a request can take the first place that comes free anywhere.
            loads = [load for load in loads if not load.full]
        if not loads:
            return None
        match self.mode:
            case RouterMode.KV:
                return self._cheapest(ticket, loads)
            case RouterMode.LEAST_LOADED:
                chosen = min(loads, key=lambda load: (load.requests, load.last_choice))
            case RouterMode.ROUND_ROBIN:
                chosen = min(loads, key=lambda load: load.last_choice)
            case RouterMode.RANDOM:
                chosen = self._random.choice(loads)
        return chosen, ticket.prompt_tokens

    def _cheapest(self, ticket: Ticket, loads: list[Load]) -> tuple[Load, int]:
        cached = self.index.overlaps(ticket.hashes)
        options = []
        for load in loads:
            overlap = load.expected_overlap(ticket.hashes, cached.get(load.target, 0))
            options.append((load, ticket.prompt_tokens - overlap * self._block_size))
        return min(options, key=lambda option: (kv_cost(*option), option[0].last_choice))

    def _book(self, ticket: Ticket, load: Load, new_tokens: int) -> None:
        self._choices += 1
        ticket.load = load
        ticket.new_tokens = new_tokens
        load.last_choice = self._choices
        load.requests += 1
        load.queued_tokens += new_tokens
        load.prefilling.add(ticket)
