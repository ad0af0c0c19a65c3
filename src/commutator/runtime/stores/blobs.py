"""Keeps blobs on a server as the chunks `DIGEST/0`, `DIGEST/1` and so on, and deletes those that no record names.

`DIGEST/count` is written last and deleted first, so a blob that has it is whole.
"""

import asyncio
from collections.abc import Collection

from commutator.runtime.stores.session import Session

LOCKS = "locks/"
# Both etcd and NATS limit a message to about 1 MiB.
_CHUNK_BYTES = 512 << 10
_LOCK_POLL_S = 0.2
# This is longer than a worker may take between putting its first blob and putting its record.
_GRACE_S = 300.0
_LOOKS = 60


async def upload(session: Session, digest: str, content: bytes, records: dict[str, bytes]) -> None:
    """Of the workers that find a blob missing, one uploads it. The others wait, and keep their `records` alive."""
    while await session.get_chunk(f"{digest}/count") is None:
        if not await session.lock(LOCKS + digest):
            await asyncio.sleep(_LOCK_POLL_S)
            await session.renew(records)
            continue
        try:
            # The last holder of the lock may have finished since we looked.
            if await session.get_chunk(f"{digest}/count") is None:
                starts = range(0, len(content), _CHUNK_BYTES)
                for index, start in enumerate(starts):
                    await session.put_chunk(f"{digest}/{index}", content[start : start + _CHUNK_BYTES])
                await session.put_chunk(f"{digest}/count", b"%d" % len(starts))
        finally:
            # After a cancellation the lease goes on, and would keep the lock for as long as this process lives.
            await session.delete(LOCKS + digest)


async def download(session: Session, digest: str) -> bytes | None:
    if (count := await session.get_chunk(f"{digest}/count")) is None:
        return None
    return b"".join([await session.get_chunk(f"{digest}/{index}") or b"" for index in range(int(count))])


async def sweep(session: Session, held: Collection[str]) -> None:
    """Deletes the blobs that no record has named for a while, except those in `held`.

    A starting worker that sees a blob's count puts its record and never looks again. So the count goes first, and comes
    back if such a record appears. A worker that misses the count writes every chunk anew, and those chunks are spared.
    """
    orphans = await _unnamed(session, {key: one for key, one in (await _stored(session)).items() if key not in held})
    if not orphans:
        return
    await asyncio.sleep(_GRACE_S)
    orphans = await _unnamed(session, await _unchanged(session, orphans))
    counts = {}
    for digest, chunks in orphans.items():
        if "count" in chunks and (count := await session.get_chunk(f"{digest}/count")):
            counts[digest] = count
            await session.delete_chunk(f"{digest}/count", chunks.pop("count"))
    for _ in range(_LOOKS):
        await asyncio.sleep(_GRACE_S / _LOOKS)
        orphans = await _unnamed(session, orphans)
        for digest in counts.keys() - orphans.keys():
            await session.put_chunk(f"{digest}/count", counts.pop(digest))
    for digest, chunks in (await _unchanged(session, orphans)).items():
        for name, revision in chunks.items():
            await session.delete_chunk(f"{digest}/{name}", revision)


async def _stored(session: Session) -> dict[str, dict[str, int]]:
    """Returns the revision of each chunk, by the digest of its blob and its own name."""
    blobs: dict[str, dict[str, int]] = {}
    for key, revision in (await session.chunk_revisions()).items():
        digest, _, name = key.partition("/")
        blobs.setdefault(digest, {})[name] = revision
    return blobs


async def _unchanged(session: Session, blobs: dict[str, dict[str, int]]) -> dict[str, dict[str, int]]:
    return {digest: chunks for digest, chunks in (await _stored(session)).items() if blobs.get(digest) == chunks}


async def _unnamed(session: Session, blobs: dict[str, dict[str, int]]) -> dict[str, dict[str, int]]:
    """Records are searched as text, so that those of any version protect their blobs."""
    records = b" ".join((await session.records()).values()) if blobs else b""
    return {digest: chunks for digest, chunks in blobs.items() if digest.encode() not in records}
