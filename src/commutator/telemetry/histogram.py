"""Counts by size, cheap enough to keep for every request."""

from bisect import bisect_left
from typing import ClassVar

from msgspec import Struct


class Histogram(Struct):
    bounds: ClassVar[tuple[float, ...]]
    # There is one count for each bound, and one for what lies beyond the last.
    counts: list[int] = []
    total: float = 0.0

    def __post_init__(self) -> None:
        self.counts = self.counts or [0] * (len(self.bounds) + 1)

    def add(self, value: float, times: int = 1) -> None:
        self.counts[bisect_left(self.bounds, value)] += times
        self.total += value * times


class Seconds(Histogram):
    bounds = (
        0.001, 0.0025, 0.005, 0.01, 0.015, 0.025, 0.035, 0.05, 0.075, 0.1, 0.15,
        0.25, 0.5, 1, 2, 4, 8, 15, 30, 60, 120, 300,
    )  # fmt: skip


class Tokens(Histogram):
    bounds = tuple(2**power for power in range(4, 21))
