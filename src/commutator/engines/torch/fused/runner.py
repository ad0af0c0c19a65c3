"""Gives the device its next step while it runs this one.

The token that a sequence has just been given is then known only to the device, and is carried over there.
"""

import asyncio
from collections.abc import Awaitable
from concurrent.futures import ThreadPoolExecutor

import torch

from commutator.engines.batching import Job, Sample
from commutator.engines.torch.attention import Span
from commutator.engines.torch.devices import to_device
from commutator.engines.torch.fused.model import FusedModel
from commutator.engines.torch.fused.sampler import Choices, choose, needs_its_past
from commutator.engines.torch.grammar import Grammars
from commutator.engines.torch.model import Piece
from commutator.engines.torch.runner import ThreadedRunner
from commutator.scheduling.scheduler import Step


class FusedRunner(ThreadedRunner):
    def __init__(self, model: FusedModel, grammars: Grammars) -> None:
        super().__init__(model.cache, model.width, grammars)
        self.model = model
        # Waits for results, so that the model's thread is free to launch more.
        self._waiter = ThreadPoolExecutor(1, thread_name_prefix="results")
        # Each job's row among the last step's choices.
        self._rows: dict[Job, int] = {}
        self._last: Choices | None = None

    def may_run_ahead(self, step: Step[Job]) -> bool:
        # A finished prefill's blocks are pinned when its token arrives, and a further plan could take them first.
        jobs = (chunk.sequence for chunk in step.chunks if chunk.samples)
        return not any(needs_its_past(job) or job.request.prefill_only for job in jobs)

    def run(self, step: Step[Job]) -> Awaitable[list[Sample]]:
        # Read here, since the event loop appends to these tokens while the model's thread works.
        pieces, targets, sources, row = [], [], [], 0
        for chunk in step.chunks:
            job = chunk.sequence
            token_ids = job.tokens[chunk.start : chunk.end]
            row += chunk.end - chunk.start
            if len(token_ids) < chunk.end - chunk.start:
                token_ids.append(0)
                targets.append(row - 1)
                sources.append(self._rows[job])
            pieces.append(Piece(Span(chunk.start, chunk.end, chunk.blocks), token_ids, chunk.samples, job.embeddings))
        sampling = [chunk for chunk in step.chunks if chunk.samples]
        jobs = [chunk.sequence for chunk in sampling]
        self._rows = {job: number for number, job in enumerate(jobs)}

        def launch() -> Choices:
            carried = None
            if targets:
                assert self._last is not None
                places = to_device(torch.tensor([targets, sources]), self.model.cache.device)
                carried = places[0], self._last.token_ids[places[1]]
            self._last = choose(self.model.forward(pieces, carried), jobs, [chunk.end for chunk in sampling])
            return self._last

        launched = self._thread.submit(launch)
        return asyncio.get_running_loop().run_in_executor(self._waiter, lambda: launched.result().samples(jobs))
