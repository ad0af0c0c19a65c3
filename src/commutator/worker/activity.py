"""Stands between the network and an engine: counts its work, bounds its queue, and notices when it stops working."""

import asyncio
import re
import time
from collections import Counter
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

import msgspec

from commutator.engines.spec import EngineSpec
from commutator.multimodal.encoder import Encoder
from commutator.protocol.engine import Engine, TextEngine
from commutator.protocol.errors import LOST, Fault, RequestError, SetupError, invalid
from commutator.protocol.hashing import extend_block_hashes
from commutator.protocol.messages import (
    TEXT_BLOCK_SIZE,
    TOKEN_BYTES,
    Reservation,
    Stopping,
    TextRequest,
    TokenOutput,
    TokenRequest,
    pack_tokens,
)
from commutator.protocol.status import WorkerStatus
from commutator.telemetry import tracing
from commutator.telemetry.histogram import Seconds
from commutator.worker.kv_publisher import KvPublisher
from commutator.worker.loads import LoadBoard

# Beyond what the engine works on at once. Several frontends, or one that ignores load, can send more than that.
MAX_QUEUED_REQUESTS = 1024
# For an engine that states no limit of its own.
_ASSUMED_MAX_REQUESTS = 8192
_ASSUMED_CACHE_TOKENS = 1 << 19
_FAILURES_BEFORE_PROBE = 5
_CHECK_S = 0.25
_EVENTS_DUE_S = 1.0
# What the frontend appends to a request's id, for each prompt and choice.
_CHOICE_NUMBERS = re.compile(r"(-\d{1,4}){1,2}\Z")
_UNRESERVED = Reservation(0, 0, 0, 0, 0)
_PROBE_ID = "health-probe"


class Activity:
    def __init__(
        self, engine: Engine[Any, Any], spec: EngineSpec, kv: KvPublisher | None = None, encoder: Encoder | None = None
    ) -> None:
        self.engine = engine
        self.encoder = encoder
        self.spec = spec
        self._given_kv = kv
        self.kv = kv or KvPublisher()
        self.loads = LoadBoard()
        self.serving = False
        self.in_flight = 0
        self.outputs = 0
        self.tokens = 0
        # By where their KV came from, for the requests whose engine says.
        self.prompt_tokens: Counter[str] = Counter(dict.fromkeys(("computed", "cache", "transfer"), 0))
        self.outcomes: Counter[str] = Counter(dict.fromkeys(("ok", "cancelled", "refused", "failed"), 0))
        self.first_token, self.between_tokens = Seconds(), Seconds()
        self.transfers = 0
        # When it first finished a block that it should have reported.
        self._guessed_s: float | None = None
        self._failures_in_a_row = 0

    async def start(self) -> None:
        await self.engine.start()
        self.kv = self._given_kv or KvPublisher(self.engine.limits.ranks)
        self._failures_in_a_row = 0

    @property
    def block_size(self) -> int:
        if isinstance(self.engine, TextEngine):
            return TEXT_BLOCK_SIZE
        return self.engine.limits.block_size or self.spec.block_size

    @property
    def _max_in_flight(self) -> int:
        limits = self.engine.limits
        return (limits.max_requests or _ASSUMED_MAX_REQUESTS) * limits.ranks + MAX_QUEUED_REQUESTS

    async def generate(self, request: TokenRequest | TextRequest) -> AsyncGenerator[Any, None]:
        if isinstance(request, TokenRequest) and (len(request.prompt) | len(request.generated)) % TOKEN_BYTES:
            raise invalid(f"Token ids must be packed in {TOKEN_BYTES} bytes each.")
        # A request that is half answered was admitted once already.
        if self.in_flight >= self._max_in_flight and not (isinstance(request, TokenRequest) and request.generated):
            self.outcomes["refused"] += 1
            raise RequestError(Fault.OVERLOADED, "The worker's queue is full. Try again later.")
        outcome = "cancelled"
        answer: list[int] | None = None
        self.in_flight += 1
        tracing.request_id.set(_CHOICE_NUMBERS.sub("", request.id))
        started_s = first_s = time.monotonic()
        reservation = request.reservation or _UNRESERVED
        self.loads.started(reservation)
        try:
            async with aclosing(self.engine.generate(request)) as outputs:
                async for output in outputs:
                    self.outputs += 1
                    self._failures_in_a_row = 0
                    if answer is None:
                        answer, first_s = [], time.monotonic()
                        self.first_token.add(first_s - started_s)
                        self.loads.prefilled(reservation)
                        self._guess_cache(request, answer)
                    if isinstance(output, TokenOutput):
                        self.tokens += len(output.token_ids)
                        answer += output.token_ids
                        if output.cached_tokens is not None and isinstance(request, TokenRequest):
                            self._count_prompt(request, output.cached_tokens, output.received_tokens)
                            # A prefill's stream is closed by whoever has used it.
                            outcome = "ok" if request.prefill_only else outcome
                    yield output
            outcome = "ok"
        except Exception as error:
            outcome = "failed" if _is_engines_fault(error) else "refused"
            self._failures_in_a_row += outcome == "failed"
            raise
        finally:
            self.in_flight -= 1
            self.outcomes[outcome] += 1
            if answer is None:
                self.loads.prefilled(reservation)
            self.loads.ended(reservation)
            if answer:
                self._guess_cache(request, answer)
                if gaps := len(answer) - 1:
                    self.between_tokens.add((time.monotonic() - first_s) / gaps, gaps)

    async def status(self, _request: object = None) -> AsyncGenerator[WorkerStatus, None]:
        used, total = self.engine.used_blocks() or (None, None)
        overdue = self._guessed_s is not None and time.monotonic() - self._guessed_s > _EVENTS_DUE_S
        # A text engine has no blocks to speak of.
        silent = overdue and self.kv.guessing and not isinstance(self.engine, TextEngine)
        yield WorkerStatus(
            self.spec.kind, self.in_flight, dict(self.outcomes), self.kv.cached_blocks, used, total, silent
        )

    def _count_prompt(self, request: TokenRequest, cached: int, received: int) -> None:
        self.transfers += received > 0
        computed = max(0, request.prompt_length - cached - received)
        self.prompt_tokens.update(computed=computed, cache=cached, transfer=received)

    def _guess_cache(self, request: TokenRequest | TextRequest, answer: list[int]) -> None:
        if self.kv.guessing:
            capacity = (self.engine.limits.cache_tokens or _ASSUMED_CACHE_TOKENS) // self.block_size
            if isinstance(request, TextRequest):
                self.kv.guess(request.hashes, capacity)
            else:
                tokens = request.prompt + request.generated + pack_tokens(answer)
                hashes = extend_block_hashes([], tokens, self.block_size, request.salt, request.media)
                self.kv.guess(hashes, capacity, request.rank)
                if hashes and self._guessed_s is None:
                    self._guessed_s = time.monotonic()

    async def watch(self, stuck_s: float) -> None:
        """Raises once the engine is stuck or fails everything.

        Silence or a run of failures may be the requests' own doing, so a one-token probe decides.
        """
        progress, progress_s = self._progress(), time.monotonic()
        while True:
            await asyncio.sleep(_CHECK_S)
            if self.encoder and self.encoder.busy_s > stuck_s:
                raise SetupError(f"The encoder is stuck: one file has taken over {stuck_s:g} s (--stuck-timeout).")
            if not self.in_flight or progress != self._progress():
                progress, progress_s = self._progress(), time.monotonic()
            if self._failures_in_a_row >= _FAILURES_BEFORE_PROBE or time.monotonic() - progress_s > stuck_s / 2:
                problem = await self.probe(stuck_s)
                if problem and progress == self._progress():
                    raise SetupError(problem)
                self._failures_in_a_row = 0
                progress, progress_s = self._progress(), time.monotonic()

    def _progress(self) -> int:
        # An engine reports its cache after each step, so a long prefill counts though it has no output yet.
        return self.outputs + self.kv.updates

    async def probe(self, stuck_s: float) -> str | None:
        """What is wrong with the engine, if anything."""
        request: TokenRequest | TextRequest = TokenRequest(_PROBE_ID, pack_tokens([0]), Stopping(max_tokens=1))
        if isinstance(self.engine, TextEngine):
            body = {"model": self.spec.model_name, "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
            request = TextRequest(_PROBE_ID, msgspec.json.encode(body))
        deadline = asyncio.timeout(stuck_s / 2)
        try:
            async with deadline, aclosing(self.engine.generate(request)) as outputs:
                await anext(outputs, None)
        except Exception as error:
            if deadline.expired():
                return f"The engine is stuck: it has produced nothing for {stuck_s:g} s (--stuck-timeout)."
            if _is_engines_fault(error):
                return f"The engine fails every request. Its last error: {type(error).__name__}: {error}"
        return None


def _is_engines_fault(error: Exception) -> bool:
    return not isinstance(error, RequestError) or error.fault is Fault.INTERNAL or error.code == LOST
