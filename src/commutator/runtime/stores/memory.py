"""Keeps discovery within one process."""

from collections.abc import AsyncGenerator

from commutator.runtime.stores.base import Store
from commutator.runtime.tasks import Changes


class MemoryStore(Store):
    """Handles made with `beside` see each other."""

    def __init__(self, beside: "MemoryStore | None" = None) -> None:
        super().__init__()
        self._records: dict[str, bytes] = {}
        self._blobs: dict[str, bytes] = {}
        self._leases: set[MemoryStore] = beside._leases if beside else set()
        self._changes: Changes = beside._changes if beside else Changes()
        self._leases.add(self)

    async def put(self, key: str, value: bytes) -> None:
        self._records[key] = value
        self._changes.announce()

    async def delete(self, key: str) -> None:
        self._records.pop(key, None)
        self._changes.announce()

    def _list(self, prefix: str) -> dict[str, bytes]:
        return {key: value for lease in self._leases for key, value in lease._records.items() if key.startswith(prefix)}

    async def put_blob(self, digest: str, content: bytes) -> None:
        self._blobs[digest] = content

    def release_blob(self, digest: str) -> None:
        self._blobs.pop(digest, None)

    async def get_blob(self, digest: str) -> bytes | None:
        return next((lease._blobs[digest] for lease in self._leases if digest in lease._blobs), None)

    async def close(self) -> None:
        self._leases.discard(self)
        self._changes.announce()

    async def watch(self, prefix: str) -> AsyncGenerator[dict[str, bytes], None]:
        while True:
            yield (listing := self._list(prefix))
            await self._changes.until(lambda: self._list(prefix) != listing)
