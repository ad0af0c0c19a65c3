"""How much KV cache fits beside the weights."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from commutator.engines.torch.support import USE_VLLM
from commutator.protocol.errors import SetupError

_GIB = 1 << 30
# The rest is for other programs, the allocator's slack and, on a GPU, the driver.
_USABLE_SHARE = 0.9
# A CPU is too slow to make use of more, and the memory is shared with everything else on the machine.
MAX_HOST_CACHE_BYTES = 4 * _GIB
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def host_memory_bytes() -> int:
    limits = [psutil.virtual_memory().total]
    for path in _CGROUP_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return min(limits)


@dataclass(frozen=True)
class MemoryPlan:
    device: str
    # This worker's share of the device's memory, or what is free of it.
    share_bytes: int
    weight_bytes: int
    # Activations, logits and the runtime itself.
    working_bytes: int
    block_bytes: int

    def cache_blocks(self, requested: int | None, max_cache_bytes: int | None) -> int:
        room = int(self.share_bytes * _USABLE_SHARE) - self.weight_bytes - self.working_bytes
        needed = self.block_bytes * (requested or 1)
        if room < needed:
            fix = (
                "Use fewer --kv-cache-blocks"
                if room >= self.block_bytes
                else "Use fewer workers, a smaller --dtype or --context-length"
            )
            raise SetupError(
                f"The model does not fit: its weights take {self.weight_bytes / _GIB:.1f} GiB, running it "
                f"{self.working_bytes / _GIB:.1f} GiB and the KV cache {needed / _GIB:.1f} GiB, and this worker "
                f"may use {self.share_bytes * _USABLE_SHARE / _GIB:.1f} GiB of {self.device} memory. "
                f"{fix}, or several GPUs. {USE_VLLM}"
            )
        return requested or max(1, min(room, max_cache_bytes or room) // self.block_bytes)
