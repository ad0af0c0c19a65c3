"""Makes Gumbel noise. The largest of score plus noise is a draw from the softmax.

It is a hash of a seed and a token id, which every set of kernels computes in the same way. So batching, preemption,
speculation and a move to another worker leave a draw unchanged.
"""

import struct

import torch
from torch import Tensor
from xxhash import xxh3_64_intdigest

# This is MurmurHash3's finalizer. Each step shifts, combines and multiplies, in 32 bits.
MIX = ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1))
BELOW_ONE = 1 - 2**-24
_WORD = 0xFFFFFFFF


def seed_at(seed: int, position: int) -> int:
    """The result is never negative."""
    return xxh3_64_intdigest(struct.pack("<QQ", seed % (1 << 64), position)) >> 1


def gumbel(seeds: Tensor, width: int) -> Tensor:
    """Makes a row of noise for each seed. The row is zero if the seed is negative."""
    bits = torch.arange(width, device=seeds.device)[None]
    for half in (seeds & _WORD, seeds >> 32 & _WORD):
        bits = bits ^ half[:, None]
        for shift, factor in MIX:
            bits = (bits ^ bits >> shift).mul_(factor).bitwise_and_(_WORD)
    # The draws near 0, which floats resolve best, become the large noise that lets a rare token win.
    uniform = bits.float().add_(0.5).mul_(2**-32).clamp_(max=BELOW_ONE)
    return uniform.neg_().log1p_().neg_().log_().neg_().mul_(seeds[:, None] >= 0)
