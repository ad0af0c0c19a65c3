"""Runs each step on a thread of its own, so that the worker's event loop stays free."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from commutator.engines.batching import Job, Sample
from commutator.engines.torch.attention import KvCache, Span
from commutator.engines.torch.devices import to_device
from commutator.engines.torch.grammar import Grammars
from commutator.engines.torch.media import read_embeddings
from commutator.engines.torch.model import PagedModel, Piece
from commutator.engines.torch.sampler import sample
from commutator.protocol.messages import TokenIds
from commutator.scheduling.scheduler import Step


class _Contents:
    """The cache as a handoff sees it."""

    def __init__(self, cache: KvCache, thread: ThreadPoolExecutor) -> None:
        self._cache = cache
        self._thread = thread
        self._by_token = cache.slots.permute(2, 0, 1, 3, 4)
        self.layout = f"torch {str(cache.slots.dtype).removeprefix('torch.')} {list(self._by_token.shape[1:])}"
        self.token_bytes = self._by_token[0].numel() * cache.slots.itemsize

    @torch.inference_mode()
    def gather(self, blocks: list[int], tokens: TokenIds, start: int, end: int) -> Tensor:
        return self._by_token[self._slots(blocks, start, end)].contiguous()

    def empty(self, count: int) -> Tensor:
        return self._by_token.new_empty((count, *self._by_token.shape[1:]))

    async def scatter(self, blocks: list[int], tokens: TokenIds, start: int, contents: Tensor) -> None:
        @torch.inference_mode()
        def write() -> None:
            self._by_token[self._slots(blocks, start, start + len(contents))] = contents

        # On the model's thread, which keeps it ahead of any step that is given these blocks later.
        await asyncio.get_running_loop().run_in_executor(self._thread, write)

    def _slots(self, blocks: list[int], start: int, end: int) -> Tensor:
        positions, size = torch.arange(start, end), self._cache.block_size
        return to_device(torch.tensor(blocks)[positions // size] * size + positions % size, self._cache.device)


class ThreadedRunner:
    def __init__(self, cache: KvCache, width: int, grammars: Grammars) -> None:
        self._width, self._dtype = width, cache.slots.dtype
        self._grammars = grammars
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="model")
        self.kv = _Contents(cache, self._thread)

    async def prepare(self, job: Job) -> None:
        if job.request.media:
            job.embeddings = await read_embeddings(job.request, self._width, self._dtype)
        if job.request.json_schema:
            job.grammar = await asyncio.to_thread(self._grammars.compile, job.request)


class TorchRunner(ThreadedRunner):
    def __init__(self, model: PagedModel, grammars: Grammars) -> None:
        super().__init__(model.cache, model.width, grammars)
        self.model = model

    def may_run_ahead(self, step: Step[Job]) -> bool:
        return False

    async def run(self, step: Step[Job]) -> list[Sample]:
        return await asyncio.get_running_loop().run_in_executor(self._thread, self._compute, step)

    def _compute(self, step: Step[Job]) -> list[Sample]:
        pieces = [
            Piece(
                Span(chunk.start, chunk.end, chunk.blocks),
                chunk.sequence.tokens[chunk.start : chunk.end],
                chunk.samples,
                chunk.sequence.embeddings,
            )
            for chunk in step.chunks
        ]
        return sample(self.model.forward(pieces), [chunk.sequence for chunk in step.chunks if chunk.samples])
