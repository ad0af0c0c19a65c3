"""`in=http`: runs the app on uvicorn."""

import asyncio
import os
import socket
from collections.abc import Generator
from contextlib import contextmanager
from typing import Any

import uvicorn

from commutator.frontend.app import App
from commutator.pipeline.catalog import Catalog
from commutator.protocol.errors import SetupError

DRAIN_S = 20
STALLED_CLIENT_S = 60
_BACKLOG = 4096
# Longer than clients and load balancers keep idle connections, so that they never reuse one as it closes.
_KEEP_ALIVE_S = 75


def listen(host: str, port: int) -> socket.socket:
    """Apart from serving, so that a port in use is reported before a model loads."""
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)[0]
        listener = socket.create_server(address, family=family, backlog=_BACKLOG)
    except (OSError, UnicodeError) as error:
        number = getattr(error, "errno", None) or 0
        raise SetupError(
            f"Cannot listen on {host}:{port}: {os.strerror(number) if number > 0 else error}. "
            "Choose another --http-port or --http-host."
        ) from error
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        # The kernel drops a client that stops reading, which frees its place on a worker at no cost per token.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, STALLED_CLIENT_S * 1000)
    return listener


def url_of(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Generator[None, None, None]:
        """Signals belong to whoever runs us."""
        yield


async def serve_http(catalog: Catalog, listener: socket.socket) -> None:
    """Serve until cancelled, then give the requests in flight time to finish."""
    app: Any = App(catalog)
    config = uvicorn.Config(
        app,
        http="httptools",
        ws="none",
        lifespan="off",
        interface="asgi3",
        access_log=False,
        log_config=None,
        log_level="warning",
        proxy_headers=False,
        server_header=False,
        backlog=_BACKLOG,
        timeout_keep_alive=_KEEP_ALIVE_S,
        timeout_graceful_shutdown=DRAIN_S,
    )
    server = _Server(config)
    serving = asyncio.create_task(server.serve([listener]))
    try:
        await asyncio.shield(serving)
    finally:
        server.should_exit = True
        await serving
