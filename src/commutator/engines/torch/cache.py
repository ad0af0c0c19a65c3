"""Holds the paged KV cache's memory, and makes the copies of it that move between workers."""

import asyncio
from concurrent.futures import Executor
from dataclasses import dataclass

import torch
from torch import Tensor

from commutator.engines.torch.batch import Span
from commutator.engines.torch.devices import to_device
from commutator.protocol.messages import TokenIds


@dataclass(frozen=True)
class CacheShape:
    layers: int
    kv_heads: int
    head_size: int

    def bytes_per_token(self, dtype: torch.dtype) -> int:
        return 2 * self.layers * self.kv_heads * self.head_size * dtype.itemsize


@dataclass(frozen=True)
class KvCache:
    """Keys and values are indexed by layer, block, token, head and column. Kernels choose the order in memory.

    A slot that was never written may hold anything, NaN included.
    """

    keys: Tensor
    values: Tensor

    @property
    def block_size(self) -> int:
        return self.keys.shape[2]


class CacheContents:
    """Shows the cache to a handoff as one token after another, whatever the order in memory."""

    def __init__(self, cache: KvCache, model_thread: Executor) -> None:
        self._cache = cache
        self._model_thread = model_thread
        self._by_token = [half.permute(1, 2, 0, 3, 4) for half in (cache.keys, cache.values)]
        layers, _, _, kv_heads, size = cache.keys.shape
        self._token_shape = [layers, 2, kv_heads, size]
        self.layout = f"torch {str(cache.keys.dtype).removeprefix('torch.')} {self._token_shape}"
        self.token_bytes = CacheShape(layers, kv_heads, size).bytes_per_token(cache.keys.dtype)

    @torch.inference_mode()
    def gather(self, blocks: list[int], tokens: TokenIds, start: int, end: int) -> Tensor:
        places = self._places(Span(start, end, blocks))
        return torch.stack([half[places] for half in self._by_token], 2).contiguous()

    def empty(self, count: int) -> Tensor:
        return self._cache.keys.new_empty((count, *self._token_shape))

    async def scatter(self, blocks: list[int], tokens: TokenIds, start: int, contents: Tensor) -> None:
        @torch.inference_mode()
        def write() -> None:
            places = self._places(Span(start, start + len(contents), blocks))
            for half, received in zip(self._by_token, contents.unbind(2), strict=True):
                half[places] = received

        # Writing on the model's thread keeps this ahead of any step that is given these blocks later.
        await asyncio.get_running_loop().run_in_executor(self._model_thread, write)

    def _places(self, span: Span) -> tuple[Tensor, Tensor]:
        size = self._cache.block_size
        slots = to_device(torch.tensor(span.slots(size)), self._cache.keys.device)
        return slots // size, slots % size
