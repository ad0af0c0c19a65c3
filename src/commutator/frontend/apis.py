"""The routes that take a body. HTTP and batch files both come through here."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from msgspec import Struct

from commutator.frontend.formats.answers import gather
from commutator.frontend.formats.anthropic import MessagesReply, MessagesRequest
from commutator.frontend.formats.openai import ChatReply, CompletionReply, embeddings_response
from commutator.frontend.formats.reply import Reply, new_id
from commutator.frontend.formats.responses import ResponsesReply, ResponsesRequest
from commutator.frontend.http.asgi import Headers
from commutator.pipeline.catalog import Catalog
from commutator.pipeline.generation import Generation
from commutator.protocol.openai import ROUTES, ChatRequest, CompletionRequest, EmbeddingRequest, Request


class Call(Struct):
    """A request that has passed every check, and has not been sent yet."""

    reply: Reply
    generation: Generation
    stream: bool | None

    def headers(self) -> Headers:
        """Call once there is output, when the request has been routed."""
        reservation = self.generation.first.reservation
        if reservation is None:
            # Another choice was routed and answered first.
            return ((b"x-request-id", self.reply.id.encode()),)
        worker = (
            b"%x/%d" % (reservation.instance, reservation.rank) if reservation.rank else b"%x" % reservation.instance
        )
        return (
            (b"x-request-id", self.reply.id.encode()),
            (b"x-commutator-worker", worker),
            (b"x-commutator-predicted-cached-tokens", b"%d" % reservation.cached_tokens),
        )

    async def whole(self) -> dict[str, Any]:
        return self.reply.whole(*await gather(self.generation))


@dataclass(frozen=True)
class Api:
    summary: str
    request: type[Request]
    # Gives the response itself where there is nothing to stream.
    prepare: Callable[[Catalog, Any], Awaitable[Call | dict[str, Any]]]


async def _chat(catalog: Catalog, request: ChatRequest) -> Call:
    model, pipeline = catalog.find(request.model, "chat")
    reply = ChatReply(model, request)
    return Call(reply, await pipeline.chat(request, reply.id), request.stream)


async def _complete(catalog: Catalog, request: CompletionRequest) -> Call:
    model, pipeline = catalog.find(request.model, "completions")
    reply = CompletionReply(model, request)
    return Call(reply, await pipeline.complete(request, reply.id), request.stream)


async def _translated(catalog: Catalog, request: MessagesRequest | ResponsesRequest) -> Call:
    model, pipeline = catalog.find(request.model, "chat")
    reply = (MessagesReply if isinstance(request, MessagesRequest) else ResponsesReply)(model, request)
    return Call(reply, await pipeline.chat(request.as_chat(), reply.id), request.stream)


async def _count_tokens(catalog: Catalog, request: MessagesRequest) -> dict[str, Any]:
    _, pipeline = catalog.find(request.model, "chat")
    return {"input_tokens": await pipeline.count_tokens(request.as_chat(), new_id("count-"))}


async def _embed(catalog: Catalog, request: EmbeddingRequest) -> dict[str, Any]:
    model, pipeline = catalog.find(request.model, "embeddings")
    return embeddings_response(model, request, *await pipeline.embed(request, new_id("embd-")))


ANTHROPIC_PATH = "/v1/messages"
APIS = {
    ROUTES["chat"]: Api("Answer a conversation", ChatRequest, _chat),
    ROUTES["completions"]: Api("Continue a text", CompletionRequest, _complete),
    ROUTES["embeddings"]: Api("Turn texts into vectors", EmbeddingRequest, _embed),
    "/v1/responses": Api("Answer a conversation, as OpenAI's Responses API does", ResponsesRequest, _translated),
    ANTHROPIC_PATH: Api("Answer a conversation, as Anthropic's API does", MessagesRequest, _translated),
    f"{ANTHROPIC_PATH}/count_tokens": Api("Count a conversation's tokens", MessagesRequest, _count_tokens),
}
