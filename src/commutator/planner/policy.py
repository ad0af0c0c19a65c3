"""How many workers a pool needs: the requests in flight, over the number that a worker carries within the goals.

That number is learned from the latencies seen at each load, so no model or card has to be profiled.
"""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

TICK_S = 1.0
# The share of each latency that should be within its goal, and how near to the goal that may come.
_WITHIN = 0.93
_AIM = 0.85
# Evidence is weighed after this many latencies, or sooner if they are few.
_BATCH = 60
_BATCH_S = 15.0
_LEARNING = 0.25
# Latency is not in proportion to load, so one batch may suggest no more than these factors.
_MOST_GAIN, _MOST_LOSS = 1.6, 1.5
_SMOOTHING_S = 20.0
# A pool shrinks only to the most that it needed within this time.
_SETTLE_S = 120.0
# A need must be this far below a smaller size before the pool takes it.
_SLACK = 0.95


@dataclass(frozen=True)
class Goals:
    ttft_ms: int = 2000
    itl_ms: int = 50


class Size(NamedTuple):
    least: int
    most: int


class Reading(NamedTuple):
    workers: int
    # In flight or waiting, from every frontend.
    requests: float
    # Each latency since the last reading, over its goal. One list for each goal that this pool answers for.
    latencies: Sequence[Sequence[float]]


class Planner:
    def __init__(self, size: Size) -> None:
        self._size = size
        # None until there has been something to go by.
        self.desired: int | None = None
        self.per_worker: float | None = None
        self._requests = 0.0
        self._last_s: float | None = None
        self._needs: deque[tuple[float, int]] = deque()
        self._batch: list[Reading] = []

    def update(self, now_s: float, reading: Reading) -> int | None:
        """Call every TICK_S."""
        elapsed_s, self._last_s = TICK_S if self._last_s is None else now_s - self._last_s, now_s
        self._requests += (reading.requests - self._requests) * min(1.0, elapsed_s / _SMOOTHING_S)
        self._learn(reading)
        if self.desired is None:
            if not (reading.workers or reading.requests):
                return None
            self.desired = max(1, reading.workers)
            self._needs.append((now_s, self.desired))
        self._needs.append((now_s, self._need(reading, self.desired)))
        while self._needs[0][0] < now_s - _SETTLE_S:
            self._needs.popleft()
        self.desired = min(self._size.most, max(self._size.least, *(need for _, need in self._needs)))
        return self.desired

    def _need(self, reading: Reading, desired: int) -> int:
        busy = reading.requests > 0 or any(reading.latencies)
        if not reading.workers:
            # Workers that should be there and cannot be seen are missing data, and no sign of idleness.
            return max(desired, busy)
        if not busy and self._requests < 0.1:
            return 0
        if self.per_worker is None:
            return max(1, min(desired, reading.workers))
        need = self._requests / self.per_worker
        # A queue makes the count of requests grow without bound, far beyond the workers that would clear it.
        return max(1, min(math.ceil(need if need > desired else min(desired, need / _SLACK)), 2 * reading.workers))

    def _learn(self, reading: Reading) -> None:
        if not reading.workers:
            return
        self._batch.append(reading)
        goals = zip(*(one.latencies for one in self._batch), strict=True)
        by_goal = [sorted(chain.from_iterable(parts)) for parts in goals]
        count = max(map(len, by_goal), default=0)
        if count < _BATCH and len(self._batch) * TICK_S < _BATCH_S:
            return
        load = sum(one.requests / one.workers for one in self._batch) / len(self._batch)
        self._batch.clear()
        if not count:
            return
        pressure = max(values[int(_WITHIN * len(values))] for values in by_goal if values) / _AIM
        # A request that is too slow with a worker to itself is not helped by more workers.
        estimate = max(1.0, load / min(_MOST_LOSS, max(1 / _MOST_GAIN, pressure)))
        if self.per_worker is None:
            self.per_worker = estimate
        # Good latency at a light load says nothing against a higher limit, nor bad latency at a heavy one for it.
        elif (pressure > 1) == (estimate < self.per_worker):
            self.per_worker *= (estimate / self.per_worker) ** (_LEARNING * min(1.0, 2 * count / _BATCH + 0.2))
