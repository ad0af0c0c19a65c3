"""Takes each HTTP request: checks its key, gives it a context, hands it to its API, and sends the answer or error."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Collection
from functools import partial
from typing import TYPE_CHECKING, Any

from commutator.frontend.apis import APIS
from commutator.frontend.formats.api import Prepared
from commutator.frontend.formats.responses_history import STORAGE_OFF
from commutator.frontend.http.exchange import METHOD_NOT_ALLOWED, Exchange
from commutator.frontend.http.lora_routes import LORA_PATH, LORAS, LoraRequest, Loras
from commutator.frontend.http.pages import MODEL_PATH, Pages, Visit
from commutator.frontend.http.reading import read_request
from commutator.frontend.http.request import ClientGone, HttpRequest
from commutator.frontend.http.stored_routes import ID, STORED_ROUTES, Call, Download, StoredRoute
from commutator.frontend.monitoring.monitor import Monitor
from commutator.frontend.tenants.gate import OPERATOR
from commutator.protocol.errors import RATE_LIMITED, Fault, RequestError, WorkersGone, invalid
from commutator.telemetry import tracing
from commutator.telemetry.request_log import RequestLog
from commutator.telemetry.requests import span_attributes

if TYPE_CHECKING:
    from commutator.frontend.stored.service import StorageService

log = logging.getLogger(__name__)

# The page checks the key itself, to ask a browser for it.
_OPEN_PATHS = ("/health", "/live", "/")
# A name follows each of these, and may have slashes.
_NAMED_PATHS = (MODEL_PATH, LORA_PATH)
# A request is prepared again if its model is replaced or stopped before it has any output.
_TRIES_LEFT = (2, 1, 0)
# A request that is cancelled gets this long to send its error.
_ENDING_S = 1.0
_STORED_PATHS = frozenset(route.path for route in STORED_ROUTES)
# OpenAI has these routes and we do not. A client that looks for one must get a 404, and not a stored response's 405.
_NOT_IDS = ("/v1/responses/compact", "/v1/responses/input_tokens")


class App:
    def __init__(self, monitor: Monitor, dynamo_metrics: bool, storage: "StorageService | None" = None) -> None:
        self._storage = storage
        self._apis = storage.apis if storage else APIS
        self._catalog = monitor.catalog
        self._metrics = monitor.requests
        self._log = RequestLog()
        self._pages = Pages(monitor, dynamo_metrics)
        self._gate = monitor.gate
        self._loras = Loras(monitor.catalog)
        self._draining = False
        self._requests: set[asyncio.Task[Any]] = set()
        # This maps a path to its methods, and each of those to its handler.
        self._routes: dict[str, dict[str, Callable[[Exchange], Awaitable[None]]]] = {
            **{path: {"POST": self._answer} for path in APIS},
            **{path: {"GET": self._show} for path in self._pages.routes},
            LORAS: dict.fromkeys(("GET", "POST"), self._use_loras),
            LORA_PATH: {"DELETE": self._use_loras},
        }
        for route in STORED_ROUTES:
            self._routes.setdefault(route.path, {})[route.method] = partial(self._use_storage, route)

    async def drain(self, timeout_s: float) -> None:
        """Refuses new work, gives the requests in flight time to finish, and ends the rest with an error."""
        self._draining = True
        self._log.flush()
        if self._requests:
            _, late = await asyncio.wait(self._requests, timeout=timeout_s)
            for request in late:
                request.cancel()
            if late:
                await asyncio.wait(late, timeout=_ENDING_S)

    async def __call__(self, http: HttpRequest) -> None:
        path = self._route_of(http.path)
        exchange = Exchange(http, path, self._apis.get(path))
        if not (exchange.api and tracing.is_on()):
            await self._handle(exchange)
            return
        parents = (http.headers.get(name, b"").decode("latin-1") for name in (b"traceparent", b"tracestate"))
        with tracing.span(f"POST {exchange.path}", *parents) as span:
            exchange.context.traceparent = tracing.traceparent()
            if error := await self._handle(exchange):
                tracing.mark_failed(span, error)
            span.set_attributes(span_attributes(exchange.context))

    def _route_of(self, path: str) -> str:
        if path in APIS:
            return path
        segments = _segments(path)
        path, with_id = "/" + "/".join(segments), "/".join(["", *segments[:2], ID, *segments[3:]])
        if with_id in _STORED_PATHS and len(segments) > 2 and path not in _NOT_IDS:
            return with_id
        return next(filter(path.startswith, _NAMED_PATHS), path)

    async def _handle(self, exchange: Exchange) -> RequestError | None:
        """Every request ends here exactly once, and is then counted and logged."""
        context, task = exchange.context, asyncio.current_task()
        assert task is not None
        method, allowed = exchange.http.method, self._routes.get(exchange.path, {})
        handler = allowed.get("GET" if method == "HEAD" else method)
        # An unknown path or method is the client's own text, and stays out of the log and the metrics.
        route, counted = exchange.path if allowed else "", exchange.api is not None
        if not counted and handler and route in _STORED_PATHS:
            # These paths have several methods. A space would split the field in a plain log line.
            route, counted = f"{method}:{route}", True
        error, outcome = None, "cancelled"
        self._requests.add(task)
        tracing.request_id.set(context.id)
        if counted:
            self._metrics.begin(context)
        try:
            try:
                self._admit(exchange)
                if handler is None:
                    raise self._no_route(allowed)
                await handler(exchange)
                outcome = "ok"
            except ClientGone:
                pass
            except RequestError as raised:
                # Its traceback leads back to this frame, and would keep the body until the next garbage collection.
                error = raised.with_traceback(None)
            except asyncio.CancelledError:
                error = None if exchange.http.left else _shutting_down()
            except Exception:
                log.exception("A request failed in the frontend")
                error = RequestError(Fault.INTERNAL, "The frontend failed. Its log has the cause.")
            if error:
                outcome = "rate_limited" if error.code == RATE_LIMITED else error.fault.value
                exchange.fail(error, allowed)
        finally:
            self._requests.remove(task)
            exchange.http.on_leaving(None)
            context.close()
            if exchange.admission:
                exchange.admission.release(context)
            if exchange.events:
                exchange.events.abandon()
            if counted:
                self._metrics.end(context, route, outcome)
            if counted or error:
                self._log.add(context, route, exchange.status, outcome, error.code if error else None)
            if self._draining:
                self._log.flush()
        return error

    def _admit(self, exchange: Exchange) -> None:
        gate = self._gate
        tenant = exchange.tenant = gate.identify(_key_of(exchange.http.headers)) if gate.asks_for_key else OPERATOR
        if tenant:
            gate.enter(exchange.context, tenant)
        if exchange.path not in _OPEN_PATHS:
            if tenant is None:
                message = "Send the API key as `Authorization: Bearer KEY`."
                raise RequestError(Fault.UNAUTHORIZED, message, code="invalid_api_key")
            if self._draining:
                raise _shutting_down()

    def _no_route(self, allowed: Collection[str]) -> RequestError:
        if allowed:
            return invalid(f"This path takes {' or '.join(allowed)}.", code=METHOD_NOT_ALLOWED)
        known = ", ".join(path for path in self._routes if path not in _NAMED_PATHS and ID not in path)
        return RequestError(Fault.NOT_FOUND, f"There is no such path. Try {known}.")

    async def _answer(self, exchange: Exchange) -> None:
        api, context, http = exchange.api, exchange.context, exchange.http
        assert api is not None
        if (tenant := exchange.tenant) and tenant.limited:
            exchange.admission = self._gate.admission(tenant)
            await exchange.admission.admit(context)
        exchange.cancel_if_client_leaves()
        request = await read_request(context, api.request, http)
        self._gate.adjust(context, request)
        for tries_left in _TRIES_LEFT:
            try:
                pipeline = await self._catalog.find(context, request.model, api.task, request.body)
                result = await api.prepare(context, pipeline, request)
                if isinstance(result, Prepared) and result.stream:
                    await exchange.send_events(result.reply, result.generation)
                else:
                    await exchange.send_json(await result.whole(context) if isinstance(result, Prepared) else result)
                return
            except WorkersGone:
                if context.first_output_s or not tries_left:
                    raise
                context.start_over()

    async def _show(self, exchange: Exchange) -> None:
        visit = Visit(exchange.http.path, exchange.tenant, exchange.context, self._draining)
        status, content_type, body, headers = await self._pages.routes[exchange.path](visit)
        headers += b"content-type: %b\r\n" % content_type
        exchange.http.send(status, exchange.start_response(status) + headers, body)

    async def _use_loras(self, exchange: Exchange) -> None:
        if not (self._gate.asks_for_key and exchange.tenant and exchange.tenant.admin):
            fix = "Use --api-key, or the key of a tenant with `admin: true`."
            raise RequestError(Fault.UNAUTHORIZED, f"This route needs an admin's key. {fix}", code="admin_only")
        if exchange.path == LORA_PATH:
            answer = await self._loras.delete("/".join(_segments(exchange.http.path)[2:]))
        elif exchange.http.method == "POST":
            answer = await self._loras.add(await read_request(exchange.context, LoraRequest, exchange.http))
        else:
            answer = self._loras.list()
        await exchange.send_json(answer)

    async def _use_storage(self, route: StoredRoute, exchange: Exchange) -> None:
        if self._storage is None:
            raise RequestError(Fault.NOT_FOUND, f"This route is off: {STORAGE_OFF}.", code="storage_off")
        object_id = _segments(exchange.http.path)[2] if ID in route.path else ""
        result = await self._storage.handlers[route](Call(exchange.context, object_id, exchange.http))
        if isinstance(result, Download):
            await exchange.send_download(result)
        else:
            await exchange.send_json(result)


def _key_of(headers: dict[bytes, bytes]) -> bytes:
    scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
    return token.strip() if scheme.lower() == b"bearer" else headers.get(b"x-api-key", b"")


def _segments(path: str) -> list[str]:
    """A base URL that was typed with a slash at its end leaves a stray one in the path."""
    return [segment for segment in path.split("/") if segment]


def _shutting_down() -> RequestError:
    return RequestError(Fault.UNAVAILABLE, "The server is shutting down. Try again.")
