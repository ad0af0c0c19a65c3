"""Implements `dynamo.nixl_connect` on commutator's tensor transfer. NIXL need not be installed."""

import asyncio
import ctypes
import enum
import json
import socket
import uuid
from collections.abc import Awaitable, Generator, Iterable
from contextlib import suppress
from typing import Any, Self

from pydantic import BaseModel

import commutator
from dynamo._translation import environment

# Dynamo's offers never expire. This is longer than any queue that a peer waits in.
_EXPIRES_S = 900.0


class OperationKind(enum.IntEnum):
    UNSPECIFIED = 0
    READ = 1
    WRITE = 2


class OperationStatus(enum.IntEnum):
    UNINITIALIZED = 0
    INITIALIZED = 1
    IN_PROGRESS = 2
    COMPLETE = 3
    CANCELLED = 4
    ERRORED = 5


class SerializedDescriptor(BaseModel):
    device: str = "cpu"
    # An address stays with its owner here.
    ptr: int = 0
    size: int = 0


class RdmaMetadata(BaseModel):
    descriptors: list[SerializedDescriptor] = []
    # This holds our transfer descriptors, as JSON.
    nixl_metadata: str = ""
    notification_key: str = ""
    operation_kind: int = 0


class Descriptor:
    def __init__(self, data: Any) -> None:
        """Takes a tensor, an array, bytes, `(array, device)` or `(address, size, "cpu", owner)`."""
        self._owner = data
        if isinstance(data, tuple) and len(data) == 4:
            if str(data[2]) != "cpu":
                raise ValueError("A raw address is supported only in host memory. Pass the tensor itself.")
            data = memoryview((ctypes.c_ubyte * data[1]).from_address(data[0])).cast("B")
        self._data = data[0] if isinstance(data, tuple) else data
        self.size: int = self._data.nbytes if hasattr(self._data, "nbytes") else len(self._data)
        self.device = str(getattr(self._data, "device", "cpu"))

    def register_memory(self, connector: object) -> None:
        """Memory needs no registering."""

    register_with_connector = deregister_with_connector = register_memory


class _Operation:
    def __init__(self, descriptors: list[Descriptor], steps: Iterable[Awaitable[Any]]) -> None:
        self._descriptors = descriptors
        self._done = asyncio.gather(*steps)
        # A failure that nobody waits for should not be logged.
        self._done.add_done_callback(lambda done: done.cancelled() or done.exception())

    @property
    def status(self) -> OperationStatus:
        if not self._done.done():
            return OperationStatus.IN_PROGRESS
        if self._done.cancelled() or isinstance(self._done.exception(), asyncio.CancelledError):
            return OperationStatus.CANCELLED
        return OperationStatus.ERRORED if self._done.exception() else OperationStatus.COMPLETE

    async def wait_for_completion(self) -> None:
        await asyncio.shield(self._done)

    def cancel(self) -> None:
        self._done.cancel()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()

    def __await__(self) -> Generator[Any, None, Self]:
        """Some releases have these operations awaited, and others not."""
        yield from ()
        return self


class ReadOperation(_Operation):
    def results(self) -> list[Descriptor]:
        return self._descriptors


class WriteOperation(_Operation):
    pass


class _Passive(_Operation):
    kind: OperationKind

    def __init__(self, runtime: commutator.Runtime, descriptors: list[Descriptor]) -> None:
        writable = self.kind is OperationKind.WRITE
        self._offers = [runtime.offer(one._data, writable=writable, expires_s=_EXPIRES_S) for one in descriptors]
        super().__init__(descriptors, [offer.wait() for offer in self._offers])

    def metadata(self, hex_encode: bool = False) -> RdmaMetadata:
        return RdmaMetadata(
            descriptors=[SerializedDescriptor(device=one.device, size=one.size) for one in self._descriptors],
            nixl_metadata=json.dumps([offer.ticket for offer in self._offers]),
            notification_key=str(id(self)),
            operation_kind=self.kind,
        )

    def cancel(self) -> None:
        super().cancel()
        for offer in self._offers:
            offer.close()


class ReadableOperation(_Passive):
    kind = OperationKind.READ


class WritableOperation(_Passive):
    kind = OperationKind.WRITE


class Connector:
    # The process has one runtime, since programs make a connector for each request and never close it.
    _runtime: commutator.Runtime | None = None

    def __init__(self, worker_id: str | None = None, **earlier: object) -> None:
        self.name = worker_id or uuid.uuid4().hex
        self.hostname = socket.gethostname()
        self._native = Connector._runtime = Connector._runtime or commutator.Runtime(
            "memory", **environment.listening()
        )

    async def initialize(self) -> None:
        """There is nothing to set up."""

    def create_readable(self, local_descriptors: Descriptor | list[Descriptor]) -> ReadableOperation:
        return ReadableOperation(self._native, _listed(local_descriptors))

    def create_writable(self, local_descriptors: Descriptor | list[Descriptor]) -> WritableOperation:
        return WritableOperation(self._native, _listed(local_descriptors))

    def begin_read(
        self, remote_metadata: RdmaMetadata, local_descriptors: Descriptor | list[Descriptor]
    ) -> ReadOperation:
        pairs = _paired(remote_metadata, own := _listed(local_descriptors))
        return ReadOperation(own, [self._native.read(*pair) for pair in pairs])

    def begin_write(
        self, local_descriptors: Descriptor | list[Descriptor], remote_metadata: RdmaMetadata
    ) -> WriteOperation:
        pairs = _paired(remote_metadata, own := _listed(local_descriptors))
        return WriteOperation(own, [self._native.write(*pair) for pair in pairs])


def _listed(descriptors: Descriptor | list[Descriptor]) -> list[Descriptor]:
    return descriptors if isinstance(descriptors, list) else [descriptors]


def _paired(metadata: RdmaMetadata, descriptors: list[Descriptor]) -> list[tuple[dict[str, Any], Any]]:
    metadata = RdmaMetadata.model_validate(metadata)
    theirs, ours = [one.size for one in metadata.descriptors], [one.size for one in descriptors]
    if theirs != ours:
        raise ValueError(f"The peer's descriptors hold {theirs} bytes, and these {ours}.")
    with suppress(json.JSONDecodeError):
        return list(zip(json.loads(metadata.nixl_metadata), (one._data for one in descriptors), strict=True))
    raise ValueError("This metadata is not commutator's. Both sides of a transfer must run on it.")
