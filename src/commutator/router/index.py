"""Which targets hold which prefixes, as far as their KV events have told us."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from commutator.protocol.messages import KvEvents


class Target(NamedTuple):
    """One KV cache: an instance, and a data-parallel rank within it."""

    instance: int
    rank: int = 0


@dataclass(slots=True)
class _Feed:
    bit: int
    epoch: int
    sequence: int


class PrefixIndex:
    """A hash stands for its whole prefix, so no tree is needed: each maps to a bit mask of its holders."""

    def __init__(self) -> None:
        self._holders: dict[int, int] = {}
        self._feeds: dict[Target, _Feed] = {}
        self._target_of_bit: dict[int, Target] = {}

    def __len__(self) -> int:
        return len(self._holders)

    def apply(self, target: Target, events: KvEvents) -> bool:
        """False means that events were lost: the target counts as empty until it sends a reset."""
        feed = self._feeds.get(target)
        if feed and feed.epoch == events.epoch and events.sequence <= feed.sequence:
            return True
        if events.reset:
            self.forget(target)
            used = sum(self._target_of_bit)
            lowest_free_bit = ~used & (used + 1)
            feed = self._feeds[target] = _Feed(lowest_free_bit, events.epoch, events.sequence)
            self._target_of_bit[feed.bit] = target
        elif feed is None or feed.epoch != events.epoch or events.sequence != feed.sequence + 1:
            self.forget(target)
            return False
        feed.sequence = events.sequence
        self._remove(feed.bit, events.removed)
        holders, bit = self._holders, feed.bit
        for block_hash in events.stored:
            others = holders.get(block_hash)
            holders[block_hash] = others | bit if others else bit
        return True

    def forget(self, target: Target) -> None:
        if feed := self._feeds.pop(target, None):
            del self._target_of_bit[feed.bit]
            self._remove(feed.bit, [block_hash for block_hash, mask in self._holders.items() if mask & feed.bit])

    def overlaps(self, hashes: Iterable[int]) -> dict[Target, int]:
        """How many leading blocks each target holds. Targets that hold none are left out."""
        result: dict[Target, int] = {}
        holders = self._holders
        matching = sum(self._target_of_bit)
        depth = 0
        for block_hash in hashes:
            still_matching = matching & holders.get(block_hash, 0)
            if still_matching != matching:
                self._report(matching ^ still_matching, depth, result)
                matching = still_matching
            if not matching:
                break
            depth += 1
        self._report(matching, depth, result)
        return result

    def _report(self, mask: int, depth: int, result: dict[Target, int]) -> None:
        while mask and depth:
            bit = mask & -mask
            result[self._target_of_bit[bit]] = depth
            mask ^= bit

    def _remove(self, bit: int, hashes: list[int]) -> None:
        holders = self._holders
        for block_hash in hashes:
            if others := holders.get(block_hash, 0) & ~bit:
                holders[block_hash] = others
            else:
                holders.pop(block_hash, None)
