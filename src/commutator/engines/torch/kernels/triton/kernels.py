"""Puts the Triton kernels behind the common interface. Whatever they do not cover stays with PyTorch."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from commutator.engines.torch.batch import Span
from commutator.engines.torch.cache import KvCache
from commutator.engines.torch.devices import to_device
from commutator.engines.torch.kernels.interface import BoundLayers, Layers, StepLimits
from commutator.engines.torch.kernels.reference import ReferenceKernels
from commutator.engines.torch.kernels.triton import pointwise
from commutator.engines.torch.kernels.triton.attention import attend, prefill_tile_tokens
from commutator.engines.torch.kernels.triton.batch import DeviceBatch, pack, packed_length
from commutator.engines.torch.kernels.triton.linear import multiply
from commutator.engines.torch.layers import Activation, Architecture, Attention, Linear, Norm

# A capture takes a function of fixed tensors, and gives one that repeats its work.
Capture = Callable[[Callable[[], Tensor]], Callable[[], Tensor]]
# The graphs keep their activations.
_GRAPH_BYTES = 512 << 20


class TritonKernels(ReferenceKernels):
    name = "triton"

    def __init__(self, device: torch.device, dtype: torch.dtype, make_capture: Callable[[], Capture] | None) -> None:
        super().__init__(device, dtype)
        self._make_capture = make_capture

    def scratch_bytes(self, architecture: Architecture, limits: StepLimits) -> int:
        return _GRAPH_BYTES

    def bind(self, layers: Layers, architecture: Architecture, cache: KvCache, limits: StepLimits) -> BoundLayers:
        steps = _Steps(layers, architecture, cache)
        if self._make_capture:
            steps.capture(self._make_capture(), limits)
        return steps.run

    def linear(self, inputs: Tensor, linear: Linear, routing: Any = None) -> Tensor:
        if routing is None and all(part.format == self.dtype for part in linear.loaded):
            return super().linear(inputs, linear)
        outputs = inputs.new_empty(len(routing.order if routing else inputs), linear.outputs)
        if not len(outputs):
            return outputs
        widths = [part.outputs for part in linear.loaded]
        biases = [None] * len(widths) if linear.bias is None else linear.bias.split(widths, 1)
        for part, bias, columns in zip(linear.loaded, biases, outputs.split(widths, 1), strict=True):
            multiply(inputs, part, bias, routing, columns)
        return outputs

    def add_and_norm(self, hidden: Tensor, change: Tensor | None, scale: float, norm: Norm | None) -> Tensor:
        if norm is None or norm.centered:
            return super().add_and_norm(hidden, change, scale, norm)
        return pointwise.add_and_norm(hidden, change, scale, norm.weight, norm.epsilon)

    def activate(self, inputs: Tensor, activation: Activation) -> Tensor:
        if activation.function == "silu" and activation.gated:
            return pointwise.gated(inputs)
        return super().activate(inputs, activation)

    def attend(self, projected: Tensor, attention: Attention, angles: Tensor | None, batch: Any) -> Tensor:
        size, norms = attention.head_size, attention.norms
        if norms and any(norm.centered or len(norm.weight) != size for norm in norms):
            parts = projected.split([attention.heads * size, *[attention.kv_heads * size] * 2], 1)
            for part, norm in zip(parts, norms, strict=False):
                part.copy_(super().add_and_norm(part, None, 1.0, norm))
            attention = replace(attention, norms=None)
        queries = pointwise.rotate_and_store(projected, attention, angles, batch.cache, batch.slots)
        return attend(queries, attention, batch.cache, batch.tile_sets, batch.blocks, batch.positions)

    def draw(self, scores: Tensor, seeds: Tensor) -> Tensor:
        if len(scores):
            pointwise.add_noise(scores, seeds)
        return scores.argmax(1)


class _Steps:
    """Runs a step that only decodes as a recorded graph, and any other kernel by kernel."""

    def __init__(self, layers: Layers, architecture: Architecture, cache: KvCache) -> None:
        self._layers, self._architecture, self._cache = layers, architecture, cache
        first = architecture.attentions[0]
        self._tile_tokens = prefill_tile_tokens(first.heads // first.kv_heads)
        # The graphs are keyed by their number of rows, smallest first.
        self._graphs: dict[int, Callable[[], Tensor]] = {}

    @torch.inference_mode()
    def capture(self, capture: Capture, limits: StepLimits) -> None:
        """Records a graph for each of a ladder of batch sizes."""
        most, keys, rotary = min(limits.sequences, limits.tokens), self._cache.keys, self._architecture.rotary
        kinds, _, pairs = rotary.frequencies.shape if rotary else (0, 0, 0)
        length = packed_length(most, -(-limits.context_length // limits.block_size))
        self._packed = torch.zeros(length, dtype=torch.int32, device=keys.device)
        self._hidden = keys.new_zeros(most, self._architecture.width)
        self._angles = torch.zeros(kinds, most, 2 * pairs, device=keys.device)
        ladder = {rows for rows in (1, 2, 4, *range(8, 64, 8), *range(64, most, 16)) if rows < most}
        # The largest goes first, so that the others fit in the memory that it leaves.
        for rows in sorted({*ladder, most}, reverse=True):
            packed, counts = pack([], limits.block_size, self._tile_tokens, rows)
            self._packed[: len(packed)] = packed.to(keys.device)
            batch = DeviceBatch.view(self._packed, counts, self._cache, self._tile_tokens)
            work = partial(self._layers, self._hidden[:rows], self._angles[:, :rows], batch)
            self._graphs = {rows: capture(work), **self._graphs}

    def run(self, hidden: Tensor, angles: Tensor, spans: list[Span]) -> Tensor:
        tokens = len(hidden)
        rows = next((rows for rows in self._graphs if rows >= tokens), 0) if tokens == len(spans) else 0
        packed, counts = pack(spans, self._cache.block_size, self._tile_tokens, rows)
        packed = to_device(packed, hidden.device)
        if not rows:
            return self._layers(hidden, angles, DeviceBatch.view(packed, counts, self._cache, self._tile_tokens))
        self._packed[: len(packed)], self._hidden[:tokens], self._angles[:, :tokens] = packed, hidden, angles
        return self._graphs[rows]()[:tokens]


class CudaGraphs:
    """Captures work as CUDA graphs, which share their memory since only one runs at a time."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()

    def __call__(self, work: Callable[[], Tensor]) -> Callable[[], Tensor]:
        # A first run compiles the kernels, which a capture cannot.
        work()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=self._pool, capture_error_mode="thread_local"):
            output = work()

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay
