"""Calls an engine's HTTP server, reads its event streams, and gives its errors their meaning."""

import re
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any, TypeVar

import aiohttp
import msgspec

from commutator.engines.common.servers.process import ServerProcess
from commutator.engines.common.servers.server import (
    NotReady,
    Overloaded,
    ServerEngine,
    Unreachable,
    key_refused,
    unreadable,
)
from commutator.protocol.engine import OutputT, RequestT
from commutator.protocol.errors import Fault, RequestError, engine_lost, invalid

T = TypeVar("T")

_CONNECT_S = 10.0
_MAX_MESSAGE_BYTES = 32 << 20
_MAX_ERROR_CHARACTERS = 2000
DONE = b"[DONE]"
_OVERLOADS = {429: Overloaded, 529: Overloaded, 503: NotReady, 502: Unreachable, 504: Unreachable}
# An error inside a stream has no status of its own. Some servers give one as its `code`, and others give a word.
_STATUS_OF_WORD = {
    "invalid_request_error": 400,
    **dict.fromkeys(("rate_limit_error", "rate_limit_exceeded", "too_many_requests", "overloaded"), 429),
    **dict.fromkeys(("overloaded_error", "server_overloaded", "service_unavailable", "unavailable_error"), 503),
}


class HttpClient:
    def __init__(self, url: str, api_key: str | None, on_message: Callable[[], object] = lambda: None) -> None:
        self._on_message = on_message
        self._url = url
        self._headers = {"content-type": "application/json"}
        if api_key:
            self._headers["authorization"] = f"Bearer {api_key}"
        self._session: aiohttp.ClientSession | None = None

    async def call(self, path: str, result: type[T], body: Any = None) -> T:
        async with self._request(path, body) as response:
            return decode(await _read(response), result)

    async def check(self, path: str) -> None:
        async with self._request(path) as response:
            await _read(response)

    async def events(self, path: str, body: Any) -> AsyncGenerator[bytes, None]:
        """Yields the data of each server-sent event. Closing this closes the connection, which cancels the request."""
        async with self._request(path, body) as response:
            if response.content_type != "text/event-stream":
                raise error_from(500, await _read(response))
            pending = bytearray()
            data: list[bytes] = []
            async for received in response.content.iter_any():
                self._on_message()
                pending += received
                if len(pending) + sum(map(len, data)) > _MAX_MESSAGE_BYTES:
                    raise _too_large()
                if b"\n" not in received:
                    continue
                *lines, pending = pending.split(b"\n")
                for line in lines:
                    if line.startswith(b"data:"):
                        data.append(bytes(line[5:].strip()))
                    elif line.startswith(b"error:"):
                        # Older releases of llama.cpp report an error like this.
                        raise error_from(500, bytes(line[6:]))
                    elif data and not line.strip():
                        if event := b"\n".join(data):
                            yield event
                        data.clear()

    async def close(self) -> None:
        if self._session:
            await self._session.close()

    @asynccontextmanager
    async def _request(self, path: str, body: Any = None) -> AsyncIterator[aiohttp.ClientResponse]:
        if self._session is None:
            # Servers drop idle connections without notice, and llama.cpp's breaks one that has carried a stream.
            connector = aiohttp.TCPConnector(limit=0, force_close=True)
            timeout = aiohttp.ClientTimeout(sock_connect=_CONNECT_S)
            self._session = aiohttp.ClientSession(
                connector=connector, timeout=timeout, headers=self._headers, cookie_jar=aiohttp.DummyCookieJar()
            )
        method, data = ("GET", None) if body is None else ("POST", msgspec.json.encode(body))
        try:
            async with self._session.request(method, self._url + path, data=data, allow_redirects=False) as response:
                if response.status != 200:
                    raise error_from(response.status, await _read(response))
                yield response
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            raise Unreachable(f"The engine takes no connection: {error}.") from None
        except aiohttp.ClientError as error:
            raise engine_lost(f"The connection to the engine failed: {error}.") from None


async def _read(response: aiohttp.ClientResponse) -> bytes:
    body = bytearray()
    async for received in response.content.iter_any():
        body += received
        if len(body) > _MAX_MESSAGE_BYTES:
            raise _too_large()
    return bytes(body)


def _too_large() -> RequestError:
    return RequestError(Fault.INTERNAL, f"The engine sent a message of over {_MAX_MESSAGE_BYTES >> 20} MiB.")


def decode(message: bytes, result: type[T]) -> T:
    """Fields that `result` does not name are ignored."""
    try:
        return msgspec.json.decode(message, type=result)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise unreadable(error) from None


def error_from(status: int, body: bytes | dict[str, Any]) -> RequestError:
    """Servers put the message in `error.message`, `error`, `message` or `detail`. Pass 500 for an error in a stream."""
    try:
        details = msgspec.json.decode(body) if isinstance(body, bytes) else body
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        details = body.decode(errors="replace") if isinstance(body, bytes) else body
    if isinstance(details, dict):
        details = details.get("error") or details
    fields = details if isinstance(details, dict) else {}
    message = str(fields.get("message") or fields.get("detail") or details).strip()[:_MAX_ERROR_CHARACTERS]
    code, param = fields.get("code"), fields.get("param")
    if status == 500:
        named = _STATUS_OF_WORD.get(str(code)) or _STATUS_OF_WORD.get(str(fields.get("type")), status)
        status = int(str(code)) if re.fullmatch(r"[45]\d\d", str(code)) else named
    # 404 and 501 are what a server answers for a route that its model cannot serve.
    if status in (400, 404, 413, 422, 501):
        return invalid(message, param if isinstance(param, str) else None, code if isinstance(code, str) else None)
    if status in (401, 403):
        return key_refused()
    message = f"The engine answered {status}: {message}"
    return _OVERLOADS[status](message) if status in _OVERLOADS else RequestError(Fault.INTERNAL, message)


class HttpEngine(ServerEngine[RequestT, OutputT]):
    check_path: str

    def __init__(self, url: str, process: ServerProcess | None, api_key: str | None) -> None:
        super().__init__(url, process)
        self.http = HttpClient(url, api_key, self.count_message)

    async def check(self) -> None:
        await self.http.check(self.check_path)

    async def close(self) -> None:
        await self.http.close()
        await super().close()
