"""Holds what the app knows of one request, and writes its response's headers or its error."""

import asyncio
import re
from collections.abc import Iterable, Sequence
from typing import Any

from commutator.frontend.apis import APIS
from commutator.frontend.formats import openai
from commutator.frontend.formats.api import Api, new_context
from commutator.frontend.formats.reply import STATUS, Reply
from commutator.frontend.http.event_stream import EventStream
from commutator.frontend.http.pages import ASK_FOR_KEY
from commutator.frontend.http.request import JSON, HttpRequest
from commutator.frontend.http.stored_routes import Download
from commutator.frontend.tenants.gate import Admission
from commutator.pipeline.generation import Generation
from commutator.protocol.errors import RequestError
from commutator.protocol.pieces import encode
from commutator.runtime.offload import offload
from commutator.tenancy.tenant import Tenant

_ID_HEADERS = (b"x-request-id", b"x-client-request-id")
# A client's id goes into a header and the log, so anything but a short run of visible ASCII is ignored.
_SAFE_ID = re.compile(rb"[!-~]{1,512}")
# This is nginx's status for a client that left before any answer.
_CLIENT_LEFT = 499
# Copying this much into an event takes less time than waiting for a thread may.
_QUICKLY_COPIED_BYTES = 1 << 20
METHOD_NOT_ALLOWED = "method_not_allowed"
# A browser must never show an uploaded file as a page of this origin.
_DOWNLOAD = b"content-type: application/octet-stream\r\nx-content-type-options: nosniff\r\n"


class Exchange:
    __slots__ = ("admission", "api", "context", "events", "http", "path", "status", "tenant")

    def __init__(self, http: HttpRequest, path: str, api: Api | None) -> None:
        self.http = http
        self.path = path
        self.api = api
        self.context = new_context(api.id_prefix) if api else new_context()
        for name in _ID_HEADERS:
            if (value := http.headers.get(name)) and _SAFE_ID.fullmatch(value):
                self.context.client_id = value.decode()
        self.events: EventStream | None = None
        self.status = _CLIENT_LEFT
        self.tenant: Tenant | None = None
        self.admission: Admission | None = None

    def start_response(self, status: int = 200) -> bytes:
        """Notes the status, and returns the headers that let a client follow its request."""
        self.status, context = status, self.context
        request_id = (context.client_id or context.id).encode()
        headers = b"x-request-id: %b\r\n" % request_id
        if self.api and self.api.id_header:
            headers += b"%b: %b\r\n" % (self.api.id_header, request_id)
        if context.reservation:
            choice = context.worker.encode(), context.reservation.cached_tokens
            headers += b"x-commutator-worker: %b\r\nx-commutator-predicted-cached-tokens: %d\r\n" % choice
        if context.ignored_tools:
            headers += b"x-commutator-ignored-tools: %b\r\n" % _listed(context.ignored_tools)
        if context.ignored_keywords:
            headers += b"x-commutator-ignored-schema-keywords: %b\r\n" % _listed(context.ignored_keywords)
        if context.warning:
            headers += b"x-commutator-warning: %b\r\n" % context.warning.encode()
        return headers + self.admission.headers() if self.admission else headers

    async def send_json(self, value: Any) -> None:
        body = await offload(self.context.size, encode, value)
        self.http.send(200, JSON + self.start_response(), body)

    async def send_events(self, reply: Reply, generation: Generation) -> None:
        self.context.streamed = True
        size = reply.repeated_bytes if reply.repeated_bytes > _QUICKLY_COPIED_BYTES else 0
        opening = await offload(size, reply.opening_events, generation)
        ends_at_once = generation.ends_with_last_delta and not size
        events = self.events = EventStream(self.http, reply, opening, ends_at_once, self.start_response)
        usage = await generation.run(events)
        events.end(await offload(size, reply.closing_events, usage))

    def fail(self, error: RequestError, allowed: Iterable[str]) -> None:
        if self.events and self.events.has_output:
            self.events.end(self.events.reply.error_events(error))
        # The connection breaks off a download that has begun.
        elif not self.http.responding:
            status = STATUS[error.fault]
            retry_after = b"retry-after: %d\r\n" % self.context.retry_after_s
            headers = retry_after if error.fault.retryable else ASK_FOR_KEY if status == 401 else b""
            if error.code == METHOD_NOT_ALLOWED:
                status, headers = 405, b"allow: %b\r\n" % ", ".join(allowed).encode()
            near = (api.error_body for path, api in APIS.items() if self.path.startswith(path))
            self.http.send_json(status, next(near, openai.error_body)(error), self.start_response(status) + headers)

    def cancel_if_client_leaves(self) -> None:
        task = asyncio.current_task()
        assert task is not None
        self.http.on_leaving(task.cancel)

    async def send_download(self, download: Download) -> None:
        http = self.http
        self.cancel_if_client_leaves()
        http.start_stream(_DOWNLOAD + self.start_response(), download.size)
        if http.method != "HEAD":
            async for content in download.content:
                if not http.write(content):
                    await http.drain()
        http.end_stream()


def _listed(names: Sequence[str]) -> bytes:
    """The names are a client's own text, so they are cut to what is safe in a header."""
    return ", ".join(
        re.sub(r"[^\w.-]", "_", name[:64], flags=re.ASCII) for name in [*dict.fromkeys(names)][:32]
    ).encode()
