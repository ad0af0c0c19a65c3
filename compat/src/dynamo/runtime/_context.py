"""Dynamo asks a handler to stop, where commutator cancels it."""

import asyncio
import inspect
import uuid
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Any

# A handler that has been asked to stop has this long to notice and tidy up.
_GRACE_S = 1.0
_END = object()


class Context:
    def __init__(self, id: str | None = None, metadata: dict[str, str] | None = None) -> None:
        self._id = id or str(uuid.uuid4())
        self._stopped = asyncio.Event()
        self._killed = False
        self.metadata = metadata or {}
        self.trace_id = self.span_id = self.parent_span_id = None

    def id(self) -> str:
        return self._id

    def is_stopped(self) -> bool:
        return self._stopped.is_set()

    def is_killed(self) -> bool:
        return self._killed

    def stop_generating(self) -> None:
        self._stopped.set()

    def async_killed_or_stopped(self) -> asyncio.Future[bool]:
        return asyncio.ensure_future(self._stopped.wait())

    def notify_first_token(self) -> None:
        """This does nothing, since the first output says as much."""


def with_context(handler: Callable[..., Any]) -> Callable[[Any], AsyncGenerator[Any, None]]:
    """Wraps a handler so that it can be called with the request alone."""
    parameters = inspect.signature(handler).parameters
    if "context" not in parameters:
        return handler

    async def generate(request: Any) -> AsyncGenerator[Any, None]:
        context = Context()
        # The handler has a task of its own, which a cancellation does not reach at once.
        handed: asyncio.Queue[Any] = asyncio.Queue()
        wanted = asyncio.Semaphore(0)

        async def produce() -> None:
            async with aclosing(handler(request, context=context)) as outputs:
                async for output in outputs:
                    if not context.is_killed():
                        handed.put_nowait(output)
                        await wanted.acquire()
                    else:
                        await asyncio.sleep(0)

        task = asyncio.create_task(produce())
        task.add_done_callback(lambda _: handed.put_nowait(_END))
        try:
            while (output := await handed.get()) is not _END:
                yield output
                wanted.release()
            task.result()
        finally:
            context._killed = not task.done()
            context.stop_generating()
            wanted.release()
            try:
                await asyncio.wait([task], timeout=_GRACE_S)
            finally:
                task.cancel()

    return generate
