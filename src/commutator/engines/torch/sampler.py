"""Logits to tokens for a whole batch at once, with no wait for the device."""

from collections import Counter
from dataclasses import dataclass

import torch
from torch import Tensor

from commutator.engines.batching import Job, Sample
from commutator.engines.torch.devices import to_device
from commutator.engines.torch.fused.pointwise import add_noise
from commutator.engines.torch.sampler import GREEDY_BELOW, noise_seed
from commutator.protocol.messages import Logprobs, Sampling


def needs_its_past(job: Job) -> bool:
    """Its next token cannot be chosen before the host has seen the last."""
    sampling = job.request.sampling
    repeats = sampling.presence_penalty or sampling.frequency_penalty or sampling.repetition_penalty not in (None, 1.0)
    return bool(repeats or job.grammar)


@dataclass(frozen=True)
class Choices:
    token_ids: Tensor
    # On their way to the host: the ids and, if wanted, their log-probabilities, the best ones, and the ids of those.
    copies: list[Tensor]
    copied: torch.Event | None

    def samples(self, jobs: list[Job]) -> list[Sample]:
        """Waits for the device."""
        if self.copied:
            self.copied.synchronize()
        token_ids, *details = (copy.tolist() for copy in self.copies)
        samples = []
        for row, (job, token_id) in enumerate(zip(jobs, token_ids, strict=True)):
            logprobs = None
            if (wanted := job.request.logprobs) is not None:
                own, best, best_ids = (detail[row] for detail in details)
                logprobs = Logprobs(own[0], list(zip(best_ids[:wanted], best[:wanted], strict=True)))
            samples.append(Sample(token_id, logprobs, job.grammar and job.grammar.accept(token_id)))
        return samples


@torch.inference_mode()
def choose(logits: Tensor, jobs: list[Job], positions: list[int]) -> Choices:
    """`positions` are those of the tokens to choose."""
    device, scores = logits.device, logits.to(torch.float32, copy=True)
    _penalize(scores, jobs, positions)
    for row, job in enumerate(jobs):
        if job.grammar:
            job.grammar.mask(scores[row])
    options = [job.request.sampling for job in jobs]
    heats = [1.0 if one.temperature is None else one.temperature for one in options]
    if any(draws := [heat >= GREEDY_BELOW for heat in heats]):
        scores /= to_device(
            torch.tensor([max(heat, not draw) for heat, draw in zip(heats, draws, strict=True)], dtype=torch.float32),
            device,
        )[:, None]
        truncate(scores, [one if draw else Sampling() for one, draw in zip(options, draws, strict=True)])
        seeds = [
            noise_seed(job.seed, at) >> 1 if draw else -1 for job, at, draw in zip(jobs, positions, draws, strict=True)
        ]
        add_noise(scores, to_device(torch.tensor(seeds), device))
    results = [token_ids := scores.argmax(dim=1)]
    if wanted := [job.request.logprobs for job in jobs if job.request.logprobs is not None]:
        logprobs = logits.float().log_softmax(1)
        results += [logprobs.gather(1, token_ids[:, None]), *logprobs.topk(min(max(0, *wanted), logprobs.shape[1]))]
    copies, copied = [result.to("cpu", non_blocking=True) for result in results], None
    if device.type == "cuda":
        copied = torch.Event(device)
        copied.record()
    return Choices(token_ids, copies, copied)


def _penalize(scores: Tensor, jobs: list[Job], positions: list[int]) -> None:
    """Gathered on the host, so that the device is told once for the batch and asked nothing."""
    flat, width, device = scores.view(-1), scores.shape[1], scores.device
    seen, factors = [], []
    added: dict[int, float] = {}
    for row, (job, position) in enumerate(zip(jobs, positions, strict=True)):
        request, sampling = job.request, job.request.sampling
        if (factor := sampling.repetition_penalty or 1.0) != 1.0:
            seen.append(torch.frombuffer(job.tokens[:], dtype=torch.int32).long() + row * width)
            factors.append(torch.full(seen[-1].shape, factor))
        own = dict(sampling.logit_bias or {})
        if sampling.presence_penalty or sampling.frequency_penalty:
            for token, count in Counter(job.tokens[request.prompt_length :]).items():
                penalty = (sampling.presence_penalty or 0.0) + (sampling.frequency_penalty or 0.0) * count
                own[token] = own.get(token, 0.0) - penalty
        if position - request.prompt_length < request.stopping.min_tokens:
            own |= dict.fromkeys(job.ending_ids, -torch.inf)
        added |= {row * width + token: value for token, value in own.items()}
    if seen:
        places, by = (to_device(torch.cat(parts), device) for parts in (seen, factors))
        values = flat[places]
        flat[places] = torch.where(values > 0, values / by, values * by)
    if added:
        flat[to_device(torch.tensor(list(added)), device)] += to_device(torch.tensor(list(added.values())), device)


def truncate(scores: Tensor, options: list[Sampling]) -> None:
    """top-k, then top-p, then min-p. Each comes down to a least score for its row."""
    width = scores.shape[1]
    counts = [one.top_k if one.top_k and 0 < one.top_k < width else width for one in options]
    masses = [2.0 if one.top_p is None or one.top_p >= 1 else one.top_p for one in options]

    def column(values: list[int] | list[float], dtype: torch.dtype) -> Tensor:
        return to_device(torch.tensor(values, dtype=dtype), scores.device)[:, None]

    if cut := [row for row, (count, mass) in enumerate(zip(counts, masses, strict=True)) if count < width or mass < 1]:
        rows = column(cut, torch.long)[:, 0]
        own = scores[rows]
        # With a top-k on every such row, which models' defaults mostly have, the vocabulary need not be sorted.
        best = own.topk(max(counts[row] for row in cut)).values
        last = column([counts[row] - 1 for row in cut], torch.long)
        own.masked_fill_(own < best.gather(1, last), -torch.inf)
        short = (best - own.logsumexp(1, keepdim=True)).exp().cumsum(1) < column(
            [masses[row] for row in cut], torch.float32
        )
        scores[rows] = own.masked_fill_(own < best.gather(1, short.sum(1, keepdim=True).minimum(last)), -torch.inf)
    if any(one.min_p for one in options):
        least = column([min(one.min_p or 0.0, 1.0) for one in options], torch.float32)
        scores.masked_fill_((scores - scores.amax(1, keepdim=True)).exp() < least, -torch.inf)
