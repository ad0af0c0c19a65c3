"""Lets web pages from the origins of `--allow-origin` call the API. Without that flag, none of this runs."""

import re
from collections.abc import Awaitable, Callable, Iterable

from commutator.frontend.formats.openai import error_body
from commutator.frontend.http.asgi import Headers, Receive, Scope, Send, header, send_json
from commutator.frontend.http.connection import SHORTCUT
from commutator.frontend.http.options import ANY_ORIGIN
from commutator.protocol.errors import invalid

# The answer depends on the origin, and a cache must know that even when there was none.
_VARY = (b"vary", b"origin")
# No request may carry cookies, so the wildcard holds, and covers every header that a response may have.
_EXPOSED = (b"access-control-expose-headers", b"x-request-id, request-id, retry-after, *")
_PREFLIGHT: Headers = (
    (b"access-control-allow-methods", b"GET, HEAD, POST, DELETE"),
    (b"access-control-max-age", b"600"),
    (b"vary", b"access-control-request-headers"),
)
_HEADER_NAME = re.compile(rb"[\w!#$%&'*+.^`|~-]+")


class Cors:
    """Answers preflights, which never carry the key, and adds its headers to whatever the app answers."""

    def __init__(self, app: Callable[[Scope, Receive, Send], Awaitable[None]], origins: Iterable[str]) -> None:
        self._app = app
        self._allowed: dict[bytes, Headers] = {
            origin: ((b"access-control-allow-origin", origin), _EXPOSED, _VARY) for origin in map(str.encode, origins)
        }
        self._any = self._allowed.get(ANY_ORIGIN.encode())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        allowed = self._any or self._allowed.get(header(scope, b"origin"))
        scope[SHORTCUT].add_headers(allowed or (_VARY,))
        if scope["method"] != "OPTIONS" or not header(scope, b"access-control-request-method"):
            await self._app(scope, receive, send)
            return
        # It is taken out, or the scope and the connection would keep each other for the garbage collector.
        del scope[SHORTCUT]
        if allowed:
            await send({"type": "http.response.start", "status": 204, "headers": _preflight_headers(scope)})
            await send({"type": "http.response.body"})
        else:
            message = "Pages from this origin may not call the server. Name the origin with --allow-origin."
            await send_json(send, 403, error_body(invalid(message, code="origin_not_allowed")))


def _preflight_headers(scope: Scope) -> Headers:
    headers = _PREFLIGHT
    # Each release of a client brings new headers, and a wildcard would not cover `authorization`.
    if names := _HEADER_NAME.findall(header(scope, b"access-control-request-headers")):
        headers += ((b"access-control-allow-headers", b", ".join(names)),)
    # Chromium may ask this before a public page calls a private address.
    if header(scope, b"access-control-request-private-network"):
        headers += ((b"access-control-allow-private-network", b"true"),)
    return headers
