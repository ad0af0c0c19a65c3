"""Logits to tokens."""

import struct

import torch
from torch import Tensor
from xxhash import xxh3_64_intdigest

from commutator.engines.batching import Job, Sample
from commutator.protocol.messages import Logprobs, Sampling

# Below this, dividing by the temperature would overflow, and the result is the greedy one anyway.
GREEDY_BELOW = 1e-5
# A nucleus nearly always lies within this many tokens, which spares a sort of the whole vocabulary.
_LIKELY_NUCLEUS = 1024


@torch.inference_mode()
def sample(logits: Tensor, jobs: list[Job]) -> list[Sample]:
    """One row of `logits` for each job. Log-probabilities are the model's own, before penalties and temperature."""
    if not jobs:
        return []
    logits = logits.float()
    scores = logits.clone()
    for row, job in zip(scores, jobs, strict=True):
        _penalize(row, job)
        if job.grammar:
            job.grammar.mask(row)
        sampling = job.request.sampling
        temperature = 1.0 if sampling.temperature is None else sampling.temperature
        if temperature >= GREEDY_BELOW:
            row /= temperature
            _truncate(row, sampling)
            row += _gumbel_noise(row, job.seed, len(job.tokens))
    token_ids = scores.argmax(dim=-1).tolist()
    return [
        Sample(
            token_id,
            _logprobs(logits[index], token_id, job.request.logprobs),
            job.grammar and job.grammar.accept(token_id),
        )
        for index, (token_id, job) in enumerate(zip(token_ids, jobs, strict=True))
    ]


def _penalize(row: Tensor, job: Job) -> None:
    request, sampling = job.request, job.request.sampling
    if sampling.repetition_penalty not in (None, 1.0):
        seen = torch.tensor(job.tokens, device=row.device)
        values = row[seen]
        row[seen] = torch.where(values > 0, values / sampling.repetition_penalty, values * sampling.repetition_penalty)
    if (sampling.presence_penalty or sampling.frequency_penalty) and job.generated_count:
        generated, counts = torch.tensor(job.tokens[request.prompt_length :], device=row.device).unique(
            return_counts=True
        )
        row[generated] -= (sampling.presence_penalty or 0.0) + (sampling.frequency_penalty or 0.0) * counts
    if sampling.logit_bias:
        row[list(sampling.logit_bias)] += row.new_tensor(list(sampling.logit_bias.values()))
    if job.generated_count < request.stopping.min_tokens and job.ending_ids:
        row[list(job.ending_ids)] = -torch.inf


def _truncate(row: Tensor, sampling: Sampling) -> None:
    """top-k, then top-p, then min-p: the order that transformers uses."""
    if sampling.top_k and 0 < sampling.top_k < len(row):
        row.masked_fill_(row < row.topk(sampling.top_k).values[-1], -torch.inf)
    if sampling.top_p is not None and sampling.top_p < 1:
        total = row.logsumexp(0)
        for count in (min(_LIKELY_NUCLEUS, len(row)), len(row)):
            best = row.topk(count).values
            last = int(((best - total).exp().cumsum(0) < sampling.top_p).sum())
            if last < count:
                row.masked_fill_(row < best[last], -torch.inf)
                break
    if sampling.min_p:
        row.masked_fill_((row - row.max()).exp() < min(sampling.min_p, 1.0), -torch.inf)


def noise_seed(seed: int, position: int) -> int:
    return xxh3_64_intdigest(struct.pack("<QQ", seed % (1 << 64), position))


def _gumbel_noise(row: Tensor, seed: int, position: int) -> Tensor:
    """The largest of score plus this noise is a draw from the softmax.

    It depends on seed and position alone, so batching, preemption and a move to another worker leave it unchanged.
    """
    generator = torch.Generator(row.device)
    generator.manual_seed(noise_seed(seed, position))
    uniform = torch.rand(len(row), generator=generator, device=row.device, dtype=torch.float64)
    return uniform.clamp_(min=1e-300).log_().neg_().log_().neg_().float()


def _logprobs(logits: Tensor, token_id: int, alternatives: int | None) -> Logprobs | None:
    if alternatives is None:
        return None
    logprobs = logits.log_softmax(0)
    values, token_ids = logprobs.topk(max(0, min(alternatives, len(logprobs))))
    return Logprobs(float(logprobs[token_id]), list(zip(token_ids.tolist(), values.tolist(), strict=True)))
