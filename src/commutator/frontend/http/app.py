"""Takes each HTTP request: checks its key, gives it a context, hands it to its API, and sends the answer or error."""

import asyncio
import hmac
import logging
import os
import re
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from commutator.frontend.apis import APIS
from commutator.frontend.formats import openai
from commutator.frontend.formats.api import Prepared, new_context
from commutator.frontend.formats.reply import STATUS
from commutator.frontend.http.asgi import (
    ClientGone,
    Headers,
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
from commutator.frontend.http.pages import ASK_FOR_KEY, MODEL_PATH, RETRY_SOON, Pages, Visit
from commutator.frontend.monitoring.monitor import Monitor
from commutator.protocol.errors import Fault, RequestError, invalid
from commutator.telemetry import tracing
from commutator.telemetry.request_log import RequestLog
from commutator.telemetry.requests import span_attributes

log = logging.getLogger(__name__)

# The page checks the key itself, to ask a browser for it.
_OPEN_PATHS = ("/health", "/live", "/")
_ID_HEADERS = (b"x-request-id", b"x-client-request-id")
# A client's id goes into a header and the log, so anything but a short run of visible ASCII is ignored.
_SAFE_ID = re.compile(rb"[!-~]{1,512}")
# This is nginx's status for a client that left before any answer.
_CLIENT_LEFT = 499
_METHOD_NOT_ALLOWED = "method_not_allowed"


class Exchange:
    """Holds one request and its response."""

    __slots__ = ("api", "client_left", "context", "events", "path", "receive", "scope", "send", "shortcut", "status")

    def __init__(self, scope: Scope, receive: Receive, send: Send, path: str) -> None:
        self.scope = scope
        self.receive = receive
        self.send = send
        self.path = path
        self.api = APIS.get(path)
        self.context = new_context(self.api.id_prefix) if self.api else new_context()
        for name, value in scope["headers"]:
            if name in _ID_HEADERS and _SAFE_ID.fullmatch(value):
                self.context.client_id = value.decode()
        # It is taken out, or the scope and the connection would keep each other for the garbage collector.
        self.shortcut: Shortcut = scope.pop(SHORTCUT)
        self.client_left = False
        self.events: EventStream | None = None
        self.status = _CLIENT_LEFT

    def start_response(self, status: int = 200) -> Headers:
        """Notes the status, and returns the headers that let a client follow its request."""
        self.status, context = status, self.context
        request_id = (context.client_id or context.id).encode()
        headers: Headers = ((b"x-request-id", request_id),)
        if self.api and self.api.id_header:
            headers += ((self.api.id_header, request_id),)
        if context.reservation:
            predicted = (b"x-commutator-predicted-cached-tokens", b"%d" % context.reservation.cached_tokens)
            headers += ((b"x-commutator-worker", context.worker.encode()), predicted)
        if context.ignored_tools:
            headers += ((b"x-commutator-ignored-tools", _listed(context.ignored_tools)),)
        if context.ignored_keywords:
            headers += ((b"x-commutator-ignored-schema-keywords", _listed(context.ignored_keywords)),)
        if context.warning:
            headers += ((b"x-commutator-warning", context.warning.encode()),)
        return headers

    async def fail(self, error: RequestError, allowed: str) -> None:
        if self.events and self.events.has_output:
            await self.events.end(self.send, self.events.reply.error_events(error))
            return
        status = STATUS[error.fault]
        headers: Headers = RETRY_SOON if error.fault.retryable else ASK_FOR_KEY if status == 401 else ()
        if error.code == _METHOD_NOT_ALLOWED:
            status, headers = 405, ((b"allow", allowed.encode()),)
        near = (api.error_body for path, api in APIS.items() if self.path.startswith(path))
        await send_json(self.send, status, next(near, openai.error_body)(error), self.start_response(status) + headers)


class App:
    """This is the ASGI application."""

    def __init__(self, monitor: Monitor, api_key: str | None, dynamo_metrics: bool) -> None:
        self._catalog = monitor.catalog
        self._metrics = monitor.requests
        self._log = RequestLog()
        self._pages = Pages(monitor, dynamo_metrics)
        self._api_key = api_key and os.fsencode(api_key)
        self._draining = False
        self._requests: set[asyncio.Task[Any]] = set()
        self._flusher = Flusher()
        self._routes: dict[str, tuple[str, Callable[[Exchange], Awaitable[None]]]] = {
            **dict.fromkeys(APIS, ("POST", self._answer)),
            **dict.fromkeys(self._pages.routes, ("GET", self._show)),
        }

    async def drain(self, timeout_s: float) -> None:
        """Refuses new work, gives the requests in flight time to finish, and ends the rest with an error."""
        self._draining = True
        self._log.flush()
        if self._requests:
            _, late = await asyncio.wait(self._requests, timeout=timeout_s)
            for request in late:
                request.cancel()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = Exchange(scope, receive, send, self._route_of(scope["path"]))
        if not (exchange.api and tracing.is_on()):
            await self._handle(exchange)
            return
        parents = (header(scope, name).decode("latin-1") for name in (b"traceparent", b"tracestate"))
        with tracing.span(f"POST {exchange.path}", *parents) as span:
            exchange.context.traceparent = tracing.traceparent()
            if error := await self._handle(exchange):
                tracing.mark_failed(span, error)
            span.set_attributes(span_attributes(exchange.context))

    def _route_of(self, path: str) -> str:
        """A base URL that was typed with a slash at its end leaves a stray one in the path."""
        if path in APIS:
            return path
        path = "/" + "/".join(filter(None, path.split("/")))
        return MODEL_PATH if path.startswith(MODEL_PATH) else path

    async def _handle(self, exchange: Exchange) -> RequestError | None:
        """Every request ends here exactly once, and is then counted and logged."""
        context, task = exchange.context, asyncio.current_task()
        assert task is not None
        allowed, handler = self._routes.get(exchange.path, ("", self._not_found))
        error, outcome = None, "cancelled"
        self._requests.add(task)
        tracing.request_id.set(context.id)
        if exchange.api:
            self._metrics.begin(context)
        try:
            try:
                self._admit(exchange, allowed)
                await handler(exchange)
                outcome = "ok"
            except ClientGone:
                pass
            except RequestError as raised:
                error = raised
            except asyncio.CancelledError:
                error = None if exchange.client_left else _shutting_down()
            except Exception:
                log.exception("A request failed in the frontend")
                error = RequestError(Fault.INTERNAL, "The frontend failed. Its log has the cause.")
            if error:
                outcome = error.fault.value
                await exchange.fail(error, allowed)
        finally:
            self._requests.remove(task)
            if exchange.events:
                exchange.events.abandon()
            if exchange.api:
                self._metrics.end(context, exchange.path, outcome)
            if exchange.api or error:
                # An unknown path is the client's own text, and stays out of the log.
                self._log.add(
                    context, allowed and exchange.path, exchange.status, outcome, error.code if error else None
                )
            if self._draining:
                self._log.flush()
        return error

    def _admit(self, exchange: Exchange, allowed: str) -> None:
        if exchange.path not in _OPEN_PATHS:
            if not self._has_key(exchange):
                message = "Send the API key as `Authorization: Bearer KEY`."
                raise RequestError(Fault.UNAUTHORIZED, message, code="invalid_api_key")
            if self._draining:
                raise _shutting_down()
        method = exchange.scope["method"]
        if allowed and method != allowed and (method, allowed) != ("HEAD", "GET"):
            raise invalid(f"This path takes {allowed}.", code=_METHOD_NOT_ALLOWED)

    def _has_key(self, exchange: Exchange) -> bool:
        if not self._api_key:
            return True
        scheme, _, token = header(exchange.scope, b"authorization").partition(b" ")
        offered = token.strip() if scheme.lower() == b"bearer" else header(exchange.scope, b"x-api-key")
        return hmac.compare_digest(offered, self._api_key)

    async def _answer(self, exchange: Exchange) -> None:
        api, context, shortcut, task = exchange.api, exchange.context, exchange.shortcut, asyncio.current_task()
        assert api is not None
        assert task is not None
        request = api.request.parse(await read_json(exchange.scope, exchange.receive, shortcut))

        def leave() -> None:
            exchange.client_left = True
            task.cancel()

        shortcut.join_head_and_body()
        shortcut.on_disconnect(leave)
        try:
            pipeline = await self._catalog.find(context, request.model, api.task)
            result = await api.prepare(context, pipeline, request)
            if isinstance(result, Prepared) and result.stream:
                context.streamed, reply, generation = True, result.reply, result.generation
                events = exchange.events = EventStream(
                    shortcut, self._flusher, reply, generation, exchange.start_response
                )
                await events.end(exchange.send, reply.closing_events(await generation.run(events)))
            else:
                body = await result.whole() if isinstance(result, Prepared) else result
                await send_json(exchange.send, 200, body, exchange.start_response())
        finally:
            shortcut.on_disconnect(None)

    async def _show(self, exchange: Exchange) -> None:
        visit = Visit(exchange.scope["path"], self._has_key(exchange), self._draining)
        status, content_type, body, headers = await self._pages.routes[exchange.path](visit)
        await send_body(exchange.send, status, content_type, body, exchange.start_response(status) + headers)

    async def _not_found(self, exchange: Exchange) -> None:
        known = ", ".join(path for path in self._routes if path != MODEL_PATH)
        raise RequestError(Fault.NOT_FOUND, f"There is no such path. Try {known}.")


def _listed(names: Sequence[str]) -> bytes:
    """The names are a client's own text, so they are cut to what is safe in a header."""
    return ", ".join(
        re.sub(r"[^\w.-]", "_", name[:64], flags=re.ASCII) for name in [*dict.fromkeys(names)][:32]
    ).encode()


def _shutting_down() -> RequestError:
    return RequestError(Fault.UNAVAILABLE, "The server is shutting down. Try again.")
