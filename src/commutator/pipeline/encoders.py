"""The workers that can encode media."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import msgspec
from xxhash import xxh3_64_intdigest

from commutator.model.card import WorkerDetails
from commutator.pipeline.pool import WAIT_FOR_WORKER_S
from commutator.pipeline.tasks import Changes
from commutator.protocol.errors import DEPARTURES, LOST, Fault, RequestError
from commutator.protocol.messages import ENCODE, Encoded, EncodeRequest
from commutator.runtime.client import Connection
from commutator.runtime.stream import RemoteStream

_ENCODED = msgspec.msgpack.Decoder(Encoded)
# A file that has been with this many dying encoders may be what kills them.
_MAX_LOSSES = 2
_REFUSE_S = 300.0
_MAX_ATTEMPTS = 16
# A file goes to the encoder that would have it cached, unless that one has this many calls more than another.
_MAX_LEAD = 2


@dataclass(eq=False, slots=True)
class Attachment:
    encoder: str
    digest: bytes
    content: bytes = field(repr=False)
    low_detail: bool
    # The instance that encoded it last.
    holder: int | None = None


@dataclass(eq=False, slots=True)
class _Member:
    instance: int
    details: WorkerDetails
    connection: Connection
    calls: int = 0


class Encoders:
    def __init__(self, on_change: Callable[[], None]) -> None:
        self.members: set[_Member] = set()
        self._on_change = on_change
        self._changes = Changes()
        # By digest, until when a file is refused. A client that retries would otherwise start the count again.
        self._harmful: dict[bytes, float] = {}

    async def use(self, instance: int, details: WorkerDetails, connection: Connection) -> None:
        self.members.add(member := _Member(instance, details, connection))
        self._changes.announce()
        self._on_change()
        try:
            await connection.gone.wait()
        finally:
            self.members.remove(member)
            self._on_change()

    async def tokens(self, attachment: Attachment) -> bytes:
        encoded, stream = await self.encode(attachment, lend=False)
        stream.close()
        return encoded.tokens

    async def encode(self, attachment: Attachment, *, lend: bool) -> tuple[Encoded, RemoteStream[Encoded]]:
        """The caller must close the stream. Until then a ticket holds."""
        if self._harmful.get(attachment.digest, 0) > time.monotonic():
            message = f"Encode workers died while they read this file, so it is refused for {_REFUSE_S:g} s."
            raise RequestError(Fault.INTERNAL, message, code="request_quarantined")
        losses = 0
        for _ in range(_MAX_ATTEMPTS):
            member = await self._choose(attachment)
            member.calls += 1
            try:
                return await self._ask(member, attachment, lend)
            except RequestError as error:
                losses += error.code == LOST
                if losses > _MAX_LOSSES:
                    now_s = time.monotonic()
                    self._harmful = {digest: until_s for digest, until_s in self._harmful.items() if until_s > now_s}
                    self._harmful[attachment.digest] = now_s + _REFUSE_S
                if error.code not in DEPARTURES or losses > _MAX_LOSSES:
                    raise RequestError(error.fault, error.message, param=error.param, code=_own(error.code)) from None
            finally:
                member.calls -= 1
            await asyncio.sleep(0)
        raise RequestError(Fault.UNAVAILABLE, "No encode worker stayed long enough to answer. Try again.")

    async def _ask(self, member: _Member, attachment: Attachment, lend: bool) -> tuple[Encoded, RemoteStream[Encoded]]:
        # A conversation names its files again at every turn, so the content is sent only if it is needed.
        for content in (None, attachment.content):
            request = EncodeRequest(attachment.digest, content, attachment.low_detail, lend)
            stream = member.connection.call(ENCODE, request, _ENCODED, receipt=True)
            try:
                if encoded := await anext(stream, None):
                    attachment.holder = member.instance
                    return encoded, stream
            except BaseException:
                stream.close()
                raise
        raise RequestError(Fault.INTERNAL, "The encode worker gave no answer.")

    async def _choose(self, attachment: Attachment) -> _Member:
        def able() -> list[_Member]:
            found = [m for m in self.members if m.details.encoder == attachment.encoder and m.connection.takes_calls]
            return [member for member in found if member.details.role == "encode"] or found

        if not await self._changes.until(able, WAIT_FOR_WORKER_S):
            raise RequestError(
                Fault.UNAVAILABLE,
                "No worker can encode this model's media. Start one with --disaggregation-mode encode, "
                "the same weights and the `multimodal` extra.",
                code="no_worker",
            )
        members = able()
        most_calls = min(member.calls for member in members) + _MAX_LEAD
        return max(
            members,
            key=lambda member: (
                member.instance == attachment.holder,
                member.calls < most_calls,
                xxh3_64_intdigest(attachment.digest, member.instance),
            ),
        )


def _own(code: str | None) -> str | None:
    """An encoder's departure must not be taken for that of the request's own worker."""
    return None if code in DEPARTURES else code
