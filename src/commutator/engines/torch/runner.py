"""Runs each step on a thread of its own, so that the worker's event loop stays free."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

from commutator.engines.batching import Job, Sample
from commutator.engines.torch.attention import Span
from commutator.engines.torch.model import PagedModel, Piece
from commutator.engines.torch.sampler import sample
from commutator.protocol.errors import unsupported
from commutator.protocol.messages import TokenRequest
from commutator.scheduling.scheduler import Step


class TorchRunner:
    def __init__(self, model: PagedModel) -> None:
        self.model = model
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="model")

    def check(self, request: TokenRequest) -> None:
        if request.json_schema:
            raise unsupported("response_format", "the built-in engine cannot honour it")
        if request.media:
            raise unsupported("media", "this worker has no source of embeddings")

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
