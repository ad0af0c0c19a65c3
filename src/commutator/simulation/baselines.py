"""Published routing rules, to compare ours with. Like their originals, they see KV events and their own load."""

from bisect import bisect_left
from collections import Counter, defaultdict

from commutator.router.load import Load, Ticket
from commutator.router.router import Router, RouterMode


class _Baseline(Router):
    def __init__(self, block_size: int, seed: int) -> None:
        # A mode that never holds a request back.
        super().__init__(RouterMode.RANDOM, block_size, seed)

    def choose(self, ticket: Ticket, loads: list[Load], now_s: float) -> tuple[Load, int]:
        cached = self.index.overlaps(ticket.hashes)
        options = [(load, ticket.prompt_tokens - cached.get(load.target, 0) * self.block_size) for load in loads]
        self._random.shuffle(options)
        return self.pick(ticket, options)

    def pick(self, ticket: Ticket, options: list[tuple[Load, int]]) -> tuple[Load, int]:
        """Each option is a worker and the tokens that it would have to compute."""
        raise NotImplementedError


class LMetric(_Baseline):
    """arXiv 2603.15202."""

    def pick(self, ticket: Ticket, options: list[tuple[Load, int]]) -> tuple[Load, int]:
        return min(options, key=lambda option: (option[0].queued_tokens + option[1]) * (option[0].requests + 1))


class TwoTier(_Baseline):
    """SGLang's rule, which is an option in Dynamo."""

    def pick(self, ticket: Ticket, options: list[tuple[Load, int]]) -> tuple[Load, int]:
        idlest = min(options, key=lambda option: option[0].requests)
        fewest, most = idlest[0].requests, max(load.requests for load, _ in options)
        if most - fewest > 32 and most > 1.1 * fewest:
            return idlest
        warmest = min(options, key=lambda option: (option[1], option[0].requests))
        return warmest if warmest[1] < ticket.prompt_tokens / 2 else idlest


class Dynamo(_Baseline):
    """Dynamo's default: the blocks to prefill there, plus the distinct blocks that would be in use."""

    def __init__(self, block_size: int, seed: int) -> None:
        super().__init__(block_size, seed)
        self._active: defaultdict[Load, Counter[int]] = defaultdict(Counter)

    def pick(self, ticket: Ticket, options: list[tuple[Load, int]]) -> tuple[Load, int]:
        def cost(option: tuple[Load, int]) -> float:
            load, new_tokens = option
            active = self._active[load]
            shared = bisect_left(ticket.hashes, True, key=lambda block: block not in active)
            return (load.queued_tokens + new_tokens) / self.block_size + len(active) + len(ticket.hashes) - shared

        choice = min(options, key=cost)
        self._active[choice[0]].update(ticket.hashes)
        return choice

    def finish(self, ticket: Ticket, now_s: float) -> None:
        if ticket.load:
            active = self._active[ticket.load]
            for block in ticket.hashes:
                if (holders := active.pop(block)) > 1:
                    active[block] = holders - 1
        super().finish(ticket, now_s)


BASELINES = {"dynamo": Dynamo, "two-tier": TwoTier, "lmetric": LMetric}
MODES = (*(mode.value for mode in RouterMode), *BASELINES)


def make_router(mode: str, block_size: int, seed: int) -> Router:
    return BASELINES[mode](block_size, seed) if mode in BASELINES else Router(RouterMode(mode), block_size, seed)
