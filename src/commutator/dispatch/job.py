"""What the attempt loop runs, and how an attempt can end."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Generic, NamedTuple, TypeVar

import msgspec

from commutator.cluster.cluster import Cluster
from commutator.cluster.pool import Pool
from commutator.protocol.context import RequestContext
from commutator.protocol.errors import LEFT, LOST, NOT_STARTED, TRANSFER_FAILED, Fault, RequestError, WorkersGone
from commutator.protocol.tiers import KvLoad

T = TypeVar("T")

# A request that was accepted waits this long for a worker to come back, as a restarted one does.
WAIT_FOR_WORKER_S = 30.0
# A smaller request is copied into its frame within a millisecond or two.
_LARGE_BYTES = 2 << 20
# Any request may lose this many workers in a row by bad luck.
CHANCE_LOSSES = 1


class Outcome(Enum):
    # The worker never ran the request.
    NOT_STARTED = auto()
    # The worker had no room for it, and another may have.
    OVERLOADED = auto()
    # A prefill worker, an encode worker or a transfer from one failed.
    STEP_FAILED = auto()
    # The worker gave the request up in order to shut down.
    LEFT = auto()
    # The worker died while it ran the request.
    LOST = auto()
    # Its engine died before the request's first token, which is when a harmful prompt would kill it.
    CRASHED = auto()
    # The worker vanished before the request's first token, and will be started again.
    RESTARTS = auto()
    # The engine failed the request before its first token, and another worker may not.
    ENGINE_ERROR = auto()
    # Another attempt would not help.
    FAILED = auto()


_OUTCOMES: dict[str | None, Outcome] = {
    NOT_STARTED: Outcome.NOT_STARTED,
    TRANSFER_FAILED: Outcome.STEP_FAILED,
    LEFT: Outcome.LEFT,
    LOST: Outcome.LOST,
}


class FailedAttempt(NamedTuple):
    outcome: Outcome
    error: RequestError
    instance: int | None = None

    @staticmethod
    def of(error: RequestError) -> "FailedAttempt":
        return FailedAttempt(_OUTCOMES.get(error.code, Outcome.FAILED), error)


@dataclass(slots=True)
class History:
    """Counts what has happened to a job so far. Only the attempt loop changes it."""

    attempts: int = 0
    last: Outcome | None = None
    step_failures: int = 0
    losses: int = 0
    # These are the losses that the request may have caused, those of a client's earlier tries included.
    suspicious_losses: int = 0
    # One of those was an engine's crash before the first token.
    crashed: bool = False
    # This worker's engine failed the request.
    failed_on: int | None = None

    @property
    def suspected(self) -> bool:
        """Says whether the request may be what kills its workers. If so, it is never given the last one."""
        return self.crashed or self.suspicious_losses > CHANCE_LOSSES


@dataclass(slots=True)
class Job(ABC):
    """A job is work for one worker. It makes single attempts, and never decides what follows a failed one."""

    context: RequestContext
    cluster: Cluster
    pool: Pool

    @abstractmethod
    async def attempt(self, history: History) -> FailedAttempt | None:
        """Returns None on success. It raises only if no worker could be tried."""

    @abstractmethod
    def content(self) -> bytes:
        """Returns what identifies the job when a client sends it again."""

    @property
    def is_large(self) -> bool:
        return self.context.size >= _LARGE_BYTES

    def resume(self) -> int | None:
        """Gets ready for another worker. Returns the tokens that the last one added, or None if it cannot go on."""
        return 0

    async def wait_for(self, look: Callable[[], T], timeout_s: float) -> T | None:
        """Waits for workers. The time allowed in the queue starts anew if there were none."""
        if found := look():
            return found
        found_later = await self.cluster.changes.until(look, timeout_s)
        self.context.progress_s = time.monotonic()
        return found_later


class Receiver(ABC, Generic[T]):
    """Takes the outputs of one request, from however many workers they come."""

    decoder: msgspec.msgpack.Decoder[T]
    # These are what the engine has reported.
    cached_tokens: int | None = None
    loads: tuple[KvLoad, ...] = ()
    prompt_tokens = 0

    @property
    def finished(self) -> bool:
        """Says whether no more outputs are wanted."""
        return False

    @abstractmethod
    def push(self, output: T) -> bool:
        """Never waits. It returns False when it has finished, or wants a `drain` before the next output."""

    def text_writer(self) -> Callable[[str], bool] | None:
        """If the last output held nothing but one choice's text, this may give a cheaper way to push more of it."""
        return None

    async def drain(self) -> None:
        """Waits until more outputs are welcome."""

    @abstractmethod
    def resume(self) -> bytes | None:
        """Returns the packed tokens that the next worker must continue from, or None if that cannot be done."""


class LastOutput(Receiver[T]):
    """Receives an answer that is one output, such as an embedding."""

    def __init__(self, decoder: msgspec.msgpack.Decoder[T]) -> None:
        self.decoder = decoder
        self._output: T | None = None

    def push(self, output: T) -> bool:
        self._output = output
        return True

    def resume(self) -> bytes:
        return b""

    def output(self) -> T:
        if self._output is None:
            raise RequestError(Fault.INTERNAL, "The engine gave no answer.")
        return self._output


def no_worker(message: str) -> RequestError:
    return RequestError(Fault.UNAVAILABLE, message, code="no_worker")


def workers_gone(message: str) -> WorkersGone:
    return WorkersGone(Fault.UNAVAILABLE, message, code="no_worker")


def no_worker_within(waited_s: float) -> RequestError:
    return no_worker(f"This model has had no worker for {waited_s:g} s. Try again.")


def only_other_workers() -> RequestError:
    """Waiting would only stall a request that the remaining workers can answer once it is sent again."""
    return workers_gone(
        "The workers that this request was prepared for are gone. Those that remain differ in "
        "weights, tokenizer or context length, so they cannot continue it. Send it again."
    )
