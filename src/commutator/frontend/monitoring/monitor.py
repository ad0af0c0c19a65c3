"""The view of the whole that the metrics, the live page and the planner share."""

import asyncio
import time
from typing import Any

from commutator.cluster.health import survey
from commutator.frontend.monitoring.siblings import Siblings, Snapshot
from commutator.pipeline.catalog import Catalog
from commutator.protocol.context import Decision
from commutator.router.policies import RouterMode
from commutator.telemetry.requests import FrontendMetrics, Totals

_SHOWN_DECISIONS = 12


class Monitor:
    def __init__(self, catalog: Catalog, siblings: Siblings | None = None) -> None:
        self.catalog = catalog
        self.siblings = siblings or Siblings()
        self.requests = FrontendMetrics(catalog.cluster.model_names)
        # These are the planners' sizes, by model and role.
        self.desired: dict[tuple[str, str], int] = {}

    def snapshot(self) -> Snapshot:
        return Snapshot(
            self.siblings.process,
            self.requests.totals(),
            list(self.requests.decisions),
            dict(self.catalog.dispatch.splits.outcomes),
            {name: self.catalog.cluster.count(name) for name in self.catalog.models},
            self.desired,
        )

    async def snapshots(self) -> list[Snapshot]:
        return [*await self.siblings.ask(), self.snapshot()]

    async def overview(self) -> dict[str, Any]:
        """Returns what the live page shows."""
        models, snapshots = await asyncio.gather(survey(self.catalog.cluster.members.values()), self.snapshots())
        totals = [one for snapshot in snapshots for one in snapshot.totals.values()]
        decisions = sorted((one for snapshot in snapshots for one in snapshot.decisions), reverse=True)
        return {
            "time": time.time(),
            "models": [model | {"tasks": self._tasks(model["name"])} for model in models],
            "totals": _summed(totals),
            "decisions": [
                {
                    "time": one.time,
                    "model": one.model,
                    "worker": f"{one.instance:x}",
                    "reason": _reason(one, self.catalog.cluster.mode),
                }
                for one in decisions[:_SHOWN_DECISIONS]
            ],
        }

    def _tasks(self, name: str) -> list[str]:
        pools, pipelines = self.catalog.models.get(name, ()), self.catalog.pipelines
        return sorted(
            {task for pool in pools for task in pool.card.tasks if task != "chat" or pipelines[pool].can_chat}
        )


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
