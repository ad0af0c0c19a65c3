"""Short calls that turn input into tokens on a worker: encoding a file, tokenizing a text, and rendering a chat."""

import random
from contextlib import closing
from dataclasses import dataclass, field

import msgspec
from xxhash import xxh3_64_intdigest

from commutator.cluster.pool import Member, Pool
from commutator.dispatch.job import (
    WAIT_FOR_WORKER_S,
    FailedAttempt,
    History,
    Job,
    no_worker,
    no_worker_within,
    only_other_workers,
)
from commutator.model.card import WorkerDetails
from commutator.protocol.errors import Fault, RequestError
from commutator.protocol.messages import (
    ENCODE,
    RENDER,
    TOKENIZE,
    Encoded,
    EncodeRequest,
    Rendered,
    RenderRequest,
    TokenizeRequest,
)
from commutator.runtime.client import RemoteStream

_ENCODED = msgspec.msgpack.Decoder(Encoded)
_RENDERED = msgspec.msgpack.Decoder(Rendered)
_PACKED_IDS = msgspec.msgpack.Decoder(bytes)
# A file goes to the encoder that would have it cached, unless that one has this many calls more than another.
_MAX_LEAD = 2


@dataclass(eq=False, slots=True)
class Attachment:
    digest: bytes
    content: bytes = field(repr=False)
    low_detail: bool
    # This is the instance that encoded it last.
    holder: int | None = None


@dataclass(slots=True)
class Tokenize(Job):
    request: TokenizeRequest
    tokens: bytes = b""

    async def attempt(self, history: History) -> FailedAttempt | None:
        members = [one for pool in await _pools_with_same_ids(self) for one in pool.connected.values()]
        try:
            call = random.choice(members).connection.call(TOKENIZE, self.request, _PACKED_IDS, self.context.traceparent)
            with closing(call) as outputs:
                self.tokens = await anext(outputs, b"")
        except RequestError as error:
            return FailedAttempt.of(error)
        return None

    def content(self) -> bytes:
        return self.request.text.encode()


@dataclass(slots=True)
class Render(Job):
    request: RenderRequest
    rendered: Rendered | None = None

    async def attempt(self, history: History) -> FailedAttempt | None:
        pools = await _pools_with_same_ids(self)
        pool, digests = self.pool if self.pool in pools else pools[0], [file.digest for file in self.request.files]
        # An engine caches the files that it has processed, so this is the worker that the router is likely to choose.
        load = min(
            pool.router.loads.values(),
            key=lambda load: (
                -sum(digest in load.media for digest in digests),
                load.requests + pool.connected[load.target.instance].encode_calls,
                load.last_choice,
            ),
        )
        member = pool.connected[load.target.instance]
        member.encode_calls += 1
        try:
            trace = self.context.traceparent
            call = member.connection.call(RENDER, self.request, _RENDERED, trace, receipt=True, large=self.is_large)
            with closing(call) as outputs:
                self.rendered = await anext(outputs, None)
        except RequestError as error:
            return FailedAttempt.of(error)
        finally:
            member.encode_calls -= 1
        if self.rendered is None:
            raise RequestError(Fault.INTERNAL, "The engine gave no prompt.")
        return None

    def content(self) -> bytes:
        return b"".join([self.request.chat, *(file.digest for file in self.request.files)])


async def _pools_with_same_ids(job: Job) -> list[Pool]:
    """Each of them has a connected worker."""

    def able() -> list[Pool]:
        pools = job.cluster.pools_of(job.pool.card.name)
        same = [pool for pool in pools if pool.same_token_ids(job.pool)]
        if pools and not same:
            raise only_other_workers()
        return same

    if not (pools := await job.cluster.changes.until(able, WAIT_FOR_WORKER_S)):
        raise no_worker_within(WAIT_FOR_WORKER_S)
    return pools


@dataclass(slots=True)
class Encode(Job):
    attachment: Attachment
    tokens: bytes = b""

    async def attempt(self, history: History) -> FailedAttempt | None:
        encoder = await choose_encoder(self, self.pool.details, self.attachment)
        try:
            encoded, stream = await call_encoder(self, encoder, self.attachment, lease=False)
        except RequestError as error:
            return FailedAttempt.of(error)
        stream.close()
        self.tokens = encoded.tokens
        return None

    def content(self) -> bytes:
        return self.attachment.digest


async def choose_encoder(job: Job, worker: WorkerDetails, attachment: Attachment) -> Member:
    if not (members := await job.wait_for(lambda: job.cluster.encoders_for(worker), WAIT_FOR_WORKER_S)):
        raise no_worker(
            "No worker can encode this model's media. Start one with --disaggregation-mode encode, "
            "the same weights and the `multimodal` extra."
        )
    most_calls = min(member.encode_calls for member in members) + _MAX_LEAD
    return max(
        members,
        key=lambda member: (
            member.instance.id == attachment.holder,
            member.encode_calls < most_calls,
            xxh3_64_intdigest(attachment.digest, member.instance.id),
        ),
    )


async def call_encoder(
    job: Job, encoder: Member, attachment: Attachment, *, lease: bool
) -> tuple[Encoded, RemoteStream[Encoded]]:
    """The caller must close the stream. With `lease`, the encoder keeps the embeddings readable until then."""
    encoder.encode_calls += 1
    try:
        # A conversation names its files again at every turn, so the content is sent only if it is needed.
        for content in (None, attachment.content):
            request = EncodeRequest(attachment.digest, content, attachment.low_detail, lease)
            trace = job.context.traceparent
            stream = encoder.connection.call(ENCODE, request, _ENCODED, trace, receipt=True, large=job.is_large)
            try:
                if encoded := await anext(stream, None):
                    attachment.holder = encoder.instance.id
                    return encoded, stream
            except BaseException:
                stream.close()
                raise
        raise RequestError(Fault.INTERNAL, "The encode worker gave no answer.")
    finally:
        encoder.encode_calls -= 1
