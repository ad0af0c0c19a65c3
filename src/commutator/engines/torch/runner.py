"""Runs each step on a thread of its own, so that the worker's event loop stays free."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

from commutator.engines.batching import Job, Sample
from commutator.engines.torch.attention import Span
from commutator.engines.torch.grammar import Grammars
from commutator.engines.torch.model import PagedModel, Piece
from commutator.engines.torch.sampler import sample
from commutator.protocol.errors import unsupported
from commutator.scheduling.scheduler import Step


class TorchRunner:
    def __init__(self, model: PagedModel, grammars: Grammars) -> None:
        self.model = model
        self._grammars = grammars
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="model")

    async def prepare(self, job: Job) -> None:
        if job.request.media:
            raise unsupported("media", "this worker has no source of embeddings")
        if job.request.json_schema:
            job.grammar = await asyncio.to_thread(self._grammars.compile, job.request)

    async def run(self, step: Step[Job]) -> list[Sample]:
        return await asyncio.get_running_loop().run_in_executor(self._thread, self._compute, step)

    def _compute(self, step: Step[Job]) -> list[Sample]:
        pieces = [
            Piece(
                Span(chunk.start, chunk.end, chunk.blocks),
                chunk.sequence.tokens[chunk.start : chunk.end],
                chunk.samples,
            )
            for chunk in step.chunks
        ]
        return sample(self.model.forward(pieces), [chunk.sequence for chunk in step.chunks if chunk.samples])
