"""Gives the log-probability of each token of a prompt, as evaluations ask for."""

import torch
from torch import Tensor

from commutator.engines.common.batching import EngineJob
from commutator.protocol.messages import Logprobs


def score_prompt(job: EngineJob, position: int, logits: Tensor) -> None:
    """The first row of `logits` follows the token at `position`."""
    following = job.tokens[position + 1 : job.request.prompt_length][: len(logits)].tolist()
    logprobs = logits[: len(following)].float().log_softmax(1)
    chosen = logprobs.gather(1, torch.tensor(following, dtype=torch.long, device=logits.device)[:, None])[:, 0]
    top = logprobs.topk(min(job.request.logprobs or 0, logprobs.shape[1]))
    for place, (own, ids, values) in enumerate(
        zip(chosen.tolist(), top.indices.tolist(), top.values.tolist(), strict=True), position
    ):
        # A preempted prompt may be computed twice, so each entry is kept by its position.
        job.prompt_logprobs[place] = Logprobs(own, list(zip(ids, values, strict=True)))
