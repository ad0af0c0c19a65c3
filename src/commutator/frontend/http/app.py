"""The HTTP routes."""

import asyncio
import hmac
import logging
import os
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

from commutator.frontend.apis import ANTHROPIC_PATH, APIS, Api, Call
from commutator.frontend.formats import anthropic, openai
from commutator.frontend.formats.reply import STATUS
from commutator.frontend.http.asgi import (
    ClientGone,
    Receive,
    Scope,
    Send,
    header,
    read_json,
    send_body,
    send_json,
)
from commutator.frontend.http.connection import SHORTCUT, Shortcut
from commutator.frontend.http.event_stream import EventStream, Flusher
from commutator.frontend.http.openapi import openapi_document
from commutator.frontend.monitoring.monitor import Monitor
from commutator.frontend.monitoring.page import page
from commutator.pipeline.observer import Observation
from commutator.protocol.errors import Fault, RequestError, invalid
from commutator.telemetry import tracing

log = logging.getLogger(__name__)

_MODEL_PATH = "/v1/models/"
_NO_SPAN = nullcontext()
_RETRY_SOON = ((b"retry-after", b"1"),)
_ASK_FOR_KEY = ((b"www-authenticate", b"Bearer"),)
# The page checks the key itself, to ask a browser for it.
_OPEN_PATHS = ("/health", "/live", "/")


class Exchange:
    """One request and its response."""

    __slots__ = ("_flusher", "client_left", "events", "receive", "scope", "send", "shortcut")

    def __init__(self, scope: Scope, receive: Receive, send: Send, flusher: Flusher) -> None:
        self.scope = scope
        self.receive = receive
        self.send = send
        # Taken out, or the scope and the connection would keep each other for the garbage collector.
        self.shortcut: Shortcut = scope.pop(SHORTCUT)
        self.client_left = False
        self.events: EventStream | None = None
        self._flusher = flusher

    async def answer(self, call: Call) -> None:
        if call.stream:
            self.events = EventStream(self.shortcut, self._flusher, call.reply, call.generation, call.headers)
            await self.events.end(self.send, call.reply.closing_events(await call.generation.run(self.events)))
        else:
            await send_json(self.send, 200, await call.whole(), call.headers())

    async def fail(self, error: RequestError) -> None:
        if self.events and self.events.has_output:
            await self.events.end(self.send, self.events.reply.error_events(error))
            return
        api = anthropic if self.scope["path"].startswith(ANTHROPIC_PATH) else openai
        headers = _RETRY_SOON if error.fault.retryable else _ASK_FOR_KEY if error.fault is Fault.UNAUTHORIZED else ()
        await send_json(self.send, STATUS[error.fault], api.error_body(error), headers)


class App:
    """An ASGI application."""

    def __init__(self, monitor: Monitor, api_key: str | None, dynamo_metrics: bool) -> None:
        self._monitor = monitor
        self._catalog = monitor.catalog
        self._dynamo_metrics = dynamo_metrics
        self._api_key = api_key and os.fsencode(api_key)
        self._draining = False
        self._requests: set[asyncio.Task[Any]] = set()
        self._flusher = Flusher()
        self._routes: dict[str, tuple[str, Callable[[Exchange], Awaitable[None]]]] = {
            **{path: ("POST", partial(self._post, api)) for path, api in APIS.items()},
            "/v1/models": ("GET", self._list_models),
            _MODEL_PATH: ("GET", self._show_model),
            "/": ("GET", self._page),
            "/status": ("GET", self._status),
            "/metrics": ("GET", self._metrics),
            "/openapi.json": ("GET", self._openapi),
            "/health": ("GET", self._health),
            "/live": ("GET", self._live),
        }

    async def drain(self, timeout_s: float) -> None:
        """Refuse new work, give the requests in flight time to finish, and end the rest with an error."""
        self._draining = True
        if self._requests:
            _, late = await asyncio.wait(self._requests, timeout=timeout_s)
            for request in late:
                request.cancel()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = Exchange(scope, receive, send, self._flusher)
        task = asyncio.current_task()
        assert task is not None
        self._requests.add(task)
        try:
            await self._dispatch(exchange)
        except ClientGone:
            pass
        except RequestError as error:
            await exchange.fail(error)
        except asyncio.CancelledError:
            if not exchange.client_left:
                await exchange.fail(_shutting_down())
        except Exception:
            log.exception("A request failed in the frontend")
            await exchange.fail(RequestError(Fault.INTERNAL, "The frontend failed. Its log has the cause."))
        finally:
            self._requests.remove(task)
            if exchange.events:
                exchange.events.abandon()

    def _has_key(self, exchange: Exchange) -> bool:
        if not self._api_key:
            return True
        scheme, _, token = header(exchange.scope, b"authorization").partition(b" ")
        offered = token.strip() if scheme.lower() == b"bearer" else header(exchange.scope, b"x-api-key")
        return hmac.compare_digest(offered, self._api_key)

    async def _dispatch(self, exchange: Exchange) -> None:
        method, path = exchange.scope["method"], exchange.scope["path"]
        if path not in _OPEN_PATHS:
            if not self._has_key(exchange):
                message = "Send the API key as `Authorization: Bearer KEY`."
                raise RequestError(Fault.UNAUTHORIZED, message, code="invalid_api_key")
            if self._draining:
                raise _shutting_down()
        route = self._routes.get(_MODEL_PATH if path.startswith(_MODEL_PATH) else path)
        if route is None:
            known = ", ".join(path for path in self._routes if path != _MODEL_PATH)
            raise RequestError(Fault.NOT_FOUND, f"There is no such path. Try {known}.")
        allowed, handler = route
        if method == allowed or (method, allowed) == ("HEAD", "GET"):
            await handler(exchange)
        else:
            body = openai.error_body(invalid(f"This path takes {allowed}.", code="method_not_allowed"))
            await send_json(exchange.send, 405, body, ((b"allow", allowed.encode()),))

    async def _post(self, api: Api, exchange: Exchange) -> None:
        observer, outcome = self._catalog.observer, "cancelled"
        with _span_for(exchange.scope) if tracing.is_on() else _NO_SPAN as span:
            observation = observer.begin()
            try:
                await self._answer(api, exchange, observation)
                outcome = "ok"
            except RequestError as error:
                outcome = error.fault.value
                raise
            except Exception as error:
                outcome = outcome if isinstance(error, ClientGone) else Fault.INTERNAL.value
                raise
            finally:
                observer.end(observation, exchange.scope["path"], outcome)
                if span:
                    span.set_attributes(observation.as_attributes())

    async def _answer(self, api: Api, exchange: Exchange, observation: Observation) -> None:
        request = api.request.parse(await read_json(exchange.scope, exchange.receive, exchange.shortcut))
        task = asyncio.current_task()
        assert task is not None

        def leave() -> None:
            exchange.client_left = True
            task.cancel()

        exchange.shortcut.join_head_and_body()
        exchange.shortcut.on_disconnect(leave)
        try:
            if self._catalog.on_demand:
                await self._catalog.wake(request.model)
            result = await api.prepare(self._catalog, request)
            if isinstance(result, Call):
                observation.id, observation.streamed = result.reply.id, bool(result.stream)
                tracing.request_id.set(observation.id)
                await exchange.answer(result)
            else:
                await send_json(exchange.send, 200, result)
        finally:
            exchange.shortcut.on_disconnect(None)

    async def _metrics(self, exchange: Exchange) -> None:
        # Imported here, so that a frontend which nobody scrapes does not pay for it.
        from commutator.frontend.monitoring.metrics import metrics_page
        from commutator.telemetry.prometheus import CONTENT_TYPE

        snapshots, several = await self._monitor.snapshots(), self._monitor.siblings.count > 1
        body = metrics_page(self._catalog, snapshots, several=several, dynamo_names=self._dynamo_metrics)
        await send_body(exchange.send, 200, CONTENT_TYPE.encode(), body)

    async def _page(self, exchange: Exchange) -> None:
        """It holds no data. Without the key, all that it can do is to ask for it."""
        body, headers = page()
        status, challenge = (200, ()) if self._has_key(exchange) else (401, _ASK_FOR_KEY)
        await send_body(exchange.send, status, b"text/html; charset=utf-8", body, headers + challenge)

    async def _status(self, exchange: Exchange) -> None:
        await send_json(exchange.send, 200, await self._monitor.overview())

    async def _openapi(self, exchange: Exchange) -> None:
        await send_json(exchange.send, 200, openapi_document())

    async def _list_models(self, exchange: Exchange) -> None:
        await send_json(exchange.send, 200, {"object": "list", "data": list(map(self._describe, self._catalog.listed))})

    async def _show_model(self, exchange: Exchange) -> None:
        if not (name := exchange.scope["path"].removeprefix(_MODEL_PATH)):
            await self._list_models(exchange)
            return
        if name not in self._catalog.listed:
            self._catalog.find(name)
        await send_json(exchange.send, 200, self._describe(name))

    def _describe(self, name: str) -> dict[str, Any]:
        offers = self._catalog.models.get(name, [])
        return {
            "id": name,
            "object": "model",
            "created": offers[0].created if offers else 0,
            "owned_by": "commutator",
            "max_model_len": min((o.card.tokens.context_length for o in offers if o.card.tokens), default=None),
        }

    async def _health(self, exchange: Exchange) -> None:
        catalog = self._catalog
        status = "draining" if self._draining else "ready" if catalog.listed else "no workers"
        body: dict[str, Any] = {"status": status}
        if self._has_key(exchange):
            body["models"] = {name: {"workers": catalog.workers_of(name)} for name in catalog.listed}
        if status == "ready":
            await send_json(exchange.send, 200, body)
        else:
            await send_json(exchange.send, 503, body, _RETRY_SOON)

    async def _live(self, exchange: Exchange) -> None:
        await send_json(exchange.send, 200, {"status": "live"})


def _span_for(scope: Scope) -> AbstractContextManager[Any]:
    parents = (header(scope, name).decode("latin-1") for name in (b"traceparent", b"tracestate"))
    return tracing.span(f"POST {scope['path']}", *parents)


def _shutting_down() -> RequestError:
    return RequestError(Fault.UNAVAILABLE, "The server is shutting down. Try again.")
