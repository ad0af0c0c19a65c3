"""Chooses a target for each request, and books the load at that moment."""

import math
from collections import OrderedDict
from enum import StrEnum
from random import Random

from commutator.protocol.messages import Reserved
from commutator.router.cost import LEAST_TIMED_TOKENS, CostModel
from commutator.router.index import PrefixIndex, Target
from commutator.router.load import Load, Ticket

# A target that refuses at once has no load, and would otherwise draw every request.
_REST_S = 1.0


class RouterMode(StrEnum):
    KV = "kv"
    ROUND_ROBIN = "round-robin"
    RANDOM = "random"
    LEAST_LOADED = "least-loaded"


class Router:
    """Routes over targets that serve the same card in the same role. It has no clock, and is told the time.

    A choice may be put off: call `assign` after each `submit`, `finish` and `add_target`.
    """

    def __init__(self, mode: RouterMode, block_size: int, seed: int | None = None) -> None:
        self.mode = mode
        self._holds = mode in (RouterMode.KV, RouterMode.LEAST_LOADED)
        self.block_size = block_size
        self.index = PrefixIndex()
        self.loads: dict[Target, Load] = {}
        self.costs = CostModel()
        self._random = Random(seed)
        self._held: OrderedDict[Ticket, None] = OrderedDict()
        self._choices = 0

    def add_target(self, target: Target, max_requests: int | None = None) -> None:
        self.loads[target] = Load(target, max_requests)

    def remove_target(self, target: Target) -> None:
        del self.loads[target]
        self.index.forget(target)

    def report(self, target: Target, others: Reserved, now_s: float) -> None:
        """What other routers have on a target."""
        if load := self.loads.get(target):
            if not load.waiting or others.waiting < load.others.waiting:
                load.queue_started_s = now_s
            load.others = others

    def submit(self, ticket: Ticket, *, first: bool = False) -> None:
        self._held[ticket] = None
        self._held.move_to_end(ticket, last=not first)

    def assign(self, now_s: float) -> list[Ticket]:
        """The held tickets that get a target now, oldest first."""
        assigned = []
        while self._held and (loads := self._candidates(now_s)):
            ticket, _ = self._held.popitem(last=False)
            self.book(ticket, *self.choose(ticket, loads, now_s), now_s)
            assigned.append(ticket)
        return assigned

    def prefilled(self, ticket: Ticket, now_s: float) -> None:
        """The request's first output has arrived."""
        load = ticket.load
        if load and ticket in load.prefilling:
            if ticket.queued_tokens >= LEAST_TIMED_TOKENS:
                if not ticket.waits:
                    self.costs.prefilled(ticket.new_tokens, now_s - load.queue_started_s)
                load.queue_started_s = now_s
            ticket.decoding = (now_s, load.context_tokens)
            load.prefilling.remove(ticket)
            load.own.prefilled(ticket.queued_tokens)

    def refused(self, ticket: Ticket, now_s: float) -> bool:
        """Its target is overloaded. Returns whether it is worth sending to another."""
        if ticket.load is None or ticket.decoding:
            return False
        ticket.load.resting_until_s = now_s + _REST_S
        return any(load.resting_until_s <= now_s for load in self.loads.values())

    def finish(self, ticket: Ticket, now_s: float) -> None:
        """The request has ended, in whatever way, held or not."""
        self._held.pop(ticket, None)
        if load := ticket.load:
            if ticket.decoding:
                since_s, context_tokens = ticket.decoding
                context = (context_tokens + load.context_tokens) / 2
                self.costs.answered(ticket.prompt_tokens, now_s - since_s, load.requests, context)
            else:
                load.prefilling.remove(ticket)
                load.own.prefilled(ticket.queued_tokens)
            load.own.ended(ticket.prompt_tokens)
            ticket.load = ticket.decoding = None

    def choose(self, ticket: Ticket, loads: list[Load], now_s: float) -> tuple[Load, int]:
        """A target and the tokens that it will have to compute. Ties go to the one chosen longest ago."""
        match self.mode:
            case RouterMode.KV:
                return self._cheapest(ticket, loads, now_s)
            case RouterMode.LEAST_LOADED:
                chosen = min(loads, key=lambda load: (load.full, load.requests, load.last_choice))
            case RouterMode.ROUND_ROBIN:
                chosen = min(loads, key=lambda load: load.last_choice)
            case RouterMode.RANDOM:
                chosen = self._random.choice(loads)
        return chosen, ticket.prompt_tokens

    def rested(self, now_s: float) -> list[Load]:
        return [load for load in self.loads.values() if load.resting_until_s <= now_s] or list(self.loads.values())

    def _candidates(self, now_s: float) -> list[Load]:
        loads = self.rested(now_s)
        if self._holds:
            for load in loads:
                if not load.full:
                    return loads
            # Waiting here, a request can take the first place that comes free anywhere.
            return []
        return loads

    def _cheapest(self, ticket: Ticket, loads: list[Load], now_s: float) -> tuple[Load, int]:
        hashes, prompt_tokens, size = ticket.hashes, ticket.prompt_tokens, self.block_size
        cached, cost_s = self.index.overlaps(hashes), self.costs.cost_s
        # An engine always computes the last token, for its logits.
        most = max(0, prompt_tokens - 1) // size
        best, least, fewest = (loads[0], prompt_tokens), (math.inf, 0), prompt_tokens
        for load in loads:
            overlap = load.expected_overlap(hashes, cached.get(load.target, 0))
            new_tokens = prompt_tokens - (overlap if overlap < most else most) * size
            if (rank := (cost_s(load, new_tokens, now_s), load.last_choice)) < least:
                best, least = (load, new_tokens), rank
            if new_tokens < fewest:
                fewest = new_tokens
        ticket.fewest_new_tokens = fewest
        return best

    def book(self, ticket: Ticket, load: Load, new_tokens: int, now_s: float) -> None:
        self._choices += 1
        ticket.load = load
        ticket.new_tokens = new_tokens
        ticket.remote = False
        ticket.waits = load.max_requests is not None and load.requests >= load.max_requests
        if not load.waiting:
            load.queue_started_s = now_s
        load.last_choice = self._choices
        load.own.started(ticket.prompt_tokens, new_tokens)
        load.prefilling.add(ticket)
