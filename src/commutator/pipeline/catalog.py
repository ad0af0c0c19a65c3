"""The models on offer, kept in step with discovery."""

import asyncio
import logging
import random
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import msgspec

from commutator.model.card import CARD_VERSION, ModelCard, WorkerDetails, digest_of
from commutator.multimodal.fetch import Fetcher
from commutator.pipeline.generation import Pipeline
from commutator.pipeline.helpers import Helpers
from commutator.pipeline.media import Media
from commutator.pipeline.migration import DEFAULT_MIGRATION_LIMIT, Migrator
from commutator.pipeline.observer import Observer, current
from commutator.pipeline.pool import WAIT_FOR_WORKER_S, WorkerPool
from commutator.pipeline.preprocess import Preprocessor
from commutator.pipeline.survey import Member
from commutator.pipeline.tasks import Changes
from commutator.pipeline.text_pipeline import TextPipeline
from commutator.pipeline.token_pipeline import TokenPipeline
from commutator.protocol.errors import Fault, RequestError, invalid
from commutator.protocol.messages import Task
from commutator.protocol.openai import ROUTES
from commutator.router.router import RouterMode
from commutator.router.split import SplitMode
from commutator.runtime.address import Endpoint
from commutator.runtime.client import Connection
from commutator.runtime.discovery import Instance
from commutator.runtime.links import Link, follow
from commutator.runtime.runtime import Runtime

log = logging.getLogger(__name__)

_MAX_START_S = 600.0
_RETRY_CARD_S = 2.0


@dataclass(eq=False)
class Offer:
    """One card, and the workers that answer for it."""

    card: ModelCard
    pool: WorkerPool
    created: int = field(default_factory=lambda: int(time.time()))
    # None until the card's files are loaded.
    pipeline: Pipeline | None = None
    loader: asyncio.Task[None] | None = None
    workers: int = 0
    # Workers, and those that left a moment ago.
    holders: int = 0


class Catalog:
    def __init__(
        self,
        runtime: Runtime,
        scope: Endpoint | str | None,
        mode: RouterMode,
        migration_limit: int = DEFAULT_MIGRATION_LIMIT,
        split: SplitMode = SplitMode.AUTO,
        fetcher: Fetcher | None = None,
    ) -> None:
        self._fetcher = fetcher or Fetcher()
        self.helpers = Helpers(mode, split, self._refresh)
        self._runtime = runtime
        self._scope = scope
        self.mode = mode
        self._migration_limit = migration_limit
        self._offers: dict[str, Offer] = {}
        # While a model that it expects has no worker, it is unavailable and not unknown: clients should try again.
        self.observer = Observer()
        self.members: dict[int, Member] = {}
        # A model whose workers are started when it is asked for.
        self.on_demand: str | None = None
        self._has_served = False
        self._changes = Changes()
        # By model name, the offers that can answer now.
        self.models: dict[str, list[Offer]] = {}

    async def wake(self, name: str | None) -> None:
        """If this model is started on demand, waits for that. The planner sees the request waiting."""
        if (own := self.on_demand) and name in (None, own) and own not in self.models:
            _note_model(own)
            await self._changes.until(lambda: own in self.models, _MAX_START_S)

    def find(self, name: str | None, task: Task | None = None) -> tuple[str, Pipeline]:
        """A request may leave the name out when there is only one model."""
        if name is None:
            if not self.models and len(self.observer.models) == 2:
                _note_model(max(self.observer.models))
            if len(self.models) > 1:
                raise invalid(f"Name a `model`: {', '.join(self.models)}.", "model")
            if not self.models:
                raise RequestError(Fault.UNAVAILABLE, "No model has a worker at the moment. Try again.")
            (name,) = self.models
        _note_model(name)
        offers = self.models.get(name)
        if offers is None:
            if name and name in self.observer.models:
                raise RequestError(Fault.UNAVAILABLE, f"The model {name!r} has no worker at the moment. Try again.")
            message = f"The model {name[:256]!r} does not exist. Models served: {', '.join(self.models) or 'none'}."
            raise RequestError(Fault.NOT_FOUND, message, param="model", code="model_not_found")
        offer = offers[0] if len(offers) == 1 else random.choices(offers, [offer.pool.size for offer in offers])[0]
        if task and task not in offer.card.tasks:
            routes = " or ".join(ROUTES[served] for served in ROUTES if served in offer.card.tasks)
            raise invalid(f"The model {name!r} does not serve {task}. Use {routes}.", "model")
        assert offer.pipeline is not None
        return name, offer.pipeline

    @property
    def listed(self) -> list[str]:
        """The models that can answer, at once or after a start that has worked before."""
        return sorted({*self.models, *([self.on_demand] if self.on_demand and self._has_served else [])})

    @property
    def discovered_names(self) -> set[str]:
        """Models whose cards are still loading included."""
        return {offer.card.name for offer in self._offers.values() if offer.workers}

    def workers_of(self, name: str) -> int:
        return sum(offer.pool.size for offer in self.models.get(name, ()))

    def workers_and_helpers_of(self, name: str) -> int:
        return self.workers_of(name) + self.helpers.count(name)

    def pools_of(self, name: str) -> tuple[list[WorkerPool], list[WorkerPool]]:
        """Those that answer, and those that prefill."""
        prefill = [pool.workers for pool in self.helpers.prefill.values() if pool.workers.name == name]
        return [offer.pool for offer in self.models.get(name, ())], prefill

    async def wait_until(self, condition: Callable[[], object]) -> None:
        await self._changes.until(condition)

    async def run(self) -> None:
        await follow(self._runtime, self._scope, self._attend)

    async def _attend(self, link: Link) -> None:
        details = read_details(link.instance)
        if details is None:
            return
        if details.role in ("prefill", "encode"):
            await self._keep(link, details, None)
            return
        key = details.card.checksum()
        offer = self._offers.get(key) or self._offers.setdefault(key, self._new_offer(details.card))
        offer.holders += 1
        offer.workers += 1
        try:
            await self._keep(link, details, offer.pool)
            offer.workers -= 1
            # Requests that are waiting in this pool must find a restarted worker in it too.
            await asyncio.sleep(WAIT_FOR_WORKER_S)
        finally:
            offer.holders -= 1
            if not offer.holders:
                assert offer.loader is not None
                offer.loader.cancel()
                del self._offers[key]

    async def _keep(self, link: Link, details: WorkerDetails, pool: WorkerPool | None) -> None:
        member = self.members[link.instance.id] = Member(link.instance, details)
        try:
            await link.keep(partial(self._use, member, pool))
        finally:
            if self.members.get(member.instance.id) is member:
                del self.members[member.instance.id]

    async def _use(self, member: Member, pool: WorkerPool | None, connection: Connection) -> None:
        instance, details, member.connection = member.instance.id, member.details, connection
        uses = [pool.use] if pool else [self.helpers.use_for_prefill] if details.role == "prefill" else []
        if details.encoder is not None:
            uses.append(self.helpers.encoders.use)
        self._check_fit(details)
        await asyncio.gather(connection.gone.wait(), *(use(instance, details, connection) for use in uses))

    def _check_fit(self, joining: WorkerDetails) -> None:
        """Otherwise a prefill worker that fits nobody would sit idle without a word."""
        prefills = joining.role == "prefill"
        pools = (
            [o.pool for o in self._offers.values()] if prefills else [p.workers for p in self.helpers.prefill.values()]
        )
        formats = {
            one.kv_format for pool in pools for one in pool.details.values() if one.card.name == joining.card.name
        }
        if formats and joining.kv_format not in formats and joining.role != "encode":
            log.warning(
                "Workers of %s cannot hand each other KV, so requests are not split between them: one has %s, "
                "others %s. Give them the same engine, weights, dtype and block size, and a --disaggregation-mode.",
                joining.card.name,
                joining.kv_format or "no KV format",
                ", ".join(sorted(one or "none" for one in formats)),
            )

    def _new_offer(self, card: ModelCard) -> Offer:
        if card.name in self.discovered_names:
            log.warning(
                "Workers of %s differ in tokenizer, template, context length or block size. "
                "Requests are split between the groups, and are routed by cache and moved only within each.",
                card.name,
            )
        offer = Offer(card, WorkerPool(card, self.mode, self._refresh))
        offer.loader = asyncio.create_task(self._load(offer))
        self.observer.expect(card.name)
        return offer

    async def _load(self, offer: Offer) -> None:
        reported = None
        while offer.pipeline is None:
            try:
                offer.pipeline = await self._build_pipeline(offer)
            except Exception as error:
                # One worker's bad card must not stop the frontend, and its files may still turn up.
                if reported != str(error):
                    reported = str(error)
                    log.error("Cannot serve %s: %s", offer.card.name, error)
                await asyncio.sleep(_RETRY_CARD_S)
        self._refresh()
        await offer.pipeline.speed_up()

    async def _build_pipeline(self, offer: Offer) -> Pipeline:
        spec = offer.card.tokens
        migrator = Migrator(offer.pool, self._migration_limit)
        hits = self.observer.expect(offer.card.name).hits
        if spec is None:
            return TextPipeline(migrator, hits, self._fetcher)
        files = {}
        for name, digest in spec.files.items():
            content = await self._runtime.store.get_blob(digest)
            if content is None or digest_of(content) != digest:
                raise LookupError(f"its {name} is missing from discovery, or damaged. Restart its workers.")
            files[name] = content
        preprocessor = await asyncio.to_thread(Preprocessor, spec, files, offer.pool)
        media = Media(spec.media, self._fetcher, self.helpers.encoders) if spec.media else None
        return TokenPipeline(preprocessor, migrator, hits, self.helpers, media)

    def _refresh(self) -> None:
        models: dict[str, list[Offer]] = {}
        for offer in self._offers.values():
            if offer.pipeline and offer.pool.size:
                models.setdefault(offer.card.name, []).append(offer)
        self.models = dict(sorted(models.items()))
        self._has_served |= self.on_demand in models
        self._changes.announce()


def _note_model(name: str) -> None:
    if observation := current.get():
        observation.is_for(name)


def read_details(instance: Instance) -> WorkerDetails | None:
    """None for an instance that is no worker, or one that this version cannot use."""
    card = instance.details.get("card")
    if not isinstance(card, dict):
        return None
    try:
        if msgspec.convert(card.get("version"), int) > CARD_VERSION:
            problem = f"its model card has version {card['version']}. Upgrade commutator here to use it."
        else:
            return msgspec.convert(instance.details, WorkerDetails)
    except msgspec.ValidationError as error:
        problem = f"its model card is damaged: {error}"
    log.warning("Ignoring worker %x: %s", instance.id, problem)
    return None
