"""Decides, for each request, whether a prefill worker should compute its prompt."""

from enum import StrEnum

from commutator.router.cost import LEAST_TIMED_TOKENS
from commutator.router.load import Ticket
from commutator.router.router import Router

# The calls and the extra step that a split takes, however short the prompt.
_OVERHEAD_S = 0.01
# What a second of prefill costs each answer that it pauses. Chosen in the simulator.
_PAUSE = 0.25
_MEMORY = 32


class SplitMode(StrEnum):
    AUTO = "auto"
    ALWAYS = "always"


class Splitter:
    def __init__(self, prefill: Router) -> None:
        self._prefill = prefill
        # A guess, which the first transfers replace.
        self._moved_tokens, self._moved_s = 1000.0, 0.005

    def split(self, ticket: Ticket, mode: SplitMode, now_s: float) -> Ticket | None:
        """`ticket` is reserved on a decode worker. Returns one reserved on a prefill worker, if that is to be used."""
        prefill, here = self._prefill, ticket.load
        if here is None or not prefill.loads:
            return None
        errand = Ticket(ticket.prompt_tokens, ticket.hashes)
        there, new_tokens = prefill.choose(errand, prefill.rested(now_s), now_s)
        if mode is SplitMode.AUTO:
            # The prefill pool's rate stands for both sides, since a decode worker may never see a long prompt.
            token_s = prefill.costs.token_s
            paused = here.requests - here.waiting
            # Its own tokens are among those queued.
            local_s = (here.queued_tokens + ticket.new_tokens * _PAUSE * paused) * token_s
            remote_s = (there.queued_tokens + new_tokens) * token_s + _OVERHEAD_S
            if there.full or remote_s >= local_s:
                return None
            if remote_s + ticket.new_tokens * self._moved_s / self._moved_tokens >= local_s:
                # One slow transfer must not end all splitting, after which nothing would correct it.
                self._moved_s *= 1 - 1 / _MEMORY
                return None
        prefill.book(errand, there, new_tokens, now_s)
        here.prefill_elsewhere(ticket, True)
        return errand

    def moved(self, tokens: int, took_s: float) -> None:
        """From the end of a prefill to the first token."""
        if tokens >= LEAST_TIMED_TOKENS:
            self._moved_tokens += tokens - self._moved_tokens / _MEMORY
            self._moved_s += max(0.0, took_s - _OVERHEAD_S) - self._moved_s / _MEMORY
