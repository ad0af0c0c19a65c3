"""Published routing rules, to compare ours with. Like their originals, they see KV events and their own load."""

from bisect import bisect_left
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from commutator.router.load import Load, QueuedRequest
from commutator.router.policies import POLICIES, Policy


class _Baseline(Policy):
    def choose(self, request: QueuedRequest, loads: list[Load], now_s: float) -> tuple[Load, int]:
        cached = self.index.overlaps(request.hashes)
        options = [(load, request.prompt_tokens - cached.get(load.target, 0) * self.block_size) for load in loads]
        self.random.shuffle(options)
        return self.pick(request, options)

    def pick(self, request: QueuedRequest, options: list[tuple[Load, int]]) -> tuple[Load, int]:
        """Each option is a worker and the tokens that it would have to compute."""
        raise NotImplementedError


class LMetric(_Baseline):
    """This is the rule of arXiv 2603.15202."""

    def pick(self, request: QueuedRequest, options: list[tuple[Load, int]]) -> tuple[Load, int]:
        return min(options, key=lambda option: (option[0].queued_tokens + option[1]) * (option[0].requests + 1))


class TwoTier(_Baseline):
    """This is SGLang's rule, which is an option in Dynamo."""

    def pick(self, request: QueuedRequest, options: list[tuple[Load, int]]) -> tuple[Load, int]:
        idlest = min(options, key=lambda option: option[0].requests)
        fewest, most = idlest[0].requests, max(load.requests for load, _ in options)
        if most - fewest > 32 and most > 1.1 * fewest:
            return idlest
        warmest = min(options, key=lambda option: (option[1], option[0].requests))
        return warmest if warmest[1] < request.prompt_tokens / 2 else idlest


@dataclass
class Dynamo(_Baseline):
    """Dynamo's default counts the blocks to prefill there, plus the distinct blocks that would be in use."""

    _active: defaultdict[Load, Counter[int]] = field(default_factory=lambda: defaultdict(Counter))

    def pick(self, request: QueuedRequest, options: list[tuple[Load, int]]) -> tuple[Load, int]:
        def cost(option: tuple[Load, int]) -> float:
            load, new_tokens = option
            active = self._active[load]
            shared = bisect_left(request.hashes, True, key=lambda block: block not in active)
            return (load.queued_tokens + new_tokens) / self.block_size + len(active) + len(request.hashes) - shared

        choice = min(options, key=cost)
        self._active[choice[0]].update(request.hashes)
        return choice

    def finished(self, request: QueuedRequest) -> None:
        if request.load:
            active = self._active[request.load]
            for block in request.hashes:
                if (holders := active.pop(block)) > 1:
                    active[block] = holders - 1


BASELINES: dict[str, type[Policy]] = {"dynamo": Dynamo, "two-tier": TwoTier, "lmetric": LMetric}
MODES = {str(mode): policy for mode, policy in (POLICIES | BASELINES).items()}
