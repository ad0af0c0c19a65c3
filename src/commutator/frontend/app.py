"""The HTTP routes."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from typing import Any

from commutator.frontend.answers import gather
from commutator.frontend.asgi import ClientGone, Headers, Receive, Scope, Send, read_json, send_json, while_connected
from commutator.frontend.openai_format import ChatReply, CompletionReply, Reply, error_events, error_response
from commutator.pipeline.catalog import Catalog
from commutator.pipeline.generation import Generation
from commutator.protocol.errors import Fault, RequestError, invalid
from commutator.protocol.openai import ChatRequest, CompletionRequest

log = logging.getLogger(__name__)

_MODEL_PATH = "/v1/models/"
_RETRY_SOON = ((b"retry-after", b"1"),)
_STREAM_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    # Otherwise nginx holds the events back.
    (b"x-accel-buffering", b"no"),
)


class Exchange:
    """One request and its response."""

    __slots__ = ("path", "receive", "send", "streaming")

    def __init__(self, path: str, receive: Receive, send: Send) -> None:
        self.path = path
        self.receive = receive
        self.send = send
        self.streaming = False

    async def fail(self, error: RequestError) -> None:
        if self.streaming:
            await self.send({"type": "http.response.body", "body": error_events(error)})
        else:
            await send_json(self.send, *error_response(error), _RETRY_SOON if error.fault.retryable else ())

    async def answer(self, reply: Reply, generation: Generation, *, stream: bool | None) -> None:
        respond = self._stream if stream else self._send_whole
        await while_connected(self.receive, respond(reply, generation, ((b"x-request-id", reply.id.encode()),)))

    async def _send_whole(self, reply: Reply, generation: Generation, headers: Headers) -> None:
        await send_json(self.send, 200, reply.whole(await gather(generation), generation.usage), headers)

    async def _stream(self, reply: Reply, generation: Generation, headers: Headers) -> None:
        send = self.send
        async with aclosing(generation.deltas) as deltas:
            # Until the first delta, a refusal can still be a plain HTTP error.
            first = await anext(deltas)
            opening = reply.opening_events(generation.choices) + reply.events(first)
            await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS + headers})
            self.streaming = True
            await send({"type": "http.response.body", "body": opening, "more_body": True})
            async for ready in deltas:
                await send({"type": "http.response.body", "body": reply.events(ready), "more_body": True})
        await send({"type": "http.response.body", "body": reply.closing_events(generation.usage)})


class App:
    """An ASGI application."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._routes: dict[str, tuple[str, Callable[[Exchange], Awaitable[None]]]] = {
            "/v1/chat/completions": ("POST", self._chat),
            "/v1/completions": ("POST", self._complete),
            "/v1/models": ("GET", self._list_models),
            _MODEL_PATH: ("GET", self._show_model),
            "/health": ("GET", self._health),
            "/live": ("GET", self._live),
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = Exchange(scope["path"], receive, send)
        try:
            await self._dispatch(scope["method"], exchange)
        except ClientGone:
            pass
        except RequestError as error:
            await exchange.fail(error)
        except asyncio.CancelledError:
            # The server cancels what is still running when its time to shut down is up.
            await exchange.fail(RequestError(Fault.UNAVAILABLE, "The server is shutting down. Try again."))
        except Exception:
            log.exception("A request failed in the frontend")
            await exchange.fail(RequestError(Fault.INTERNAL, "The frontend failed. Its log has the cause."))

    async def _dispatch(self, method: str, exchange: Exchange) -> None:
        route = self._routes.get(_MODEL_PATH if exchange.path.startswith(_MODEL_PATH) else exchange.path)
        if route is None:
            known = ", ".join(path for path in self._routes if path != _MODEL_PATH)
            raise RequestError(Fault.NOT_FOUND, f"There is no such path. Try {known}.")
        allowed, handler = route
        if method == allowed or (method, allowed) == ("HEAD", "GET"):
            await handler(exchange)
        else:
            _, body = error_response(invalid(f"This path takes {allowed}.", code="method_not_allowed"))
            await send_json(exchange.send, 405, body, ((b"allow", allowed.encode()),))

    async def _chat(self, exchange: Exchange) -> None:
        request = ChatRequest.parse(await read_json(exchange.receive))
        model, pipeline = self._catalog.find(request.model)
        reply = ChatReply(model, request)
        await exchange.answer(reply, await pipeline.chat(request, reply.id), stream=request.stream)

    async def _complete(self, exchange: Exchange) -> None:
        request = CompletionRequest.parse(await read_json(exchange.receive))
        model, pipeline = self._catalog.find(request.model)
        reply = CompletionReply(model, request)
        await exchange.answer(reply, await pipeline.complete(request, reply.id), stream=request.stream)

    async def _list_models(self, exchange: Exchange) -> None:
        await send_json(exchange.send, 200, {"object": "list", "data": list(map(self._describe, self._catalog.models))})

    async def _show_model(self, exchange: Exchange) -> None:
        if not (name := exchange.path.removeprefix(_MODEL_PATH)):
            await self._list_models(exchange)
            return
        self._catalog.find(name)
        await send_json(exchange.send, 200, self._describe(name))

    def _describe(self, name: str) -> dict[str, Any]:
        offers = self._catalog.models[name]
        return {
            "id": name,
            "object": "model",
            "created": offers[0].created,
            "owned_by": "commutator",
            "max_model_len": min((o.card.tokens.context_length for o in offers if o.card.tokens), default=None),
        }

    async def _health(self, exchange: Exchange) -> None:
        models = {name: {"workers": self._catalog.workers_of(name)} for name in self._catalog.models}
        if models:
            await send_json(exchange.send, 200, {"status": "ready", "models": models})
        else:
            await send_json(exchange.send, 503, {"status": "no workers", "models": models}, _RETRY_SOON)

    async def _live(self, exchange: Exchange) -> None:
        await send_json(exchange.send, 200, {"status": "live"})
