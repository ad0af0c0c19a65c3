"""Prometheus pages that are built when they are scraped, so that requests pay only for plain counters."""

from collections.abc import Iterator, Mapping
from itertools import accumulate

from prometheus_client import CONTENT_TYPE_LATEST, Metric, generate_latest
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from commutator.telemetry.histogram import Histogram

CONTENT_TYPE = CONTENT_TYPE_LATEST


class Page(Collector):
    def __init__(self) -> None:
        self._families: dict[str, Metric] = {}

    def add(self, name: str, meaning: str, value: float | Histogram, labels: Mapping[str, str] | None = None) -> None:
        """A number is a counter if its name ends in `_total`, and otherwise a gauge."""
        kind = "histogram" if isinstance(value, Histogram) else "counter" if name.endswith("_total") else "gauge"
        if name not in self._families:
            self._families[name] = Metric(name.removesuffix("_total"), meaning, kind)
        add, labels = self._families[name].add_sample, dict(labels or {})
        if not isinstance(value, Histogram):
            add(name, labels, value)
            return
        counts = list(accumulate(value.counts))
        for bound, count in zip((*value.bounds, float("inf")), counts, strict=True):
            add(f"{name}_bucket", {**labels, "le": floatToGoString(bound)}, count)  # type: ignore[no-untyped-call]
        add(f"{name}_count", labels, counts[-1])
        add(f"{name}_sum", labels, value.total)

    def collect(self) -> Iterator[Metric]:
        yield from self._families.values()

    def render(self) -> bytes:
        return generate_latest(self)
