"""The view of the whole that the metrics, the live page and the planner share."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from commutator.frontend.monitoring.siblings import Siblings, Snapshot
from commutator.pipeline.catalog import Catalog, Offer
from commutator.pipeline.observer import Decision, Totals
from commutator.pipeline.pool import WorkerPool
from commutator.pipeline.survey import survey
from commutator.planner.policy import TICK_S, Goals, Planner, Reading, Size
from commutator.router.router import RouterMode

_ANY_SIZE = Size(0, 1 << 16)
_SHOWN_DECISIONS = 12
# A frontend with less than one part in this many of the load cannot judge the whole.
_MOST_FRONTENDS = 100


@dataclass(frozen=True)
class Scaling:
    """Of the workers that this command starts. Roles are `decode`, for any that answer, and `prefill`."""

    model: str = ""
    sizes: Mapping[str, Size] = field(default_factory=dict)
    resize: Callable[[str, int], object] = lambda role, count: None


class Monitor:
    def __init__(self, catalog: Catalog, siblings: Siblings | None = None) -> None:
        self.catalog = catalog
        self.siblings = siblings or Siblings()
        self._planners: dict[tuple[str, str], Planner] = {}
        self._arrivals: dict[tuple[int, str], int] = {}
        # Running sums of the requests in flight: this command's, and everyone's.
        self._shares: dict[str, list[float]] = {}

    def snapshot(self) -> Snapshot:
        catalog, observer = self.catalog, self.catalog.observer
        return Snapshot(
            self.siblings.process,
            observer.totals(),
            list(observer.decisions),
            dict(catalog.helpers.outcomes),
            {name: catalog.workers_and_helpers_of(name) for name in catalog.models},
            {key: planner.desired for key, planner in self._planners.items() if planner.desired is not None},
        )

    async def snapshots(self) -> list[Snapshot]:
        return [*await self.siblings.ask(), self.snapshot()]

    async def plan(self, goals: Goals, scaling: Scaling) -> None:
        """Until cancelled."""
        while True:
            await asyncio.sleep(TICK_S)
            self.plan_once(time.monotonic(), await self.snapshots(), goals, scaling)

    def plan_once(self, now_s: float, snapshots: list[Snapshot], goals: Goals, scaling: Scaling) -> None:
        planners = {}
        counts = {(one.process, name): totals.arrivals for one in snapshots for name, totals in one.totals.items()}
        news: Counter[str] = Counter()
        for (process, name), count in counts.items():
            # Requests that were refused for want of a worker are among them.
            news[name] += max(0, count - self._arrivals.get((process, name), 0))
        for name in filter(None, self.catalog.observer.models):
            own = sum(one.totals[name].in_flight for one in snapshots if name in one.totals)
            sizes = scaling.sizes if name == scaling.model else {}
            for role, reading in self._read(name, news[name], own, goals, "prefill" in sizes).items():
                planner = self._planners.get((name, role)) or Planner(sizes.get(role, _ANY_SIZE))
                planners[name, role] = planner
                if (desired := planner.update(now_s, reading)) is not None and role in sizes:
                    scaling.resize(role, desired)
        self._planners = planners
        self._arrivals |= counts

    def _read(self, name: str, own_arrivals: int, own: int, goals: Goals, splits: bool) -> dict[str, Reading]:
        samples = self.catalog.observer.samples.pop(name, ((), ()))
        first = [value * 1000 / goals.ttft_ms for value in samples[0]]
        between = [value * 1000 / goals.itl_ms for value in samples[1]]
        answering, prefill = self.catalog.pools_of(name)
        requests = max(own, _requests(answering))
        # Frontends elsewhere show only as load on the workers. Their arrivals are taken to be in proportion to it.
        share = self._shares[name] = [
            0.97 * old + new for old, new in zip(self._shares.get(name, (0, 0)), (own, requests), strict=True)
        ]
        arrivals = (
            None
            if share[0] * _MOST_FRONTENDS < share[1] and requests
            else own_arrivals * (share[1] + 1) / (share[0] + 1)
        )
        readings = {"decode": Reading(_size(answering), arrivals, requests, [[] if prefill else first, between])}
        if prefill or splits or (name, "prefill") in self._planners:
            readings["prefill"] = Reading(_size(prefill), arrivals, requests, [first])
        return readings

    async def overview(self) -> dict[str, Any]:
        """What the live page shows."""
        models, snapshots = await asyncio.gather(survey(self.catalog.members.values()), self.snapshots())
        totals = [one for snapshot in snapshots for one in snapshot.totals.values()]
        decisions = sorted((one for snapshot in snapshots for one in snapshot.decisions), reverse=True)
        return {
            "time": time.time(),
            "models": [
                model
                | {
                    "tasks": sorted(
                        {task for offer in self.catalog.models.get(model["name"], ()) for task in _tasks(offer)}
                    )
                }
                for model in models
            ],
            "totals": _summed(totals),
            "decisions": [
                {
                    "time": one.time,
                    "model": one.model,
                    "worker": f"{one.target.instance:x}",
                    "reason": _reason(one, self.catalog.mode),
                }
                for one in decisions[:_SHOWN_DECISIONS]
            ],
        }


def _tasks(offer: Offer) -> list[str]:
    return [task for task in offer.card.tasks if task != "chat" or (offer.pipeline and offer.pipeline.can_chat)]


def _size(pools: list[WorkerPool]) -> int:
    return sum(pool.size for pool in pools)


def _requests(pools: list[WorkerPool]) -> int:
    return sum(pool.held + sum(load.requests for load in pool.router.loads.values()) for pool in pools)


def _summed(totals: list[Totals]) -> dict[str, float]:
    return {
        "in_flight": sum(one.in_flight for one in totals),
        "output_tokens": sum(one.output_tokens for one in totals),
        "first_token_s": sum(one.first_token.total for one in totals),
        "first_tokens": sum(sum(one.first_token.counts) for one in totals),
        "between_tokens_s": sum(one.between_tokens.total for one in totals),
        "gaps": sum(sum(one.between_tokens.counts) for one in totals),
    }


def _reason(decision: Decision, mode: RouterMode) -> str:
    load = f"{decision.other_requests} other request{'s' * (decision.other_requests != 1)}"
    if mode is not RouterMode.KV:
        return f"Chosen by {mode}. It had {load}."
    size = f"{decision.prompt_tokens:,} tokens"
    cached, most = (decision.prompt_tokens - new for new in (decision.new_tokens, decision.fewest_new_tokens))
    if most > cached:
        return f"Another had {most:,} of {size} cached, but was busier. This one had {cached:,}, and {load}."
    if cached:
        return f"It had {cached:,} of {size} cached, as many as any, and {load}."
    return f"Nobody had its {size} cached. It had the shortest expected wait, with {load}."
