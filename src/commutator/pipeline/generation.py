"""What the pipeline gives an input: the pieces of an answer, whichever engine made them."""

from abc import ABC, abstractmethod
from array import array
from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias

from msgspec import Struct

from commutator.protocol.messages import TextRequest, TokenRequest
from commutator.protocol.openai import ChatRequest, CompletionRequest, EmbeddingRequest

Vector: TypeAlias = "array[float]"


class TokenLogprob(Struct):
    """In the shape of OpenAI's chat logprobs."""

    token: str
    # None for the first token of an echoed prompt.
    logprob: float | None
    bytes: list[int] | None = None


class TokenLogprobs(TokenLogprob):
    top_logprobs: list[TokenLogprob] = []


class Delta(Struct, gc=False):
    """The next piece of one choice. Each choice's last delta, and no other, has a finish reason."""

    index: int
    text: str
    finish_reason: str | None = None
    logprobs: list[TokenLogprobs] | None = None
    # Other fields of a chat delta, such as `tool_calls`.
    extra: dict[str, Any] | None = None
    # The stop string that ended the choice.
    stop: str | None = None


class Sink(ABC):
    """Takes a generation's deltas, as a socket takes writes."""

    __slots__ = ()

    @abstractmethod
    def put(self, delta: Delta) -> bool:
        """Always takes the delta, and never waits. False asks for a `drain` before the next."""

    async def drain(self) -> None:  # noqa: B027
        """Wait until more is welcome."""

    @abstractmethod
    def start_over(self) -> bool:
        """Forget the deltas so far. False if the client has seen some."""


class Usage(Struct):
    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached_tokens: int = 0
    reasoning_tokens: int = 0


class Generation(Struct):
    """A request that is ready to be sent. `run` sends it and feeds the sink to the end; cancelling that cancels it."""

    choices: int
    run: Callable[[Sink], Awaitable[Usage]]
    # Its reservation says where the first choice was routed, once it has been.
    first: TokenRequest | TextRequest
    # Zero where only the engine can count.
    prompt_tokens: int = 0


class Pipeline(ABC):
    """Serves one model card."""

    can_chat = True

    async def speed_up(self) -> None:  # noqa: B027
        """Loads what makes it cheaper. It serves meanwhile."""

    @abstractmethod
    async def chat(self, request: ChatRequest, request_id: str) -> Generation: ...

    @abstractmethod
    async def complete(self, request: CompletionRequest, request_id: str) -> Generation: ...

    @abstractmethod
    async def embed(self, request: EmbeddingRequest, request_id: str) -> tuple[list[Vector], int]:
        """A vector for each input, and the count of their tokens."""

    @abstractmethod
    async def count_tokens(self, request: ChatRequest, request_id: str) -> int: ...
