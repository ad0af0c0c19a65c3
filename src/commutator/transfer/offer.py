"""Offers memory that one peer may read or write, once."""

import asyncio
import errno
import secrets
import socket
import ssl
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Self

import msgspec

from commutator.protocol.errors import TRANSFER_FAILED, Fault, RequestError
from commutator.runtime.network import Listening, listen
from commutator.runtime.tls import PEER_REQUIRES, cluster_tls, explain
from commutator.transfer.messages import (
    DESCRIPTOR_VERSION,
    SILENCE_S,
    Claim,
    Descriptor,
    Verdict,
    receive_message,
    send_message,
)
from commutator.transfer.region import Deferred, Region
from commutator.transfer.transports import cuda_ipc, nixl, sockets

_RETRY_ACCEPT_S = 0.1
_MAX_LINKS = 256
_MAX_READS_AFTER_REFUSAL = 8
# TLS opens with this byte, and the length of a claim never does.
_TLS_HANDSHAKE = b"\x16"


def failed(cause: str) -> RequestError:
    return RequestError(Fault.UNAVAILABLE, f"The transfer failed: {cause}.", code=TRANSFER_FAILED)


def _shake_hands(link: ssl.SSLSocket) -> None:
    try:
        link.do_handshake()
    except ssl.SSLError:
        # Closing with its claim unread would reset the link, and the peer could lose the alert that tells it why.
        link.shutdown(socket.SHUT_WR)
        for _ in range(_MAX_READS_AFTER_REFUSAL):
            if not link.recv(1 << 16):
                break
        raise


class Offer:
    """Get one from `Runtime.offer`. Leave the memory alone until `wait` has returned or the offer is closed."""

    def __init__(
        self, region: Region | Deferred, writable: bool, descriptor: Descriptor, on_close: Callable[[], object]
    ) -> None:
        self.ticket: dict[str, Any] = msgspec.to_builtins(descriptor)
        self._region: Region | Deferred | None = region
        self._writable = writable
        self._on_close = on_close
        self._loop = asyncio.get_running_loop()
        self._ended = asyncio.Event()
        self._failure: str | None = None
        # The thread that touches the memory holds this lock.
        self._in_use = threading.Lock()
        self._link: socket.socket | None = None

    async def wait(self) -> None:
        """Returns when the peer has finished. Raises RequestError if it failed, or the offer expired or was closed."""
        await self._ended.wait()
        if self._failure:
            raise failed(self._failure)

    def close(self) -> None:
        """Withdraws the offer and breaks off a transfer. Once this returns, the memory is no longer touched."""
        self._end("the offer was closed")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _end(self, failure: str | None) -> None:
        if not self._ended.is_set():
            self._failure, self._region = failure, None
            self._on_close()
            if link := self._link:
                sockets.break_off(link)
            # This waits for at most one slot's copy.
            with self._in_use:
                self._ended.set()

    def _serve(self, link: socket.socket, claim: Claim) -> None:
        """This runs on the link's own thread."""
        self._link = link
        failure = None
        with self._in_use:
            try:
                self._move(link, claim)
            except Exception as error:
                failure = explain(error) if isinstance(error, ssl.SSLError) else str(error) or type(error).__name__
            # Its last bytes may still be on their way, so it must not be broken off.
            self._link = None
        with suppress(RuntimeError):
            self._loop.call_soon_threadsafe(self._end, failure)

    def _move(self, link: socket.socket, claim: Claim) -> None:
        region = self._region
        refusal = None
        if region is None:
            refusal = "the offer was closed"
        elif claim.writes != self._writable:
            refusal = f"the offer is for {'writing' if self._writable else 'reading'} only"
        elif claim.offset + claim.bytes > region.size:
            refusal = f"the offer holds only {region.size} bytes"
        if region is None or refusal:
            send_message(link, Verdict(refusal))
            raise ConnectionError(refusal)
        region = region.part(claim.offset, claim.bytes)
        if claim.nixl and region.size and nixl.installed():
            with nixl.exposed(region.view) as target:
                send_message(link, Verdict(nixl=target))
                nixl.serve_until_readable(link)
                sockets.wait_for_signal(link)
        else:
            cuda = claim.cuda and cuda_ipc.usable(link, region)
            send_message(link, Verdict(cuda=cuda))
            if not (cuda and (cuda_ipc.receive if claim.writes else cuda_ipc.send)(link, region)):
                (sockets.receive if claim.writes else sockets.send)(link, region.view)
            sockets.wait_for_signal(link)
        if claim.writes:
            region.commit()
        # The peer learns that the offer still stood when the last byte moved.
        link.sendall(b".")


class Offers:
    """Listens for peers, on a port of its own so that a large tensor never delays a token."""

    def __init__(self, listening: Listening) -> None:
        self._host = listening.advertised_host
        self._tls = cluster_tls()
        self._listeners = [listen(listening.host, 0, "--worker-host")]
        self._socket_name = None
        if sys.platform == "linux":
            self._socket_name = f"commutator-{secrets.token_hex(16)}"
            self._listeners.append(socket.create_server(f"\0{self._socket_name}", family=socket.AF_UNIX))
        self._open: set[Offer] = set()
        self._unclaimed: dict[str, Offer] = {}
        self._places = threading.BoundedSemaphore(_MAX_LINKS)
        for listener in self._listeners:
            threading.Thread(target=self._accept, args=(listener,), name="transfers", daemon=True).start()

    def add(self, source: Any, writable: bool, expires_s: float) -> Offer:
        region = source if isinstance(source, Deferred) else Region(source, writable=writable)
        key = secrets.token_hex(16)
        port = self._listeners[0].getsockname()[1]
        where = (self._host, port, self._socket_name)
        tls = self._tls is not None
        descriptor = Descriptor(DESCRIPTOR_VERSION, *where, key, region.size, region.dtype, region.shape, tls)

        def forget() -> None:
            expiry.cancel()
            self._unclaimed.pop(key, None)
            self._open.discard(offer)

        offer = self._unclaimed[key] = Offer(region, writable, descriptor, forget)
        self._open.add(offer)
        expiry = asyncio.get_running_loop().call_later(expires_s, offer._end, f"it expired after {expires_s:g} s")
        return offer

    def close(self) -> None:
        for offer in list(self._open):
            offer.close()
        for listener in self._listeners:
            # This wakes the thread that waits in `accept`.
            with suppress(OSError):
                listener.shutdown(socket.SHUT_RDWR)
            listener.close()

    def _accept(self, listener: socket.socket) -> None:
        while self._places.acquire():
            try:
                link, _ = listener.accept()
            except OSError as error:
                self._places.release()
                if listener.fileno() < 0 or error.errno == errno.EINVAL:
                    return
                # The process has most likely run out of file descriptors.
                time.sleep(_RETRY_ACCEPT_S)
            else:
                threading.Thread(target=self._attend, args=(link,), name="transfer", daemon=True).start()

    def _attend(self, link: socket.socket) -> None:
        try:
            with link, suppress(OSError):
                sockets.tune(link, SILENCE_S)
                tls = self._tls if link.family != socket.AF_UNIX else None
                if tls and link.recv(1, socket.MSG_PEEK) == _TLS_HANDSHAKE:
                    context = tls.context(serving=True)
                    with context.wrap_socket(link, server_side=True, do_handshake_on_connect=False) as encrypted:
                        _shake_hands(encrypted)
                        self._answer(encrypted)
                elif tls and tls.required:
                    receive_message(link, Claim)
                    send_message(link, Verdict(f"with the peer at {self._host}, {PEER_REQUIRES}"))
                else:
                    self._answer(link)
        finally:
            self._places.release()

    def _answer(self, link: socket.socket) -> None:
        claim = receive_message(link, Claim)
        if offer := self._unclaimed.pop(claim.key, None):
            offer._serve(link, claim)
        else:
            send_message(link, Verdict("the ticket has expired, or was used already"))
