"""The discovery store's interface."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator


class Store(ABC):
    """One handle is one lease: what it put disappears when it is closed or its process dies."""

    async def open(self) -> None:  # noqa: B027
        """Raises SetupError if the store cannot be reached now. Later outages are ridden out."""

    @abstractmethod
    async def put(self, key: str, value: bytes) -> None: ...

    @abstractmethod
    async def delete(self, key: str) -> None:
        """Remove a key that this handle put."""

    @abstractmethod
    async def put_blob(self, digest: str, content: bytes) -> None:
        """Store large content under its hexadecimal digest, unlisted, for at least as long as the lease."""

    @abstractmethod
    async def get_blob(self, digest: str) -> bytes | None: ...

    @abstractmethod
    async def close(self) -> None: ...

    @abstractmethod
    def watch(self, prefix: str) -> AsyncGenerator[dict[str, bytes], None]:
        """The whole listing: at once, and again after each change. A watcher can therefore miss nothing."""
