"""The wire protocol: length-prefixed MessagePack frames over TCP, many streams on one connection.

Each side opens with a Hello. If both have certificates, all that follows is inside TLS, so one port serves peers with
and without. The caller then sends a Proof, and the server answers with its own or with a refusal.
After that callers send CallerFrames and servers send ServerFrames. A server sends at most WINDOW_BYTES of a stream
beyond what its caller has consumed, so a slow stream holds up only itself.
"""

import asyncio
import hmac
import logging
import secrets
import ssl
import struct
from collections import deque
from typing import Generic, TypeVar, cast

import msgspec
from msgspec import Struct

from commutator.protocol.errors import Fault, RequestError
from commutator.protocol.pieces import slices
from commutator.runtime.parts import LARGE_BYTES, Parts
from commutator.runtime.tls import ClusterTls, Session, explain, warn_once

log = logging.getLogger(__name__)

WIRE_VERSION = 1
MAX_PAYLOAD_BYTES = 64 << 20
WINDOW_BYTES = 64 << 10
# Each item takes this much of the window beside its length, so that tiny items are bounded in number too.
ITEM_OVERHEAD_BYTES = 32
HELLO_TIMEOUT_S = 10.0
_MAX_HELLO_BYTES = 4 << 10
_MAX_FRAME_BYTES = MAX_PAYLOAD_BYTES + (4 << 20)
_LENGTH = struct.Struct(">I")

encode = msgspec.msgpack.Encoder().encode


class Hello(Struct, omit_defaults=True):
    version: int
    nonce: bytes = b""
    # The caller says which instance it wants, and whether this is the connection for heartbeats.
    instance: int = 0
    heartbeat: bool = msgspec.field(default=False, name="pulse")
    # This side has a certificate.
    tls: bool = False


class Proof(Struct, omit_defaults=True):
    """Shows knowledge of the cluster's secret without sending it. It is empty from a side that has none."""

    mac: bytes = b""
    refusal: str | None = None


class Call(Struct, omit_defaults=True):
    stream: int
    method: str
    request: bytes
    # This asks to hear that the call has arrived, before it runs.
    receipt: bool = False
    # This is W3C's trace header, if the caller is being traced.
    traceparent: str = ""


class Credit(Struct):
    stream: int
    size: int


class CallerFrame(Struct, omit_defaults=True):
    calls: list[Call] = []
    credits: list[Credit] = []
    cancels: list[int] = []


class Failure(Struct, omit_defaults=True):
    fault: str
    message: str
    param: str | None = None
    code: str | None = None

    @staticmethod
    def of(error: RequestError) -> "Failure":
        # An engine's own exception may hold lone surrogates, which MessagePack cannot carry.
        message = error.message[:8192].encode(errors="replace").decode()
        return Failure(error.fault.value, message, error.param, error.code)

    def to_error(self) -> RequestError:
        fault = next((known for known in Fault if known == self.fault), Fault.INTERNAL)
        return RequestError(fault, self.message, param=self.param, code=self.code)


class End(Struct, omit_defaults=True):
    stream: int
    failure: Failure | None = None


class ServerFrame(Struct, omit_defaults=True):
    """`items[i]` belongs to `streams[i]`. Ends come after the frame's items."""

    streams: list[int] = []
    items: list[bytes] = []
    ends: list[End] = []
    # Send no more calls. Those in flight go on.
    leaving: bool = False
    receipts: list[int] = []


FrameT = TypeVar("FrameT")


class FramedProtocol(asyncio.Protocol, Generic[FrameT]):
    """Does the framing and the opening exchange, for both ends."""

    serving = False

    def __init__(
        self,
        frame_type: type[FrameT],
        secret: bytes | None,
        instance: int = 0,
        heartbeat: bool = False,
        tls: ClusterTls | None = None,
    ) -> None:
        self._decode = msgspec.msgpack.Decoder(frame_type).decode
        self._buffer = bytearray()
        # This holds the rest of a large frame, and the frames behind it.
        self._unsent: deque[bytes | memoryview] = deque()
        self._secret = secret
        self.hello = Hello(WIRE_VERSION, secrets.token_bytes(16), instance, heartbeat, tls is not None)
        self._tls = tls
        self.session: Session | None = None
        self.peer: Hello | None = None
        self.admitted = False
        self.close_reason = "the connection was closed"

    def hello_received(self) -> None:
        """This is called once `peer` is set, and any TLS handshake is over."""

    @property
    def lacks_tls(self) -> bool:
        return self._tls is not None and self._tls.required and self.session is None

    def proof_received(self, proof: Proof) -> None:
        """Call `admit` or `refuse`."""
        raise NotImplementedError

    def frame_received(self, frame: FrameT) -> None:
        raise NotImplementedError

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._hello_deadline = asyncio.get_running_loop().call_later(HELLO_TIMEOUT_S, self.refuse, "it did not answer")
        self.send(self.hello)

    def connection_lost(self, exc: Exception | None) -> None:
        self._hello_deadline.cancel()

    def send(self, frame: Struct) -> None:
        if not self.transport.is_closing():
            body = encode(frame)
            data = _LENGTH.pack(len(body)) + body
            if self._unsent:
                self._unsent.append(data)
            else:
                self.transport.write(self.session.encrypt(data) if self.session else data)

    def send_parts(self, frame: Parts) -> None:
        """A large frame leaves over several turns of the event loop, because encrypting it takes time."""
        if not self._unsent:
            asyncio.get_running_loop().call_soon(self._send_some)
        self._unsent.append(_LENGTH.pack(frame.size))
        self._unsent += (piece for part in frame for piece in slices(memoryview(part), LARGE_BYTES))

    def _send_some(self) -> None:
        room = LARGE_BYTES
        while self._unsent and room > 0 and not self.transport.is_closing():
            room -= len(data := self._unsent.popleft())
            self.transport.write(self.session.encrypt(bytes(data)) if self.session else data)
        if self.transport.is_closing():
            self._unsent.clear()
        elif self._unsent:
            asyncio.get_running_loop().call_soon(self._send_some)

    def decrypt(self, session: Session, data: bytes) -> bytes:
        opening = not session.established
        try:
            data = session.decrypt(data)
        except ssl.SSLError as error:
            self.transport.write(session.to_send())
            self.refuse_aloud(explain(error))
            return b""
        if opening:
            self.transport.write(session.to_send())
            if session.established:
                self.hello_received()
        return data

    def data_received(self, data: bytes) -> None:
        buffer = self._buffer
        buffer += self.decrypt(self.session, data) if self.session else data
        while len(buffer) >= _LENGTH.size and not self.transport.is_closing():
            (length,) = _LENGTH.unpack_from(buffer)
            if length > (_MAX_FRAME_BYTES if self.admitted else _MAX_HELLO_BYTES):
                self.refuse("it does not speak commutator's protocol")
                return
            end = _LENGTH.size + length
            if len(buffer) < end:
                return
            body = buffer[_LENGTH.size : end]
            del buffer[:end]
            try:
                if self.admitted:
                    self.frame_received(self._decode(body))
                elif self.peer:
                    self.proof_received(msgspec.msgpack.decode(body, type=Proof))
                else:
                    self._read_hello(msgspec.msgpack.decode(body, type=Hello))
            except (ValueError, msgspec.DecodeError, RecursionError) as error:
                self.refuse(f"it sent a damaged frame: {error}")

    def _read_hello(self, hello: Hello) -> None:
        # The newer side is the one that knows how to speak to the older, so a higher version is welcome.
        if hello.version < 1:
            self.refuse(f"it speaks wire version {hello.version}, and this side speaks {WIRE_VERSION}")
            return
        self.peer = hello
        if self._tls and hello.tls:
            self.session = Session(self._tls.context(serving=self.serving))
            # Whatever came behind the Hello belongs to TLS, and must never be read as a frame.
            self._buffer[:] = self.decrypt(self.session, bytes(self._buffer))
        else:
            self.hello_received()

    def mac(self, role: bytes, caller: Hello, server: Hello) -> bytes:
        """It covers the role and both nonces, so that it is good neither in reverse nor on another connection."""
        if self._secret is None:
            return b""
        return hmac.digest(self._secret, encode((role, caller.nonce, server.nonce)), "sha256")

    def admit(self) -> None:
        self._hello_deadline.cancel()
        self.admitted = True
        if self._tls and not self.session:
            warn_once(f"Traffic with {self._peer_host} is not encrypted, because a part there has no certificate.")

    @property
    def _peer_host(self) -> str:
        return str((self.transport.get_extra_info("peername") or ["a peer"])[0])

    def refuse_aloud(self, reason: str) -> None:
        """A caller raises its reason as an error. A server has only its log."""
        if self.serving:
            warn_once(f"No connection with {self._peer_host}: {reason}.")
        self.refuse(reason)

    def refuse(self, reason: str) -> None:
        log.debug("Closing the connection with %s: %s", self.transport.get_extra_info("peername"), reason)
        self.close_reason = reason
        self.transport.close()
