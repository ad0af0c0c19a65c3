"""How long a simulated step takes. The coefficients are the fit that NVIDIA Dynamo's mocker uses."""

from typing import Any

from commutator.scheduling.block_pool import BlockPool
from commutator.scheduling.scheduler import Step


def prefill_ms(tokens: int) -> float:
    return 4.209989e-07 * tokens**2 + 1.518344e-02 * tokens + 16.50142 if tokens else 0.0


def decode_ms(used_share: float) -> float:
    return -25.74 * used_share**2 + 54.01 * used_share + 5.74


def step_ms(step: Step[Any], pool: BlockPool) -> float:
    """A chunk of one token that samples is a decode. Every other token is prefill."""
    prefill_tokens = sum(
        chunk.end - chunk.start for chunk in step.chunks if chunk.end - chunk.start > 1 or not chunk.samples
    )
    samples = any(chunk.samples for chunk in step.chunks)
    return prefill_ms(prefill_tokens) + (decode_ms(1 - pool.free / pool.size) if samples else 0.0)
