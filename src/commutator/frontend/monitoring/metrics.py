"""`/metrics`. A label's values are the names of served models, or come from a fixed list."""

from collections import Counter

from commutator.frontend.monitoring.siblings import Snapshot
from commutator.pipeline.catalog import Catalog
from commutator.pipeline.observer import Totals
from commutator.telemetry.prometheus import Page

_OURS, _THEIRS = "commutator_frontend_", "dynamo_frontend_"
_HITS = {
    "prompt_tokens": "Of the requests whose engine reported its cache hit",
    "predicted_cached_tokens": "Of those, the tokens that the router expected to be cached",
    "cached_tokens": "Of those, the tokens that were cached",
    "mispredicted_tokens": "The sum of each request's difference between the two",
}
# A field of Totals, our name for it, Dynamo's, and its meaning.
_FIELDS = (
    ("first_token", "time_to_first_token_seconds", "time_to_first_token_seconds", "From a request's arrival"),
    ("between_tokens", "inter_token_latency_seconds", "inter_token_latency_seconds", "Each answer's mean, by token"),
    ("duration", "request_duration_seconds", "request_duration_seconds", "Of requests that had output"),
    ("queue", "queue_seconds", "", "The wait for a worker with room"),
    ("prompts", "prompt_tokens", "input_sequence_tokens", "The length of each prompt"),
    ("answers", "answer_tokens", "output_sequence_tokens", "The length of each answer"),
    ("output_tokens", "output_tokens_total", "output_tokens_total", "Those of unfinished answers included"),
    ("migrations", "migrations_total", "model_migration_total", "Moves to another worker"),
    ("in_flight", "requests_in_flight", "inflight_requests", "Requests that have not ended"),
    ("waiting", "requests_waiting", "queued_requests", "Requests that have no output yet"),
)  # fmt: skip
_DYNAMO_ERRORS = {"ok": "", "invalid_request": "validation", "too_large": "validation", "overloaded": "overload"}
_DYNAMO_ROUTES = {"/v1/messages": "anthropic_messages"}


def metrics_page(catalog: Catalog, snapshots: list[Snapshot], *, several: bool, dynamo_names: bool) -> bytes:
    page = Page()
    for snapshot in snapshots:
        # Kept apart, since a sum would fall when one process restarts, and be read as a reset of them all.
        process = {"process": str(snapshot.process)} if several else {}
        for model, totals in snapshot.totals.items():
            _add_totals(page, totals, {"model": model, **process})
            if dynamo_names:
                _add_as_dynamo(page, totals, {"model": model, **process})
        for outcome, count in snapshot.splits.items():
            meaning = "Prompts that a prefill worker could have taken"
            page.add(_OURS + "splits_total", meaning, count, {"outcome": outcome, **process})
        for (model, role), count in snapshot.desired.items():
            meaning = "The workers that would meet the latency goals"
            page.add("commutator_planner_desired_workers", meaning, count, {"model": model, "role": role})
    for model in filter(None, catalog.observer.models):
        for role, pools in zip(("decode", "prefill"), catalog.pools_of(model), strict=True):
            count = sum(pool.size for pool in pools)
            page.add(_OURS + "workers", "Those that can be reached", count, {"model": model, "role": role})
    for model, offers in catalog.models.items() if dynamo_names else ():
        if tokens := offers[0].card.tokens:
            page.add(_THEIRS + "model_context_length", "In tokens", tokens.context_length, {"model": model})
            page.add(_THEIRS + "model_kv_cache_block_size", "In tokens", tokens.block_size, {"model": model})
    return page.render()


def _add_totals(page: Page, totals: Totals, labels: dict[str, str]) -> None:
    ended: Counter[tuple[str, str]] = Counter()
    for (route, _, outcome), count in totals.requests.items():
        ended[route, outcome] += count
    for (route, outcome), count in ended.items():
        page.add(_OURS + "requests_total", "Ended requests", count, {**labels, "route": route, "outcome": outcome})
    if labels["model"]:
        for field, name, _, meaning in _FIELDS:
            page.add(_OURS + name, meaning, getattr(totals, field), labels)
        for name, meaning in _HITS.items():
            page.add(f"commutator_router_{name}_total", meaning, getattr(totals.hits, name), labels)


def _add_as_dynamo(page: Page, totals: Totals, labels: dict[str, str]) -> None:
    ended: Counter[tuple[str, ...]] = Counter()
    for (route, streamed, outcome), count in totals.requests.items():
        endpoint = _DYNAMO_ROUTES.get(route) or route.removeprefix("/v1/").replace("/", "_")
        status = "success" if outcome == "ok" else "error"
        ended[endpoint, "stream" if streamed else "unary", status, _DYNAMO_ERRORS.get(outcome, outcome)] += count
    for values, count in ended.items():
        own = dict(zip(("endpoint", "request_type", "status", "error_type"), values, strict=True))
        page.add(_THEIRS + "requests_total", "Ended requests", count, labels | own)
    if labels["model"]:
        page.add(_THEIRS + "active_requests", "Requests that have not ended", totals.in_flight, labels)
        for field, _, name, meaning in _FIELDS:
            if name:
                page.add(_THEIRS + name, meaning, getattr(totals, field), labels)
