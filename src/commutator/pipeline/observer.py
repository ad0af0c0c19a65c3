"""Counts what requests did. Nothing here runs for each token: an answer's length is read when it is needed."""

import logging
import time
from collections import defaultdict, deque
from collections.abc import Sized
from contextvars import ContextVar
from typing import NamedTuple

from msgspec import Struct, field
from msgspec.structs import replace

from commutator.protocol.messages import Reservation
from commutator.router.index import Target
from commutator.router.load import Ticket
from commutator.telemetry.histogram import Seconds, Tokens

request_log = logging.getLogger("commutator.requests")

_KEPT_DECISIONS = 20
_KEPT_SAMPLES = 4096
_MAX_NAMES = 1024


class Hits(Struct):
    """The router's predictions against what engines reported, summed."""

    prompt_tokens: int = 0
    predicted_cached_tokens: int = 0
    cached_tokens: int = 0
    mispredicted_tokens: int = 0

    def add(self, reservation: Reservation, prompt_tokens: int, cached_tokens: int) -> None:
        # A text engine's prompt was only estimated when it was reserved.
        predicted = reservation.cached_tokens * prompt_tokens // reservation.prompt_tokens
        self.prompt_tokens += prompt_tokens
        self.predicted_cached_tokens += predicted
        self.cached_tokens += cached_tokens
        self.mispredicted_tokens += abs(predicted - cached_tokens)


class Totals(Struct):
    """Of one model, in one process."""

    # By route, whether it was streamed, and outcome.
    requests: dict[tuple[str, bool, str], int] = {}
    hits: Hits = field(default_factory=Hits)
    first_token: Seconds = field(default_factory=Seconds)
    between_tokens: Seconds = field(default_factory=Seconds)
    duration: Seconds = field(default_factory=Seconds)
    queue: Seconds = field(default_factory=Seconds)
    prompts: Tokens = field(default_factory=Tokens)
    answers: Tokens = field(default_factory=Tokens)
    migrations: int = 0
    arrivals: int = 0
    # These are filled in when they are read.
    in_flight: int = 0
    waiting: int = 0
    output_tokens: int = 0


class Decision(Struct, order=True, gc=False):
    time: float
    model: str
    target: Target
    prompt_tokens: int
    new_tokens: int
    # On the worker that had most of it cached.
    fewest_new_tokens: int
    other_requests: int


class Samples(NamedTuple):
    """Latencies in seconds, until the planner takes them."""

    first_token: deque[float]
    between_tokens: deque[float]


class Observation:
    """One request. The code on its way finds it in `current`."""

    __slots__ = (
        "_observer", "_routed_s", "answers", "first_s", "id", "migrations", "model", "prompt_tokens", "started_s",
        "streamed", "totals",
    )  # fmt: skip

    def __init__(self, observer: "Observer") -> None:
        self._observer = observer
        self.started_s = time.monotonic()
        self._routed_s = self.first_s = 0.0
        self.id = self.model = ""
        self.totals = observer.models[""]
        self.streamed = False
        self.prompt_tokens = self.migrations = 0
        # Each choice's tokens so far.
        self.answers: list[Sized] = []

    @property
    def output_tokens(self) -> int:
        return sum(map(len, self.answers))

    def as_attributes(self) -> dict[str, str | int | float]:
        """In the names of OpenTelemetry's conventions, where it has them."""
        attributes: dict[str, str | int | float] = {
            "gen_ai.request.model": self.model,
            "gen_ai.response.id": self.id,
            "gen_ai.usage.input_tokens": self.prompt_tokens,
            "gen_ai.usage.output_tokens": self.output_tokens,
            "commutator.migrations": self.migrations,
        }
        if self.first_s:
            attributes["commutator.time_to_first_token_s"] = self.first_s - self.started_s
        return attributes

    def is_for(self, model: str) -> None:
        if not self.model and (totals := self._observer.models.get(model)):
            self.model, self.totals = model, totals
            totals.arrivals += 1

    def routed(self, ticket: Ticket, submitted_s: float) -> None:
        if ticket.load and not self._routed_s:
            self._routed_s = time.monotonic()
            self.totals.queue.add(self._routed_s - submitted_s)
            load, sizes = ticket.load, (ticket.prompt_tokens, ticket.new_tokens, ticket.fewest_new_tokens)
            self._observer.decisions.append(Decision(time.time(), self.model, load.target, *sizes, load.requests - 1))

    def first_output(self, now_s: float) -> None:
        if not self.first_s:
            self.first_s = now_s
            self.totals.first_token.add(now_s - self.started_s)
            self._observer.samples[self.model].first_token.append(now_s - self.started_s)


current: ContextVar[Observation | None] = ContextVar("observation", default=None)


class Observer:
    def __init__(self) -> None:
        # For every name that has been served lately, and under "" for requests that named none of them.
        self.models = {"": Totals()}
        self.decisions: deque[Decision] = deque(maxlen=_KEPT_DECISIONS)
        self.samples: defaultdict[str, Samples] = defaultdict(
            lambda: Samples(deque(maxlen=_KEPT_SAMPLES), deque(maxlen=_KEPT_SAMPLES))
        )
        self.live: set[Observation] = set()

    def expect(self, name: str) -> Totals:
        if name not in self.models:
            if len(self.models) > _MAX_NAMES:
                oldest = next(filter(None, self.models))
                del self.models[oldest]
                self.samples.pop(oldest, None)
            self.models[name] = Totals()
        return self.models[name]

    def begin(self) -> Observation:
        self.live.add(observation := Observation(self))
        current.set(observation)
        return observation

    def end(self, observation: Observation, route: str, outcome: str) -> None:
        self.live.remove(observation)
        totals, now_s, tokens = observation.totals, time.monotonic(), observation.output_tokens
        key = (route, observation.streamed, outcome)
        totals.requests[key] = totals.requests.get(key, 0) + 1
        totals.migrations += observation.migrations
        if observation.first_s:
            totals.duration.add(now_s - observation.started_s)
            if observation.prompt_tokens:
                totals.prompts.add(observation.prompt_tokens)
            totals.answers.add(tokens)
            if tokens > 1 and (gaps := max(map(len, observation.answers)) - 1):
                gap_s = (now_s - observation.first_s) / gaps
                totals.between_tokens.add(gap_s, gaps)
                self.samples[observation.model].between_tokens.append(gap_s)
        if request_log.isEnabledFor(logging.INFO):
            fields = {
                "model": observation.model,
                "route": route,
                "outcome": outcome,
                "prompt_tokens": observation.prompt_tokens,
                "output_tokens": tokens,
                "ttft_ms": round((observation.first_s - observation.started_s) * 1000, 1)
                if observation.first_s
                else None,
                "duration_ms": round((now_s - observation.started_s) * 1000, 1),
                "migrations": observation.migrations,
            }
            request_log.info("Request %s ended: %s", observation.id, outcome, extra={"fields": fields})

    def totals(self) -> dict[str, Totals]:
        """With the requests in flight counted in."""
        models = {name: replace(one, output_tokens=int(one.answers.total)) for name, one in self.models.items()}
        for observation in self.live:
            if totals := models.get(observation.model):
                totals.in_flight += 1
                totals.waiting += not observation.first_s
                totals.output_tokens += observation.output_tokens
        return models
