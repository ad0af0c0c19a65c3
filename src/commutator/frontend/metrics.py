"""`/metrics`. Everything is read when it is scraped, so that requests pay only for plain counters."""

from collections.abc import Iterator

from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily
from prometheus_client.registry import Collector

from commutator.pipeline.catalog import Catalog

_PREFIX = "commutator_router_"
_HITS = {
    "prompt_tokens": "Of the requests whose engine reported its cache hit",
    "predicted_cached_tokens": "Of those, the tokens that the router expected to be cached",
    "cached_tokens": "Of those, the tokens that were cached",
    "mispredicted_tokens": "The sum of each request's difference between the two",
}


class _Frontend(Collector):
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog

    def collect(self) -> Iterator[Metric]:
        for name, meaning in _HITS.items():
            family = CounterMetricFamily(_PREFIX + name, meaning, labels=["model"])
            for model, hits in self._catalog.hits.items():
                family.add_metric([model], getattr(hits, name))
            yield family


def metrics_page(catalog: Catalog) -> tuple[bytes, bytes]:
    """Its content type and its body."""
    registry = CollectorRegistry()
    registry.register(_Frontend(catalog))
    return CONTENT_TYPE_LATEST.encode(), generate_latest(registry)
